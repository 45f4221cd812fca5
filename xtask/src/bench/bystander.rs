//! Measures what the daemon adds to the page faults and system calls of a process with no GPU.

use std::hint::black_box;

use anyhow::Result;
use testbed::eventually;

use super::{
    Outcome, Rig, Row,
    blocks::{at_most, show},
    daemon::Daemon,
    faults::{BLOCKS, fault_pages, least_cpu_seconds},
    statistics::Median,
};

const TARGET_PERCENT: f64 = 1.0;
const SYSTEM_CALLS: usize = 2000;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let rounds = rig.rounds(50);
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
        let median = Median::of(&percents);
        Row {
            work,
            target: format!("at most {TARGET_PERCENT}% slower"),
            measured: show(&median),
            verdict: at_most(&median, TARGET_PERCENT),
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
    let call_system = || {
        (0..SYSTEM_CALLS).for_each(|_| _ = black_box(rustix::process::getppid()));
        Ok(())
    };
    Ok([least_cpu_seconds(fault_pages)?, least_cpu_seconds(call_system)?])
}
