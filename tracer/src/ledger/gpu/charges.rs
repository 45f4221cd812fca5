//! What the driver charges to a process, and how that figure is carried between polls.
//!
//! The carried figure is the last reading plus the traced changes that the reading does not
//! cover. Where a call may or may not be in a reading, it is assumed to be: that can only make the
//! figure too low, which a sampled figure may be, and never too high.

use std::collections::VecDeque;

use super::{Account, GpuProcess, Sight, pools::Pools};
use crate::{
    ledger::{
        allocations::Block,
        devices::{DeviceId, Totals},
        gauge::Peak,
        scope::Gauges,
    },
    model::{call::MemoryKind, figure::Metric, host::Vendor},
};

/// A free is seen as it starts, and may wait for the device. With no earlier reading to compare
/// with, a first reading this soon after one is not carried.
const FREE_SETTLES_NS: u64 = 50_000_000;

const SURPRISES_KEPT: usize = 16;

#[derive(Clone, Copy)]
struct Free {
    account: usize,
    bytes: i64,
    at_ns: u64,
}

#[derive(Default)]
pub struct Charges {
    /// The last usable reading. A device that lists the process without a figure has none.
    readings: Vec<(DeviceId, Option<i64>)>,
    began_ns: u64,
    /// Readings from before this no longer hold.
    expired_ns: u64,
    /// When a reading exceeded the figure carried up to it, and by how much; the latest few. A
    /// call that spans several polls shows in the first, and returns after the last.
    surprises: VecDeque<(u64, i64)>,
    /// A call was taken to be in the last reading, whose excess may have been something else.
    has_guessed: bool,
    /// The latest call, if it was a free.
    last_free: Option<Free>,
    /// What the peak would have been had the first reading's overhead been known from the start.
    pub likely_peak_bytes: Option<u64>,
    pub was_refused: bool,
    /// Readings in a row that were less than the traced allocations.
    short_readings: u32,
    pub has_disagreed: bool,
    pub pools: Pools,
    /// How much of the carried figure may be free memory in pools.
    pool_slack_bytes: i64,
    pool_freed_bytes: i64,
    least_overhead_bytes: Option<i64>,
}

impl Charges {
    pub fn reading(
        &self,
        is_counted: impl Fn(DeviceId) -> bool,
        unknown_free_ns: Option<u64>,
    ) -> Option<i64> {
        if self.has_expired(unknown_free_ns) {
            return None;
        }
        self.readings
            .iter()
            .filter(|(device, _)| is_counted(*device))
            .filter_map(|(_, bytes)| *bytes)
            .reduce(|a, b| a + b)
    }

    pub fn has_expired(&self, unknown_free_ns: Option<u64>) -> bool {
        self.began_ns < self.expired_ns.max(unknown_free_ns.unwrap_or(0))
    }

    pub fn devices(&self) -> impl Iterator<Item = DeviceId> {
        self.readings.iter().map(|(device, _)| *device)
    }

    pub fn is_after(&self, at_ns: u64) -> bool {
        self.began_ns >= at_ns
    }

    pub fn expire(&mut self, at_ns: u64) {
        self.expired_ns = at_ns;
    }

    pub(super) fn note_growth(&mut self, account: &mut Account, block: Block, entered_ns: u64) {
        self.last_free = None;
        let mut bytes = block.bytes as i64;
        let mut cover = |available_bytes: &mut i64| {
            let covered_bytes = bytes.min(*available_bytes);
            account.polled_bytes += covered_bytes;
            *available_bytes -= covered_bytes;
            bytes -= covered_bytes;
        };
        if block.kind == MemoryKind::Pooled {
            cover(&mut self.pool_slack_bytes);
        }
        for (_, surprise_bytes) in self.surprises.iter_mut().filter(|(polled_ns, _)| entered_ns < *polled_ns)
        {
            self.has_guessed |= ![0, block.bytes as i64].contains(surprise_bytes);
            cover(surprise_bytes);
        }
    }

    /// A pool gives back what it was not told to keep at its next sync, which is not probed. So
    /// such a free is counted at once, since a figure that is too low is the lesser fault.
    pub(super) fn note_free(&mut self, account: &mut Account, block: Block, at_ns: u64) {
        let bytes = block.bytes as i64;
        if block.kind != MemoryKind::Pooled {
            // One unmap can free several blocks.
            let earlier_bytes =
                self.last_free.filter(|free| free.at_ns == at_ns).map_or(0, |free| free.bytes);
            self.last_free =
                Some(Free { account: block.account as usize, bytes: earlier_bytes + bytes, at_ns });
            return;
        }
        self.pool_freed_bytes = self.pool_freed_bytes.saturating_add(bytes);
        // A threshold covers what is in use too.
        let held_bytes = account.pooled_bytes + self.pool_slack_bytes;
        let kept_bytes = self.pools.threshold_bytes(block.pool).saturating_sub(held_bytes).clamp(0, bytes);
        account.polled_bytes -= kept_bytes;
        self.pool_slack_bytes += kept_bytes;
    }

    /// Whatever the driver charges beyond its least overhead may be waiting in a pool.
    fn note_overhead(&mut self, overhead_bytes: i64) {
        let first_guess_bytes = (overhead_bytes - self.pool_freed_bytes).max(0);
        let least_bytes =
            self.least_overhead_bytes.map_or(first_guess_bytes, |least| least.min(overhead_bytes));
        self.least_overhead_bytes = Some(least_bytes);
        self.pool_slack_bytes = overhead_bytes - least_bytes;
    }
}

impl GpuProcess {
    /// The caller of the last free has gone on, so no reading begun from now on can include it.
    pub(super) fn note_frees_finished(&mut self, at_ns: u64) {
        if self.charges.last_free.take().is_some() {
            self.changed_ns = at_ns;
        }
    }

    /// Whether a context may be missing from the carried figure.
    pub fn wants_charges(&self) -> bool {
        self.evidence.may_have_new_device || self.charges.has_guessed
    }

    pub fn was_charged_since(&self, at_ns: u64) -> bool {
        self.charges.is_after(at_ns)
    }

    /// Takes the driver's figures for each device that lists the process.
    pub fn charge(
        &mut self,
        readings: Vec<(DeviceId, Option<i64>)>,
        began_ns: u64,
        at_ns: u64,
        own: &mut Gauges,
        totals: &mut Totals,
    ) {
        // Whatever else is made of them, these levels were reached.
        for &(device, bytes) in &readings {
            if totals.devices[device].is_excluded {
                continue;
            }
            self.charges.was_refused |= bytes.is_none();
            for gauge in totals.enclosing(own, device, Metric::GpuProcess) {
                gauge.saw(Peak::new(bytes.unwrap_or(0) as u64, at_ns));
            }
        }
        if matches!(self.sight, Sight::MaybeLate | Sight::LikelyLate) {
            self.sight = match (readings.is_empty(), self.vendor) {
                (false, _) => Sight::Late,
                // NVML can overlook a process in a container, so its silence needs a second witness.
                (true, Vendor::Nvidia) => Sight::MaybeLate,
                (true, _) if began_ns >= self.probed_ns => Sight::Whole,
                (true, _) => self.sight,
            };
        }
        if self.changed_ns >= began_ns {
            return;
        }
        let counted = readings.iter().filter(|(device, _)| !totals.devices[*device].is_excluded);
        let total_bytes: i64 = counted.filter_map(|(_, bytes)| *bytes).sum();
        let before = self.usage(None);
        let is_short =
            self.sight == Sight::Whole && total_bytes > 0 && total_bytes < before.allocations_bytes;
        self.charges.short_readings = if is_short { self.charges.short_readings + 1 } else { 0 };
        self.charges.has_disagreed |= self.charges.short_readings >= 2;
        let mut surprise_bytes = (total_bytes - before.charged_bytes).max(0);
        let maybe_unfinished = self.charges.last_free.filter(|free| free.bytes <= surprise_bytes);
        let is_first = before.charged_processes == 0;
        if is_first && maybe_unfinished.is_some_and(|free| began_ns - free.at_ns < FREE_SETTLES_NS) {
            return;
        }
        for account in &mut self.accounts {
            account.polled_bytes = account.device_bytes;
        }
        self.charges.last_free = maybe_unfinished.filter(|_| !is_first);
        if let Some(free) = self.charges.last_free {
            self.accounts[free.account].polled_bytes += free.bytes;
            // Or an allocation that is under way would be taken off a second time.
            surprise_bytes -= free.bytes;
        }
        if self.charges.likely_peak_bytes.is_none() && total_bytes > 0 {
            let overhead_bytes = (total_bytes - before.allocations_bytes).max(0) as u64;
            self.charges.likely_peak_bytes = Some(own[Metric::GpuAllocations].peak_bytes() + overhead_bytes);
        }
        if total_bytes > 0 {
            if self.sight == Sight::Late {
                self.charges.least_overhead_bytes = Some(0);
            }
            self.charges.note_overhead((total_bytes - before.allocations_bytes).max(0));
        }
        self.charges.readings = readings;
        self.charges.surprises.extend(Some((at_ns, surprise_bytes)).filter(|_| surprise_bytes > 0));
        if self.charges.surprises.len() > SURPRISES_KEPT {
            self.charges.surprises.pop_front();
        }
        self.charges.began_ns = began_ns;
        (self.evidence.may_have_new_device, self.charges.has_guessed) = (false, false);
        self.place_accounts(totals);
    }
}
