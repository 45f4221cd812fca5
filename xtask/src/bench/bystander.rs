//! Measures what the daemon adds to the page faults and system calls of a process with no GPU.

use std::{hint::black_box, time::Duration};

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use testbed::eventually;

use super::{Outcome, Rig, Row, Verdict, daemon::Daemon, statistics::Median};

const TARGET_PERCENT: f64 = 1.0;
/// Below the size of a huge page, so that each page faults.
const FAULTED_BYTES: usize = 1 << 20;
const SYSTEM_CALLS: usize = 2000;
const BLOCKS: usize = 100;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let rounds = rig.rounds(100);
    let mut percents = [Vec::new(), Vec::new()];
    let mut before = least_seconds()?;
    for _ in 0..rounds {
        let daemon = Daemon::start(rig, &[])?;
        let mut job = daemon.run("device 0 repeat 6000 { alloc a 2M free a sleep 10 }")?;
        eventually("the daemon traces the job", || {
            Ok((daemon.scrape()?.sum("gputrace_gpu_allocations_peak_bytes") > 0).then_some(()))
        })?;
        let traced = least_seconds()?;
        drop(daemon);
        // It dies with the namespace, once the daemon has closed its probes.
        job.finish(128 + libc::SIGKILL)?;
        let after = least_seconds()?;
        for (work, percents) in percents.iter_mut().enumerate() {
            percents.push(100.0 * (2.0 * traced[work] / (before[work] + after[work]) - 1.0));
        }
        before = after;
    }
    let row = |(work, percents): (&'static str, Vec<f64>)| {
        let Median { value, low, high } = Median::of(&percents);
        Row {
            work,
            target: format!("at most {TARGET_PERCENT}% slower"),
            measured: format!("{value:+.2}% ({low:+.2}% to {high:+.2}%)"),
            verdict: match (low <= TARGET_PERCENT, high <= TARGET_PERCENT) {
                (_, true) => Verdict::Met,
                (true, false) => Verdict::Unresolved,
                (false, false) => Verdict::Missed,
            },
        }
    };
    let works = ["A bystander's page faults under the daemon", "A bystander's system calls under the daemon"];
    Ok(Outcome {
        rows: works.into_iter().zip(percents).map(row).collect(),
        method: format!(
            "in each of {rounds} rounds a daemon starts, traces one job and stops. The bystander maps, touches and \
             unmaps pages, and calls `getppid`. Its least CPU time over {BLOCKS} blocks is compared with the mean of \
             those before and after; the figure is the median, with its 95% bounds."
        ),
    })
}

/// For a block of page faults, and for one of system calls.
fn least_seconds() -> Result<[f64; 2]> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let mut least = [Duration::MAX; 2];
    for _ in 0..BLOCKS {
        let start = cpu_time();
        fault_pages()?;
        let middle = cpu_time();
        (0..SYSTEM_CALLS).for_each(|_| _ = black_box(rustix::process::getppid()));
        least = [least[0].min(middle - start), least[1].min(cpu_time() - middle)];
    }
    Ok(least.map(|time| time.as_secs_f64()))
}

fn fault_pages() -> Result<()> {
    // SAFETY: the writes stay within a new private mapping, which nothing else refers to.
    unsafe {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let pages = libc::mmap(std::ptr::null_mut(), FAULTED_BYTES, access, kind, -1, 0);
        ensure!(pages != libc::MAP_FAILED, "cannot map pages: {}", std::io::Error::last_os_error());
        (0..FAULTED_BYTES).step_by(4096).for_each(|at| pages.cast::<u8>().add(at).write_volatile(1));
        libc::munmap(pages, FAULTED_BYTES);
    }
    Ok(())
}
