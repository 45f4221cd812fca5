//! Explains each failed allocation, and describes each allocator's cache.

use std::cmp::Reverse;

use super::{
    figures::Figures,
    schema::{Cause, FailedAllocation, Fragmentation, FreeBlocks, Held, OtherProcess, Pools, SizeCount},
};
use crate::{
    ledger::{
        devices::Totals,
        failures::FailureEntry,
        fragmentation::{AllocatorSummary, Moment},
        gpu::DriverPart,
    },
    model::{figure::Quality, stack::Caller, torch},
};

/// A card's total exceeds what its processes are charged by about this much at most.
const UNCHARGED_BYTES: u64 = 64 << 20;
/// Well above what a context costs, for a job that died before the driver could be asked.
const MAX_CONTEXT_BYTES: u64 = 2 << 30;

pub fn failed_allocation(entry: &FailureEntry, totals: &Totals, figures: &Figures<'_>) -> FailedAllocation {
    let device = &totals.devices[entry.device];
    let usable_bytes = device.memory.map(|memory| memory.total_bytes.saturating_sub(memory.reserved_bytes));
    let is_device_full = entry.failure.is_device_full();
    let held = is_device_full.then(|| held(entry, usable_bytes));
    let (stack, stack_is_cut) = figures.python_stack(entry.caller);
    let free_blocks =
        entry.free_blocks.as_ref().map(|blocks| free_blocks(blocks, entry.first_at_ns, figures));
    FailedAllocation {
        pid: entry.pid,
        bytes: entry.failure.bytes,
        count: entry.count,
        at_seconds: figures.seconds(entry.first_at_ns),
        call: entry.failure.function.to_string(),
        error_code: entry.failure.error_code,
        out_of_memory: entry.failure.is_out_of_memory,
        device: device.uuid.clone(),
        // A lost record could be the driver's refusal, whose absence is what shows a limit.
        cause: held
            .as_ref()
            .filter(|_| figures.0.lost_events == 0)
            .map_or(Cause::Unknown, |held| cause(entry, held, usable_bytes)),
        stack,
        stack_is_cut,
        in_backward: entry.caller == Caller::Backward,
        held,
        largest_free_block_bytes: free_blocks.as_ref().map(|blocks| blocks.largest_bytes),
        free_blocks,
    }
}

fn held(entry: &FailureEntry, usable_bytes: Option<u64>) -> Held {
    let usage = &entry.usage;
    let has_torch = usage.torch_allocators > 0;
    let is_charged = usage.charged_processes > 0;
    let is_apart = usage.blind_processes == 0 || !is_charged;
    let own_bytes = usage.charged_bytes.max(usage.footprint_bytes) as u64;
    let explained_bytes = if is_apart { usage.footprint_bytes } else { usage.reserved_bytes } as u64;
    let others = entry.others.iter().map(|other| OtherProcess {
        pid: other.pid,
        name: other.name.clone(),
        bytes: other.bytes,
        in_job: other.is_in_job,
    });
    let mut other_processes: Vec<_> = others.collect();
    other_processes.sort_by_key(|other| (Reverse(other.bytes), other.pid));
    let used_bytes = own_bytes + other_processes.iter().map(|other| other.bytes).sum::<u64>();
    Held {
        tensors_bytes: has_torch.then_some(usage.tensors_bytes as u64),
        cache_bytes: has_torch.then_some((usage.reserved_bytes - usage.tensors_bytes).max(0) as u64),
        other_libraries_bytes: is_apart.then_some((usage.footprint_bytes - usage.reserved_bytes) as u64),
        context_and_rest_bytes: is_charged.then_some(own_bytes - explained_bytes),
        other_processes,
        free_bytes: usable_bytes.map(|usable_bytes| usable_bytes.saturating_sub(used_bytes)),
    }
}

fn cause(entry: &FailureEntry, held: &Held, usable_bytes: Option<u64>) -> Cause {
    let asked_bytes = entry.failure.bytes;
    // A small tensor needs a whole segment, and a large expandable one is made piece by piece.
    let needed_bytes = match entry.driver {
        DriverPart::NotAsked => return Cause::Limit,
        DriverPart::Refused { bytes } => bytes.max(asked_bytes),
        DriverPart::Unseen => asked_bytes,
    };
    let cache_bytes = held.cache_bytes.unwrap_or(0);
    let Some(free_bytes) = held.free_bytes else {
        return if cache_bytes >= asked_bytes { Cause::Fragmentation } else { Cause::Unknown };
    };
    // By these figures it should have fitted, so they are missing whatever it was that took the room.
    let is_context_unknown = held.context_and_rest_bytes.is_none();
    if free_bytes >= needed_bytes.saturating_add(UNCHARGED_BYTES) {
        return Cause::Unknown;
    }
    let free_bytes = free_bytes.min(needed_bytes.saturating_sub(1));
    let outside_bytes: u64 =
        held.other_processes.iter().filter(|other| !other.in_job).map(|other| other.bytes).sum();
    if usable_bytes.is_some_and(|usable_bytes| asked_bytes > usable_bytes) {
        Cause::Capacity
    } else if free_bytes + outside_bytes >= needed_bytes {
        let fits_with_any_context = entry.usage.blind_processes == 0
            && free_bytes + outside_bytes >= needed_bytes.saturating_add(MAX_CONTEXT_BYTES);
        if is_context_unknown && !fits_with_any_context { Cause::Unknown } else { Cause::Neighbour }
    } else if cache_bytes > 0 && cache_bytes + free_bytes >= asked_bytes {
        if is_context_unknown && cache_bytes < asked_bytes { Cause::Unknown } else { Cause::Fragmentation }
    } else {
        Cause::Capacity
    }
}

fn free_blocks(blocks: &torch::FreeBlocks, at_ns: u64, figures: &Figures<'_>) -> FreeBlocks {
    FreeBlocks {
        at_seconds: figures.seconds(at_ns),
        quality: Quality::Sampled,
        allocated_bytes: blocks.counters.allocated.bytes,
        reserved_bytes: blocks.counters.reserved.bytes,
        largest_bytes: blocks.sizes.first().map_or(0, |(bytes, _)| *bytes),
        sizes: blocks.sizes.iter().map(|&(bytes, count)| SizeCount { bytes, count }).collect(),
        private_pool_bytes: blocks.private_bytes,
    }
}

pub fn fragmentation(totals: &Totals, figures: &Figures<'_>) -> Vec<Fragmentation> {
    let describe = |summary: &AllocatorSummary| {
        let history = &summary.history;
        let Moment { at_ns, counters, was_read } = history.fullest?;
        let blocks = |blocks: &Option<(u64, torch::FreeBlocks)>| {
            blocks.as_ref().map(|(at_ns, blocks)| free_blocks(blocks, *at_ns, figures))
        };
        Some(Fragmentation {
            pid: summary.pid,
            device: totals.devices[summary.device].uuid.clone(),
            expandable_segments: history.is_expandable,
            retries: history.retries,
            at_peak: Pools {
                at_seconds: figures.seconds(at_ns),
                quality: Quality::Sampled,
                allocated_bytes: counters.allocated.bytes,
                reserved_bytes: counters.reserved.bytes,
                small_allocated_bytes: was_read.then_some(counters.small_allocated_bytes),
                small_reserved_bytes: counters.small_reserved_bytes,
                large_allocated_bytes: was_read
                    .then(|| counters.allocated.bytes.saturating_sub(counters.small_allocated_bytes)),
                large_reserved_bytes: counters.reserved.bytes.saturating_sub(counters.small_reserved_bytes),
            },
            free_blocks: blocks(&history.fullest_blocks),
            last_free_blocks: blocks(&history.last_blocks),
        })
    };
    totals.allocators.iter().filter_map(describe).collect()
}
