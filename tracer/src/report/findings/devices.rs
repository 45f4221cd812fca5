//! Findings about how a job is spread over its devices.

use super::{device_name, finding, size};
use crate::{
    model::figure::{Metric, Quality},
    report::schema::{Finding, FindingKind, Process, Report},
};

/// A smaller difference between devices is not worth anyone's time.
const MIN_IMBALANCE_BYTES: u64 = 1 << 30;

pub fn imbalance(report: &Report) -> Option<Finding> {
    let used = report.devices.iter().filter(|device| device.uuid.is_some()).filter_map(|device| {
        let bytes =
            device.peak[&Metric::GpuAllocations].bytes.max(device.peak[&Metric::TorchReserved].bytes)?;
        (bytes > 0).then_some((bytes, device))
    });
    let mut used: Vec<_> = used.collect();
    used.sort_by_key(|(bytes, _)| *bytes);
    let (fullest_bytes, fullest) = used.pop()?;
    let (typical_bytes, _) = *used.get(used.len() / 2)?;
    if fullest_bytes < typical_bytes + MIN_IMBALANCE_BYTES.max(typical_bytes / 2) {
        return None;
    }
    let peers = if used.len() == 1 {
        used[0].1.label()
    } else {
        "a typical one of the job's other devices".to_owned()
    };
    let text = format!(
        "{} peaked at {}, and {peers} at {}, so it will run out first.",
        fullest.label(),
        size(fullest_bytes),
        size(typical_bytes)
    );
    finding(
        FindingKind::Imbalance,
        text,
        "Look for work that only one rank does, such as loading a checkpoint without map_location, or gathering outputs.",
    )
}

/// A context on a device where the process allocates nothing, while it works on another.
pub fn stray_contexts(report: &Report) -> Option<Finding> {
    let strays = |process: &'_ Process| {
        let works_elsewhere =
            process.devices.iter().any(|share| share.uuid.is_some() && share.allocations_peak_bytes > 0);
        // After a late attach, a device with no known allocations may still have many.
        let is_known = process.peak[&Metric::GpuAllocations].quality == Quality::Exact
            || process.peak[&Metric::TorchReserved].bytes.is_some();
        let is_placed =
            process.devices.iter().all(|share| share.uuid.is_some() || share.allocations_peak_bytes == 0);
        let idle = process
            .devices
            .iter()
            .filter(|share| share.allocations_peak_bytes == 0 && share.process_peak_bytes > 0);
        idle.filter(|_| works_elsewhere && is_known && is_placed)
            .map(|share| (share.uuid.clone(), share.process_peak_bytes))
            .collect::<Vec<_>>()
    };
    let strays: Vec<_> = report
        .processes
        .iter()
        .flat_map(|process| strays(process).into_iter().map(|stray| (process.pid, stray)))
        .collect();
    let (pid, (uuid, _)) = strays.first()?;
    let there: Vec<_> =
        strays.iter().filter(|(_, (other, _))| other == uuid).map(|(_, (_, bytes))| *bytes).collect();
    let who = if let [_] = there[..] {
        format!("Process {pid} works on another device but holds a context")
    } else {
        format!("{} processes work on other devices but hold contexts", there.len())
    };
    let text = format!(
        "{who} on {}, which costs {} there.",
        device_name(report, uuid.as_deref()),
        size(there.iter().sum())
    );
    finding(
        FindingKind::StrayContext,
        text,
        "Call torch.cuda.set_device before any other CUDA call, or give each process its own CUDA_VISIBLE_DEVICES.",
    )
}
