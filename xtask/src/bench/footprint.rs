//! Measures the tracer's own CPU time and memory while it follows a training job.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    Outcome, Rig, Row, Verdict,
    rig::{Training, field},
};

const TARGET_CPU_PERCENT: f64 = 1.0;
const TARGET_RSS_MIB: f64 = 40.0;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let training = Training::prepare()?;
    let wrapper = [std::slice::from_ref(&rig.gputrace), &rig.report_options()[..], &["--".into()]].concat();
    let (mut tracer, job_pid) = training.start(rig, &wrapper)?;
    let pids = tracer_pids(tracer.pid(), job_pid)?;
    let sum = |read: fn(u64) -> Result<f64>| pids.iter().map(|&pid| read(pid)).sum::<Result<f64>>();

    let start_up_seconds = sum(cpu_seconds)?;
    let start = Instant::now();
    let counters = loop {
        let counters = Training::advance(&mut tracer, 100)?;
        if start.elapsed().as_secs() >= rig.rounds(20) as u64 {
            break counters;
        }
    };
    let wall_seconds = start.elapsed().as_secs_f64();
    let cpu_percent = 100.0 * (sum(cpu_seconds)? - start_up_seconds) / wall_seconds;
    let rss_mib = sum(peak_rss_mib)?;
    let main_rss_mib = peak_rss_mib(tracer.pid())?;
    tracer.finish(0)?;
    Training::ensure_was_read(&rig.take_report()?, &counters)?;

    Ok(Outcome {
        rows: vec![
            Row {
                work: "The tracer's CPU on a training job",
                target: format!("at most {TARGET_CPU_PERCENT}% of a core"),
                measured: format!("{cpu_percent:.2}%, after {start_up_seconds:.2} s of CPU to start"),
                verdict: Verdict::met_if(cpu_percent <= TARGET_CPU_PERCENT),
            },
            Row {
                work: "The tracer's peak RSS on that job",
                target: format!("at most {TARGET_RSS_MIB} MiB"),
                measured: format!("{rss_mib:.1} MiB, {main_rss_mib:.1} of it in the main process"),
                verdict: Verdict::met_if(rss_mib <= TARGET_RSS_MIB),
            },
        ],
        method: format!(
            "gputrace launches PyTorch {} on the simulated GPU. User and system time over {wall_seconds:.0} s of \
             steps, and `VmHWM` at their end, summed over gputrace's own {} processes. Start-up lasts until the \
             job has warmed up. A real NVML adds its own time and memory.",
            training.torch.version,
            pids.len()
        ),
    })
}

/// gputrace, and those of its children that are not the job.
fn tracer_pids(tracer_pid: u64, job_pid: u64) -> Result<Vec<u64>> {
    Ok(children(tracer_pid)?.into_iter().filter(|&pid| pid != job_pid).chain([tracer_pid]).collect())
}

pub fn children(pid: u64) -> Result<Vec<u64>> {
    let mut pids = Vec::new();
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        for child in fs::read_to_string(thread?.path().join("children"))?.split_whitespace() {
            pids.push(child.parse()?);
        }
    }
    Ok(pids)
}

/// From the process's clock, since /proc counts in ticks of 10 ms.
pub fn cpu_seconds(pid: u64) -> Result<f64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the variable that it is lent.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid.try_into()?, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(is_read, "cannot read the CPU clock of process {pid}");
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?).as_secs_f64())
}

pub fn peak_rss_mib(pid: u64) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib: f64 = field(&status, "VmHWM").context("no VmHWM")?.trim_end_matches(" kB").parse()?;
    Ok(kib / 1024.0)
}
