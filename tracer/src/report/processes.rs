//! Describes the job's processes, those that were killed, and those outside it.

use super::{
    figures::{Figures, Subject},
    schema::{OomKill, Outsider, Process, Share, Tree},
};
use crate::{
    ledger::{
        devices::{Totals, UNKNOWN_DEVICE},
        outsiders::Outsiders,
        tree,
    },
    model::figure::Metric,
};

pub fn describe(process: tree::Process, totals: &Totals, figures: &Figures<'_>) -> Process {
    let (peak, last) = figures.of(Subject::Process, &process.gauges);
    let shown = process.shares.iter().filter(|share| {
        share.charged_peak_bytes > 0 && (share.device != UNKNOWN_DEVICE || totals.has_unplaced_memory)
    });
    let shares = shown.map(|share| Share {
        uuid: totals.devices[share.device].uuid.clone(),
        allocations_peak_bytes: share.allocations_peak_bytes,
        process_peak_bytes: share.charged_peak_bytes,
    });
    Process {
        pid: process.pid,
        ppid: process.parent,
        part: None,
        name: process.program.name,
        script: process.program.script,
        running: process.ended_ns.is_none(),
        devices: shares.collect(),
        peak,
        last,
    }
}

pub fn oom_kill(process: &tree::Process, tree: &Tree, figures: &Figures<'_>) -> Option<OomKill> {
    Some(OomKill {
        pid: process.pid,
        at_seconds: figures.seconds(process.killed_for_memory_ns?),
        name: process.program.name.clone(),
        host_peak_bytes: tree.peak[&Metric::HostRss].bytes,
        limit_bytes: process.memory_limit_bytes,
    })
}

/// Only those whose GPU memory grew.
pub fn outsiders(outsiders: &Outsiders) -> Vec<Outsider> {
    let grown = outsiders.seen.iter().filter(|(_, outsider)| outsider.gained_bytes > 0);
    grown
        .map(|(&pid, outsider)| Outsider {
            pid,
            name: outsider.name.clone(),
            gained_bytes: outsider.gained_bytes,
        })
        .collect()
}
