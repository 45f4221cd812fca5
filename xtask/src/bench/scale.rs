//! Measures the tracer on very many live allocations and very many processes, and on a tenth as many.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;
use testbed::{Process, Simulator};

use super::{Outcome, Rig, Row, Verdict};

const ALLOCATIONS: u64 = 1_000_000;
const ALLOCATION_BYTES: u64 = 512;
const PROCESSES: u64 = 10_000;
const TARGET_RSS_MIB: f64 = 150.0;
/// Ten times the work may take this many times as long, which leaves room for noise and caches.
pub const LINEAR_RATIO: f64 = 15.0;

struct Run {
    report: Value,
    wall_seconds: f64,
    cpu_seconds: f64,
    rss_mib: f64,
}

pub fn run(rig: &Rig) -> Result<Outcome> {
    let allocations = compare(rig, "One million live allocations", ALLOCATIONS, |count| {
        let script = format!("device 0 repeat {count} {{ alloc a {ALLOCATION_BYTES} }}");
        (script, count * ALLOCATION_BYTES, 1)
    })?;
    let processes = compare(rig, "A tree of 10,000 short processes", PROCESSES, |count| {
        (format!("repeat {count} {{ fork {{ exec {{ device 0 alloc a 2M }} }} join }}"), 2 << 20, count + 1)
    })?;
    Ok(Outcome {
        rows: vec![allocations, processes],
        method: format!(
            "gputrace attaches to a C program on the simulated GPU. Each short process execs, loads the driver \
             and allocates. The peak and the list of processes must be right. CPU time and peak RSS are the \
             tracer's own, start and report included; linear means at most {LINEAR_RATIO} times the wall and CPU \
             time of a tenth of the work."
        ),
    })
}

/// `job` gives the script for a count, with its true peak in bytes and its number of processes.
fn compare(rig: &Rig, work: &'static str, count: u64, job: fn(u64) -> (String, u64, u64)) -> Result<Row> {
    let mut lost = 0;
    let mut measure = |count| {
        let (script, peak_bytes, processes) = job(count);
        let run = trace(rig, &script)?;
        let peak = &run.report["tree"]["peak"]["gpu_allocations"];
        let listed = run.report["processes"].as_array().map_or(0, Vec::len) as u64;
        lost += run.report["coverage"]["lost_events"].as_u64().unwrap_or(0);
        let is_right = peak["bytes"] == peak_bytes && peak["quality"] == "exact" && listed == processes;
        ensure!(lost > 0 || is_right, "gputrace gave {peak} and {listed} processes for `{script}`");
        Ok(run)
    };
    let (tenth, whole) = (measure(count / 10)?, measure(count)?);
    let (wall_ratio, cpu_ratio) =
        (whole.wall_seconds / tenth.wall_seconds, whole.cpu_seconds / tenth.cpu_seconds);
    Ok(Row {
        work,
        target: format!("nothing lost, time linear, at most {TARGET_RSS_MIB} MiB"),
        measured: format!(
            "{lost} lost; {:.1} s, {wall_ratio:.1} times a tenth's; tracer's CPU {:.2} s, {cpu_ratio:.1} times; {:.0} MiB",
            whole.wall_seconds, whole.cpu_seconds, whole.rss_mib
        ),
        verdict: Verdict::met_if(
            lost == 0 && wall_ratio.max(cpu_ratio) <= LINEAR_RATIO && whole.rss_mib <= TARGET_RSS_MIB,
        ),
    })
}

fn trace(rig: &Rig, script: &str) -> Result<Run> {
    let gpu = Simulator::build()?.gpu()?.with("GPUSIM_INIT_MS", "0");
    let mut job = Process::spawn(gpu.command(&rig.workloads.scripted).args(["wait ready", script]))?;
    let pid = job.expect("ready")?;
    let mut tracer = rig.attach(&gpu, pid.parse()?, &[])?;
    let start = Instant::now();
    job.send("")?;
    let usage = await_usage(tracer.pid())?;
    let wall_seconds = start.elapsed().as_secs_f64();
    job.finish(0)?;
    tracer.finish(0)?;
    Ok(Run {
        report: rig.take_unchecked_report()?,
        wall_seconds,
        cpu_seconds: used_cpu_seconds(&usage),
        rss_mib: usage.ru_maxrss as f64 / 1024.0,
    })
}

pub fn used_cpu_seconds(usage: &libc::rusage) -> f64 {
    [usage.ru_utime, usage.ru_stime].iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum()
}

/// Waits for a child to end, and leaves it unreaped. Only the raw call also gives what it used.
pub fn await_usage(pid: u64) -> Result<libc::rusage> {
    // SAFETY: both structures are plain integers, and the call writes only to them.
    unsafe {
        let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = std::mem::zeroed();
        let options = libc::WEXITED | libc::WNOWAIT;
        let result =
            libc::syscall(libc::SYS_waitid, libc::P_PID, pid, &raw mut info, options, &raw mut usage);
        ensure!(result == 0, "cannot wait for gputrace: {}", std::io::Error::last_os_error());
        Ok(usage)
    }
}
