//! Keeps a process's memory on devices that `--devices` leaves out from being counted or listed.
//!
//! Memory whose device is not yet known is left out too, so that a figure is never too high.

use super::GpuProcess;
use crate::{
    ledger::{
        allocations::Block,
        devices::{Totals, UNKNOWN_DEVICE},
        gauge::Doubt,
        holders::Holding,
    },
    model::{Ordinal, figure::Quality},
};

/// The accounts and PyTorch allocators whose memory is not in the holders' books.
#[derive(Default, PartialEq)]
pub struct LeftOut {
    accounts: Vec<u32>,
    ordinals: Vec<Ordinal>,
}

impl LeftOut {
    /// How many times the block is in the books.
    pub fn block_count(&self, block: &Block) -> i64 {
        (block.is_on_device() && !self.accounts.contains(&block.account)).into()
    }

    pub fn tensor_count(&self, ordinal: Ordinal) -> i64 {
        (!self.ordinals.contains(&ordinal)).into()
    }
}

impl GpuProcess {
    /// Moves memory into or out of the books, as its device becomes known.
    pub(super) fn rebook(&mut self, totals: &mut Totals, at_ns: u64) {
        if self.excluded.is_empty() {
            return;
        }
        let accounts = self.accounts.iter().zip(0..).filter(|(it, _)| self.excluded.contains(&it.device));
        let allocators = self.torch.allocators.iter().filter(|it| self.excluded.contains(&it.device));
        let new = LeftOut {
            accounts: accounts.map(|(_, position)| position).collect(),
            ordinals: allocators.map(|allocator| allocator.latest.ordinal).collect(),
        };
        if new == self.left_out {
            return;
        }
        for block in self.allocations.blocks() {
            let count = new.block_count(block) - self.left_out.block_count(block);
            self.allocation_book.enter(&mut totals.allocation_holders, block.holding(), count, at_ns);
        }
        for &(holding, ordinal) in self.tensors.live.values() {
            let count = new.tensor_count(ordinal) - self.left_out.tensor_count(ordinal);
            self.tensors.book.enter(&mut totals.tensor_holders, holding, count, at_ns);
        }
        self.left_out = new;
    }

    pub(super) fn booked_blocks(&self) -> impl Iterator<Item = Holding> {
        self.allocations.blocks().filter(|block| self.left_out.block_count(block) > 0).map(Block::holding)
    }

    pub(super) fn booked_tensors(&self) -> impl Iterator<Item = Holding> {
        let booked =
            self.tensors.live.values().filter(|(_, ordinal)| self.left_out.tensor_count(*ordinal) > 0);
        booked.map(|(holding, _)| *holding)
    }

    /// Whether it holds memory that is left out only because its device is not known.
    pub(super) fn withholds_memory(&self) -> bool {
        self.excluded.contains(&UNKNOWN_DEVICE)
            && (self.accounts.iter())
                .any(|it| it.device == UNKNOWN_DEVICE && it.device_bytes + it.managed_bytes > 0)
    }

    pub(super) fn selection_doubt(&self) -> Option<Doubt> {
        let reason = "--devices leaves out memory whose device could not be told";
        (self.may_have_withheld_peak || self.withholds_memory()).then(|| Doubt::new(Quality::Partial, reason))
    }
}
