//! Findings about memory that ran out, or nearly did for want of a large enough block.

use super::{device_name, finding, size};
use crate::{
    model::figure::Metric,
    report::{
        frames::{describe_frame, own_frame},
        schema::{Cause, FailedAllocation, Finding, FindingKind, Report},
    },
};

const EXPANDABLE_ADVICE: &str =
    "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, which lets free blocks merge.";
const ALREADY_EXPANDABLE_ADVICE: &str = "Expandable segments are on already; keep tensor sizes steady from step to step, and free small tensors that outlive a step.";

pub fn killed(report: &Report) -> Option<Finding> {
    let kill = report.oom_kills.first()?;
    let (limit, advice) = match (kill.limit_bytes, report.host.ram_total_bytes) {
        (Some(bytes), _) => {
            (format!(", against a cgroup limit of {}", size(bytes)), "Raise the job's memory limit")
        }
        (None, ram_bytes) => (
            ram_bytes.map_or(String::new(), |bytes| format!(", on a host with {}", size(bytes))),
            "Free some of the host's memory",
        ),
    };
    let peak = kill
        .host_peak_bytes
        .map_or(String::new(), |bytes| format!(". The job's resident memory peaked at {}", size(bytes)));
    let text =
        format!("The kernel killed {} (pid {}) for want of host memory{peak}{limit}.", kill.name, kill.pid);
    finding(FindingKind::KilledForMemory, text, format!("{advice}, or use fewer or smaller workers."))
}

/// About the last one, which is the one that a job dies of.
pub fn out_of_memory(report: &Report) -> Option<Finding> {
    let failed = report.failed_allocations.iter().rfind(|failed| failed.held.is_some())?;
    let held = failed.held.as_ref()?;
    let place = match own_frame(&failed.stack) {
        Some(frame) => format!(" at {}", describe_frame(frame)),
        None if failed.in_backward => " in the backward pass".to_owned(),
        None => String::new(),
    };
    let opening = format!(
        "A request for {}{place} failed on {}",
        size(failed.bytes),
        device_name(report, failed.device.as_deref())
    );
    let free = held.free_bytes.map_or("an unknown amount".to_owned(), size);
    let (evidence, next_step) = match failed.cause {
        Cause::Limit => (
            format!(
                "because of the job's own memory fraction: PyTorch did not ask the driver, and {free} was free"
            ),
            "Raise or remove torch.cuda.set_per_process_memory_fraction.",
        ),
        Cause::Neighbour => {
            let outside: Vec<_> = held.other_processes.iter().filter(|other| !other.in_job).collect();
            let largest = outside.first()?;
            let evidence = format!(
                "because processes outside the job held {}, the largest being {} (pid {}); {free} was free",
                size(outside.iter().map(|other| other.bytes).sum()),
                largest.name.as_deref().unwrap_or("unnamed"),
                largest.pid
            );
            (evidence, "Stop them, or move the job to another device with CUDA_VISIBLE_DEVICES.")
        }
        Cause::Fragmentation => {
            let largest = failed
                .largest_free_block_bytes
                .map_or(String::new(), |bytes| format!(", but in blocks of at most {}", size(bytes)));
            let cache = size(held.cache_bytes.unwrap_or(0));
            let text = format!(
                "{opening} because of fragmentation: {free} was free and PyTorch had {cache} cached{largest}."
            );
            return finding(FindingKind::Fragmentation, text, fragmentation_advice(report, failed));
        }
        Cause::Capacity => {
            let tensors = held
                .tensors_bytes
                .map_or(String::new(), |bytes| format!(", and tensors held {}", size(bytes)));
            let advice = if report.holders.is_empty() {
                "Lower the batch size or shard the model; --stacks shows which lines hold the memory."
            } else {
                "Lower the batch size or shard the model, starting from the largest holders."
            };
            (format!("because the device is too small: {free} was free{tensors}"), advice)
        }
        Cause::Unknown => (
            "for a reason that could not be told".to_owned(),
            "Run `gputrace doctor` to see which source is missing.",
        ),
    };
    finding(FindingKind::OutOfMemory, format!("{opening} {evidence}."), next_step)
}

fn fragmentation_advice(report: &Report, failed: &FailedAllocation) -> &'static str {
    let is_expandable =
        report.fragmentation.iter().any(|cache| cache.pid == failed.pid && cache.expandable_segments);
    if is_expandable { ALREADY_EXPANDABLE_ADVICE } else { EXPANDABLE_ADVICE }
}

/// A large cache is harmless while the device has room, so it takes pressure as well.
pub fn fragmentation(report: &Report) -> Option<Finding> {
    if report.last_refusal().is_some_and(|(failed, _)| failed.cause == Cause::Fragmentation) {
        return None;
    }
    report.fragmentation.iter().find_map(|cache| {
        let device = report.device(cache.device.as_deref())?;
        let process = report.process(cache.pid)?;
        // The tensors' own peak, which the fullest reading may have missed.
        let tensors_bytes =
            process.peak[&Metric::TorchAllocated].bytes?.min(device.peak[&Metric::TorchAllocated].bytes?);
        let reserved_bytes = cache.at_peak.reserved_bytes;
        let errors = report
            .failed_allocations
            .iter()
            .filter(|failed| failed.pid == cache.pid && failed.held.is_some())
            .count() as u64;
        let recoveries = cache.retries.saturating_sub(errors);
        let is_nearly_full =
            device.total_bytes.is_some_and(|total_bytes| reserved_bytes > total_bytes / 10 * 8);
        if reserved_bytes.saturating_sub(tensors_bytes) < reserved_bytes / 4
            || !(is_nearly_full || recoveries > 0)
        {
            return None;
        }
        let retries = match recoveries {
            0 => String::new(),
            1 => ", and had to empty its cache once to go on".to_owned(),
            count => format!(", and had to empty its cache {count} times to go on"),
        };
        let text = format!(
            "PyTorch reserved {} on {} for at most {} of tensors{retries}.",
            size(reserved_bytes),
            device_name(report, cache.device.as_deref()),
            size(tensors_bytes)
        );
        finding(
            FindingKind::Fragmentation,
            text,
            if cache.expandable_segments { ALREADY_EXPANDABLE_ADVICE } else { EXPANDABLE_ADVICE },
        )
    })
}
