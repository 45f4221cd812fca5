//! One process's tensors, where PyTorch's report of each is probed.

use rustc_hash::FxHashMap;

use super::GpuProcess;
use crate::{
    ledger::{
        devices::{DeviceId, Totals},
        gauge::Peak,
        holders::{Book, Holding},
    },
    model::{
        Ordinal,
        stack::Origin,
        torch::{Counter, DeviceCounters, FreeBlocks, TensorChange},
    },
};

#[derive(Default)]
pub struct Tensors {
    /// By address.
    pub live: FxHashMap<u64, (Holding, Ordinal)>,
    pub book: Book,
    pub changed_ns: u64,
}

impl GpuProcess {
    /// How many tensors live, if all of them are known.
    pub fn tensor_count(&self) -> Option<u64> {
        let are_known = self
            .torch
            .allocators
            .iter()
            .all(|allocator| allocator.traced_peak_bytes.is_some() && !allocator.was_traced_late);
        (are_known && !self.torch.allocators.is_empty()).then_some(self.tensors.live.len() as u64)
    }

    pub fn change_tensor(&mut self, change: TensorChange, at_ns: u64, totals: &mut Totals) -> bool {
        if self.torch.has_ended {
            return false;
        }
        let position = self.take_totals(change, at_ns, totals);
        let allocator = &mut self.torch.allocators[position];
        if allocator.traced_peak_bytes.is_none() {
            allocator.was_traced_late = change.allocated_bytes as i64 != change.bytes;
        }
        allocator.traced_peak_bytes = allocator.traced_peak_bytes.max(Some(change.allocated_bytes));
        if change.bytes > 0 {
            allocator.history.note_tensors(change.allocated_bytes, at_ns);
        }

        let Tensors { live, book, .. } = &mut self.tensors;
        let holding = Holding {
            origin: Origin { caller: change.caller, native: None },
            bytes: change.bytes.unsigned_abs(),
        };
        let gone = if change.bytes > 0 {
            book.enter(
                &mut totals.tensor_holders,
                holding,
                self.left_out.tensor_count(change.ordinal),
                at_ns,
            );
            live.insert(change.address, (holding, change.ordinal))
        } else {
            live.remove(&change.address)
        };
        if let Some((gone, ordinal)) = gone {
            book.enter(&mut totals.tensor_holders, gone, -self.left_out.tensor_count(ordinal), at_ns);
        }
        true
    }

    /// Takes the totals that come with a report, and returns the position of their allocator.
    pub(super) fn take_totals(&mut self, change: TensorChange, at_ns: u64, totals: &mut Totals) -> usize {
        let position = self.allocator(change.ordinal, totals);
        let before = self.torch.allocators[position].latest;
        let counter = |bytes, before: Counter| Counter { bytes, peak_bytes: before.peak_bytes.max(bytes) };
        let latest = DeviceCounters {
            allocated: counter(change.allocated_bytes, before.allocated),
            reserved: counter(change.reserved_bytes.max(change.allocated_bytes), before.reserved),
            ..before
        };
        let has_grown = latest.reserved.bytes > before.reserved.bytes;
        if has_grown {
            self.recognise_ordinal(&[latest], totals);
        }
        let allocator = &mut self.torch.allocators[position];
        (allocator.latest, allocator.tensors_high_bytes, allocator.is_stale) =
            (latest, latest.allocated.bytes, false);
        allocator.history.is_expandable |= has_grown && self.torch.grew_virtually;
        Peak::new(latest.allocated.bytes, at_ns).offer_to(&mut allocator.allocated_peak);
        Peak::new(latest.reserved.bytes, at_ns).offer_to(&mut allocator.reserved_peak);
        allocator.history.is_paused = !totals.span.is_open();
        allocator.history.infer(latest, latest.allocated.bytes, at_ns);
        self.tensors.changed_ns = at_ns;
        position
    }

    /// Returns the device that the blocks are on.
    pub fn read_free_blocks(
        &mut self,
        blocks: FreeBlocks,
        at_ns: u64,
        totals: &mut Totals,
    ) -> Option<DeviceId> {
        if self.torch.has_ended {
            return None;
        }
        let position = self.allocator(blocks.counters.ordinal, totals);
        let allocator = &mut self.torch.allocators[position];
        allocator.history.read_blocks(blocks, at_ns);
        Some(allocator.device)
    }
}
