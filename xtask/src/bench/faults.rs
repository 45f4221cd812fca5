//! Times a page fault in a traced process and in a bystander, beside an empty probe's cost.

use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use testbed::Process;

use super::{
    Outcome, Rig, Row,
    blocks::{at_most, while_attached},
    floor::Floor,
    statistics::{Median, quantile},
};

/// Below the size of a huge page, so that each page faults.
const FAULTED_PAGES: usize = 256;
const PAGE_BYTES: usize = 4096;
pub const BLOCKS: usize = 100;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let gpu = rig.simulated_gpu()?;
    let idle = Process::spawn(&mut rig.command("cat"))?;
    let fault_ns = || Ok(1e9 * least_cpu_seconds(fault_pages)? / FAULTED_PAGES as f64);
    // Each figure comes just after an attach, since that changes which pages the kernel hands out.
    let while_tracing = |(pid, options, has_empty_probe): (u64, &[&str], bool)| -> Result<f64> {
        let measure = || {
            let _floor = has_empty_probe.then(|| Floor::on_tracepoint(c"rss_stat")).transpose()?;
            fault_ns()
        };
        let (ns, _) = while_attached(rig, &gpu, pid, options, measure)?;
        if options.is_empty() { rig.take_report() } else { rig.take_unchecked_report() }.map(|_| ns)
    };
    let conditions: [(u64, &[&str], bool); 4] = [
        (idle.pid(), &["--no-probes"], false),
        (idle.pid(), &["--no-probes"], true),
        (std::process::id().into(), &[], false),
        (idle.pid(), &[], false),
    ];
    let rounds = rig.rounds(60);
    let (mut bare_ns, mut added_ns) = (Vec::new(), [const { Vec::new() }; 3]);
    for round in 0..rounds {
        let mut round_ns = [0.0; 4];
        for turn in (round..round + conditions.len()).map(|turn| turn % conditions.len()) {
            round_ns[turn] = while_tracing(conditions[turn])?;
        }
        added_ns.iter_mut().zip(&round_ns[1..]).for_each(|(samples, ns)| samples.push(ns - round_ns[0]));
        bare_ns.push(round_ns[0]);
    }
    let [empty_ns, traced_ns, bystander_ns] = added_ns;
    let row = |work, target: f64, samples_ns: &[f64]| {
        let ratios: Vec<_> = samples_ns.iter().zip(&empty_ns).map(|(ours, empty)| ours / empty).collect();
        let ratio = Median::of(&ratios);
        Row {
            work,
            target: format!("at most {target} times what an empty probe adds"),
            measured: format!(
                "{:.2} times ({:.2} to {:.2}): {:.0} ns against {:.0} ns",
                ratio.value,
                ratio.low,
                ratio.high,
                quantile(samples_ns, 0.5),
                quantile(&empty_ns, 0.5)
            ),
            verdict: at_most(&ratio, target),
        }
    };
    Ok(Outcome {
        rows: vec![
            row("A page fault in the job", 2.0, &traced_ns),
            row("A page fault in another process", 1.25, &bystander_ns),
        ],
        method: format!(
            "a process maps, touches and unmaps {FAULTED_PAGES} pages, at {:.0} ns each with no probe. In each of \
             {rounds} rounds its least CPU time over {BLOCKS} blocks is taken with no probe, with an empty program \
             on the same raw tracepoint, while traced, and while another process is, in rotating order. A figure is the rounds' \
             median with its 95% interval.",
            quantile(&bare_ns, 0.5)
        ),
    })
}

/// The best of [`BLOCKS`] runs.
pub fn least_cpu_seconds(mut block: impl FnMut() -> Result<()>) -> Result<f64> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let mut least = Duration::MAX;
    for _ in 0..BLOCKS {
        let start = cpu_time();
        block()?;
        least = least.min(cpu_time() - start);
    }
    Ok(least.as_secs_f64())
}

pub fn fault_pages() -> Result<()> {
    const BYTES: usize = FAULTED_PAGES * PAGE_BYTES;
    // SAFETY: the writes stay within a new private mapping, which nothing else refers to.
    unsafe {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let pages = libc::mmap(std::ptr::null_mut(), BYTES, access, kind, -1, 0);
        ensure!(pages != libc::MAP_FAILED, "cannot map pages: {}", std::io::Error::last_os_error());
        (0..BYTES).step_by(PAGE_BYTES).for_each(|at| pages.cast::<u8>().add(at).write_volatile(1));
        libc::munmap(pages, BYTES);
    }
    Ok(())
}
