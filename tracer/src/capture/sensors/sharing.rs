//! Measures how the tree's pages are shared, which means walking its page tables.
//!
//! A walk holds up the process's `mmap` calls, for about 6 ms a GiB, so walks are rationed.

use std::{thread::sleep, time::Duration};

use super::processes::{borrows_memory, has_not_exec_since_fork, read_sizes, stat};
use crate::{
    capture::{clock::thread_cpu_ns, sink::Sink},
    model::{
        Pid,
        event::{SharingSample, What},
        figure::Metric,
    },
};

const INTERVAL: Duration = Duration::from_millis(250);
/// Sweeps take at most one part in this many of the time.
const DUTY: i64 = 200;
/// How much unused time may be saved up for later sweeps.
const MAX_CREDIT_NS: i64 = 50_000_000;
/// A walk of this much takes about 5 ms, the longest stall that is caused unasked.
const MAX_UNASKED_BYTES: u64 = 850 << 20;
/// Without forked workers, sharing is measured again when resident memory has moved by one part in this many.
const MOVED_PARTS: u64 = 200;

pub fn run(sink: &Sink, is_asked: bool) {
    let mut credit_ns = 0;
    // A fork on its way to an exec is no worker, so a worker must be seen twice.
    let mut forked = Vec::new();
    let (mut swept_pids, mut swept_bytes) = (Vec::new(), 0);
    loop {
        sleep(INTERVAL);
        credit_ns = (credit_ns + INTERVAL.as_nanos() as i64 / DUTY).min(MAX_CREDIT_NS);
        let pids = sink.live_pids();
        let bytes = sink.read(|ledger| ledger.totals.tree.gauges[Metric::HostRss].bytes.unwrap_or(0));
        // A worker's copy of a page on writing to it changes no resident size.
        let is_steady =
            forked.is_empty() && pids == swept_pids && bytes.abs_diff(swept_bytes) < bytes / MOVED_PARTS;
        if credit_ns > 0 && (is_asked || !is_steady) {
            let cpu_ns = thread_cpu_ns();
            if let Some(outcome) = sweep(&pids, is_asked, &mut forked) {
                sink.submit(outcome);
                (swept_pids, swept_bytes) = (pids, bytes);
            }
            credit_ns -= (thread_cpu_ns() - cpu_ns) as i64;
        }
    }
}

/// None if it must be tried again.
fn sweep(pids: &[Pid], is_asked: bool, forked: &mut Vec<Pid>) -> Option<What> {
    let stats: Vec<_> =
        pids.iter().filter_map(|&pid| stat(pid)).filter(|stat| !borrows_memory(stat)).collect();
    let is_forked =
        |stat: &&procfs::process::Stat| has_not_exec_since_fork(stat) && pids.contains(&(stat.ppid as Pid));
    let forked_before =
        std::mem::replace(forked, stats.iter().filter(is_forked).map(|stat| stat.pid as Pid).collect());
    let has_workers = forked.iter().any(|pid| forked_before.contains(pid));

    let page_bytes = rustix::param::page_size() as u64;
    if !is_asked && !has_workers && stats.iter().any(|stat| stat.rss * page_bytes > MAX_UNASKED_BYTES) {
        let reason = "measuring a large process would stall it; --pss does so anyway".to_owned();
        return forked.is_empty().then_some(What::SharingSweepSkipped { reason });
    }
    let sample = |pid: Pid| {
        let [rss_bytes, pss_bytes, clean_bytes, dirty_bytes] =
            read_sizes(pid, "smaps_rollup", ["Rss", "Pss", "Private_Clean", "Private_Dirty"])?;
        Some(SharingSample {
            pid,
            rss_bytes,
            pss_bytes,
            uss_bytes: clean_bytes + dirty_bytes,
            is_forked_worker: forked.contains(&pid),
        })
    };
    let samples: Option<Vec<_>> = stats.iter().map(|stat| sample(stat.pid as Pid)).collect();
    // When a sharer leaves in mid-sweep, its share is counted again in the others.
    let has_stayed = |before: &procfs::process::Stat| {
        stat(before.pid as Pid).is_some_and(|now| now.startstack == before.startstack)
    };
    samples.filter(|samples| !samples.is_empty() && stats.iter().all(has_stayed)).map(What::SharingSweep)
}
