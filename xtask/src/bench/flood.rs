//! Allocates and frees flat out on every core, while gputrace keeps its books and writes a recording.

use std::{
    fs,
    thread::{available_parallelism, sleep},
    time::Duration,
};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use testbed::{GIB, Process};

use super::{
    Outcome, Rig, Row, Verdict,
    footprint::{cpu_seconds, peak_rss_mib},
};

const SECONDS: u64 = 60;
const QUICK_SECONDS: u64 = 5;
const PAIRS_A_BATCH: u64 = 5000;
const KEPT_BYTES: u64 = 512;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let seconds = if rig.is_quick { QUICK_SECONDS } else { SECONDS };
    let (cores, gpu) = (available_parallelism()?.get() as u64, rig.simulated_gpu()?);
    // Processes that shared a simulated machine would sleep on its lock, and leave the tracer their cores.
    let worker = |core| {
        format!(
            "fork {{ exec {{ setenv GPUSIM_STATE {} device 0 repeat-for {} {{ pairs {PAIRS_A_BATCH} 1M \
             alloc kept {KEPT_BYTES} }} alloc top {GIB} wait held }} }}",
            rig.path(&format!("state-{core}")).display(),
            1000 * seconds
        )
    };
    let mut command = gpu.command(&rig.workloads.scripted);
    let mut job = Process::spawn(command.arg("wait ready").args((0..cores).map(worker)).arg("join"))?;
    let recording = rig.path("flood.gputrace");
    let mut tracer =
        rig.attach(&gpu, job.expect("ready")?.parse()?, &["-o", &recording.to_string_lossy()])?;

    let start_up_seconds = cpu_seconds(tracer.pid())?;
    job.send("")?;
    sleep(Duration::from_secs(seconds));
    (0..cores).try_for_each(|_| job.expect("held").map(drop))?;
    let cpu_percent = 100.0 * (cpu_seconds(tracer.pid())? - start_up_seconds) / seconds as f64;
    let rss_mib = peak_rss_mib(tracer.pid())?;
    tracer.signal(Signal::INT)?;
    tracer.finish(0)?;
    let report = rig.take_unchecked_report()?;
    let output = job.finish(0)?;

    let batches: Vec<_> = output.stdout.iter().filter(|line| line.starts_with("pairs ")).collect();
    ensure!(batches.iter().all(|line| line.ends_with(" 0")), "the simulated driver refused some calls");
    let calls = batches.len() as u64 * (2 * PAIRS_A_BATCH + 1);
    let true_bytes = cores * GIB + batches.len() as u64 * KEPT_BYTES;
    let (peak, lost) = (&report["tree"]["peak"]["gpu_allocations"], &report["coverage"]["lost_events"]);
    let error_bytes = peak["bytes"].as_u64().unwrap_or(0).abs_diff(true_bytes);

    Process::spawn(rig.command(&rig.gputrace).arg("report").arg(&recording).args(rig.report_options()))?
        .finish(0)?;
    let replayed = &rig.take_unchecked_report()?["tree"]["peak"]["gpu_allocations"];
    ensure!(replayed == peak, "the recording gives {replayed} for a peak of {peak}");
    Ok(Outcome {
        rows: vec![Row {
            work: "Every core allocating and freeing flat out for a minute",
            target: "no event lost, and the right peak".to_owned(),
            measured: format!(
                "{lost} lost of {calls} calls, at {} a second; {error_bytes} bytes off; the tracer took \
                 {cpu_percent:.0}% of a core and {rss_mib:.0} MiB",
                calls / seconds
            ),
            verdict: Verdict::met_if(*lost == 0 && error_bytes == 0 && peak["quality"] == "exact"),
        }],
        method: format!(
            "{cores} C programs make successful calls to the simulated driver for {seconds} s, and compete with \
             gputrace for the cores. Each keeps one block in {PAIRS_A_BATCH}, and the peak must hold exactly those \
             and a last large one each. gputrace also writes a recording ({:.0} MB), whose replay gave the same \
             peak. Its memory is the peak RSS.",
            fs::metadata(&recording)?.len() as f64 / 1e6
        ),
    })
}
