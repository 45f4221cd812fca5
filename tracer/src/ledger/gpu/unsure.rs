//! Frees that may or may not have happened, which put a peak in doubt only if memory grows afterwards.

use super::GpuProcess;
use crate::{
    ledger::{
        allocations::Block,
        devices::{DeviceId, Totals},
        gauge::Doubt,
    },
    model::figure::{Metric, Quality},
};

const EXPORTED: &str =
    "the job let go of memory that it had exported, which a descriptor may have kept alive";

impl GpuProcess {
    pub(super) fn note_unsure_free(&mut self, function: &str) {
        if self.allocations.blocks().next().is_some() {
            let reason = format!(
                "the job called {function} with memory still allocated, which it may or may not free"
            );
            self.doubt_if_it_grows = Some(Doubt::new(Quality::Partial, reason));
        }
    }

    /// Called before the totals include the block.
    pub(super) fn check_growth(&mut self, block: Block, totals: &mut Totals) {
        if let Some(doubt) = self.doubt_if_it_grows.take() {
            doubt.offer_to(&mut self.doubt);
        }
        if block.is_on_device() && totals.exported_bytes > 0 {
            totals.check_exports(self.accounts[block.account as usize].device, block.bytes as i64);
        }
    }

    /// Called once an ended process has left the totals. Its descriptors may live on in another
    /// process that uses a GPU.
    pub(super) fn leave_exports(&self, totals: &mut Totals) {
        self.allocations.blocks().for_each(|block| totals.let_go(block));
        if totals.tree.usage.charged_bytes == 0 {
            totals.exported_bytes = 0;
        }
    }
}

impl Totals {
    pub(super) fn let_go(&mut self, block: &Block) {
        if block.is_exported && block.is_on_device() {
            self.exported_bytes = self.exported_bytes.saturating_add(block.bytes as i64);
        }
    }

    fn check_exports(&mut self, device: DeviceId, growth_bytes: i64) {
        for scope in [&mut self.tree, &mut self.devices[device].scope] {
            let most_bytes =
                (scope.usage.allocations_bytes + growth_bytes).saturating_add(self.exported_bytes);
            if most_bytes as u64 > scope.gauges[Metric::GpuAllocations].peak_bytes() {
                scope.gauges.doubt(&[Metric::GpuAllocations], &Doubt::new(Quality::Partial, EXPORTED));
            }
        }
    }
}
