//! PyTorch's counters in one process, and what they reveal of memory that no probe saw.

use super::{GpuProcess, Sight};
use crate::{
    ledger::{
        contexts::Place,
        devices::{DeviceId, Totals, UNKNOWN_DEVICE},
        fragmentation::History,
        gauge::Peak,
        scope::{Gauges, Usage},
        timeline::Track,
    },
    model::{
        Ordinal,
        figure::Metric,
        torch::{Consistency, Counter, DeviceCounters, Occasion, TorchCoverage, TorchReading},
    },
};

/// PyTorch's allocator for one device.
pub struct Allocator {
    pub device: DeviceId,
    pub latest: DeviceCounters,
    pub allocated_peak: Option<Peak>,
    pub reserved_peak: Option<Peak>,
    pub tensors_high_bytes: u64,
    /// The highest that its tensors' own reports have shown; none until the first one.
    pub traced_peak_bytes: Option<u64>,
    /// It held tensors before the first report.
    pub was_traced_late: bool,
    pub history: History,
    /// What other libraries held when it was last read at rest.
    others_bytes: i64,
    pub is_stale: bool,
    /// The last reading, whether or not its levels could be used.
    read_ns: u64,
    read_counters: DeviceCounters,
}

impl Allocator {
    pub fn add_to(&self, usage: &mut Usage) {
        usage.tensors_bytes += self.latest.allocated.bytes as i64;
        usage.tensors_high_bytes += self.tensors_high_bytes as i64;
        usage.reserved_bytes += self.latest.reserved.bytes as i64;
        usage.torch_allocators += 1;
        usage.traced_allocators += i64::from(self.traced_peak_bytes.is_some());
        usage.stale_allocators += i64::from(self.is_stale);
    }
}

#[derive(Default)]
pub struct Torch {
    pub coverage: Option<TorchCoverage>,
    pub allocators: Vec<Allocator>,
    /// Some reading was whole, if only to show that no device had been used.
    pub was_read: bool,
    /// The last peaks were read.
    pub saw_end: bool,
    /// A reading before a reset or a driver call was lost.
    pub missed_probe: bool,
    /// The latest growth came from the virtual-memory allocator.
    pub grew_virtually: bool,
    /// An allocator was in the middle of a call at the latest reading.
    pub is_busy: bool,
    pub has_ended: bool,
}

impl Torch {
    /// With no ordinal, marks every device.
    pub fn mark_stale(&mut self, ordinal: Option<Ordinal>) {
        for allocator in &mut self.allocators {
            allocator.is_stale |= ordinal.is_none_or(|ordinal| ordinal == allocator.latest.ordinal);
        }
    }

    fn was_running(&self) -> bool {
        matches!(self.coverage, Some(TorchCoverage::Followed { was_running: true, .. }))
    }
}

impl GpuProcess {
    pub fn has_torch(&self) -> bool {
        self.torch.coverage.is_some()
    }

    pub fn cover_torch(&mut self, coverage: TorchCoverage) {
        self.torch.coverage = Some(coverage);
    }

    /// Returns the device and counters of each allocator whose present levels could be used.
    pub fn read_torch(
        &mut self,
        reading: &TorchReading,
        began_ns: u64,
        at_ns: u64,
        own: &mut Gauges,
        totals: &mut Totals,
    ) -> Vec<(DeviceId, DeviceCounters)> {
        // An exiting process frees its allocators, and a later read may find anything there.
        if self.torch.has_ended {
            return Vec::new();
        }
        let is_first = !self.torch.was_read;
        let is_current = began_ns >= self.changed_ns.max(self.tensors.changed_ns);
        if is_current {
            self.recognise_ordinal(&reading.devices, totals);
        }
        let mut has_moved = false;
        let mut has_explained_free = false;
        let mut levels = Vec::new();
        for counters in &reading.devices {
            let position = self.allocator(counters.ordinal, totals);
            let peak_at_ns = Some(at_ns).filter(|_| !(is_first && self.torch.was_running()));
            let allocator = &mut self.torch.allocators[position];
            has_moved |= (allocator.latest.allocated, allocator.latest.reserved)
                != (counters.allocated, counters.reserved);
            Peak { bytes: counters.allocated.peak_bytes, at_ns: peak_at_ns }
                .offer_to(&mut allocator.allocated_peak);
            Peak { bytes: counters.reserved.peak_bytes, at_ns: peak_at_ns }
                .offer_to(&mut allocator.reserved_peak);
            // A peak that has moved was reached since the last reading.
            let new_peak_bytes = Some(counters.allocated.peak_bytes)
                .filter(|&bytes| peak_at_ns.is_some() && bytes != allocator.history.last_peak_bytes);
            let last_read_ns = std::mem::replace(&mut allocator.read_ns, at_ns);
            let device = allocator.device;
            allocator.history.is_paused = !totals.span.is_open();
            allocator.history.read(counters, new_peak_bytes, at_ns);
            // In a window, a peak counts if both of the readings that it lies between are inside.
            let has_moved_peak = |now: Counter, before: Counter| {
                Some(now.peak_bytes).filter(|&bytes| bytes != before.peak_bytes)
            };
            let new_peaks = [
                (
                    Metric::TorchAllocated,
                    has_moved_peak(counters.allocated, allocator.read_counters.allocated),
                ),
                (Metric::TorchReserved, has_moved_peak(counters.reserved, allocator.read_counters.reserved)),
            ];
            allocator.read_counters = *counters;
            let is_counted = totals.span.holds(Some(last_read_ns)) && !self.excluded.contains(&device);
            for (metric, bytes) in new_peaks.into_iter().filter(|_| is_counted) {
                let Some(bytes) = bytes else { continue };
                totals
                    .enclosing(own, device, metric)
                    .into_iter()
                    .for_each(|gauge| gauge.saw(Peak { bytes, at_ns: peak_at_ns }));
            }
            totals.timeline.spike(Track::Memory(Metric::TorchAllocated), new_peak_bytes.unwrap_or(0), at_ns);
            if counters.consistency != Consistency::Torn && is_current {
                has_explained_free |= self.infer_untraced(counters, is_first, totals);
                self.update_allocator(position, counters, peak_at_ns.is_some(), at_ns);
                let device = self.torch.allocators[position].device;
                levels.extend(Some((device, *counters)).filter(|_| !self.excluded.contains(&device)));
            }
        }
        // A poll may fall inside the free, before PyTorch has counted it.
        let is_after_free = reading.occasion != Occasion::Poll
            || reading.devices.iter().all(|counters| counters.consistency == Consistency::Settled);
        if is_current
            && is_after_free
            && reading.is_whole
            && let Some(freed_ns) = self.unknown_free_ns.take()
            && !has_explained_free
        {
            self.charges.expire(freed_ns);
        }
        let torch = &mut self.torch;
        torch.is_busy = reading.devices.iter().any(|counters| counters.consistency != Consistency::Settled);
        torch.was_read |= reading.is_whole;
        match reading.occasion {
            Occasion::Poll => torch.saw_end &= !has_moved,
            Occasion::Probe => {
                torch.saw_end &= !has_moved;
                torch.missed_probe |= !reading.is_whole && !torch.allocators.is_empty();
            }
            Occasion::LikelyEnd => torch.saw_end = reading.is_whole,
            Occasion::End => (torch.saw_end, torch.has_ended) = (reading.is_whole, true),
        }
        levels
    }

    pub(super) fn allocator(&mut self, ordinal: Ordinal, totals: &mut Totals) -> usize {
        if let Some(known) =
            self.torch.allocators.iter().position(|allocator| allocator.latest.ordinal == ordinal)
        {
            return known;
        }
        self.torch.allocators.push(Allocator {
            device: UNKNOWN_DEVICE,
            latest: DeviceCounters { ordinal, ..DeviceCounters::default() },
            allocated_peak: None,
            reserved_peak: None,
            tensors_high_bytes: 0,
            traced_peak_bytes: None,
            was_traced_late: false,
            history: History::default(),
            others_bytes: 0,
            is_stale: true,
            read_ns: 0,
            read_counters: DeviceCounters::default(),
        });
        // An allocator is placed through the accounts on its ordinal, so there must be one.
        self.account(Place::Untraced(ordinal), totals);
        self.torch.allocators.len() - 1
    }

    fn update_allocator(
        &mut self,
        position: usize,
        counters: &DeviceCounters,
        has_history: bool,
        at_ns: u64,
    ) {
        let held_bytes = self.held_bytes(counters.ordinal, true);
        let allocator = &mut self.torch.allocators[position];
        let (before, reserved_bytes) = (allocator.latest, counters.reserved.bytes);
        // The counters are copied before each growth. So if the peak has risen since the last
        // reading and nothing was released, it was reached with today's reserved bytes.
        let was_level = match self.sight {
            Sight::None => reserved_bytes == before.reserved.bytes,
            _ => reserved_bytes >= before.reserved.bytes,
        };
        let peak_bytes = counters.allocated.peak_bytes;
        let has_peaked = has_history
            && was_level
            && (before.allocated.peak_bytes + 1..=reserved_bytes).contains(&peak_bytes);
        allocator.tensors_high_bytes = if has_peaked { peak_bytes } else { counters.allocated.bytes };
        allocator.history.infer(*counters, allocator.tensors_high_bytes, at_ns);
        allocator.latest = *counters;
        // A poll can see a tensor just before its report does, and the holders go by the reports.
        if allocator.traced_peak_bytes.is_some() {
            allocator.latest.allocated.bytes = before.allocated.bytes.min(reserved_bytes);
            allocator.tensors_high_bytes = allocator.latest.allocated.bytes;
        }

        // An expandable segment is counted only once all its pieces are made. Until then they
        // would look like another library's.
        let others_bytes = held_bytes - reserved_bytes as i64;
        let is_in_flight = counters.consistency == Consistency::Busy
            && (others_bytes < 0 || (self.torch.grew_virtually && others_bytes > allocator.others_bytes));
        allocator.is_stale = is_in_flight;
        allocator.history.is_expandable |=
            self.torch.grew_virtually && reserved_bytes > before.reserved.bytes;
        if !is_in_flight {
            allocator.others_bytes = others_bytes;
        }
    }

    fn held_bytes(&self, ordinal: Ordinal, with_untraced: bool) -> i64 {
        let on_ordinal = self.accounts.iter().filter(|account| account.ordinal == Some(ordinal));
        on_ordinal
            .filter(|account| with_untraced || !account.is_untraced())
            .map(|account| account.device_bytes)
            .sum()
    }

    /// What PyTorch holds beyond the traced memory was taken unseen. Says whether that has fallen.
    fn infer_untraced(&mut self, counters: &DeviceCounters, is_first: bool, totals: &mut Totals) -> bool {
        if matches!(self.sight, Sight::MaybeLate | Sight::LikelyLate) && counters.reserved.peak_bytes > 0 {
            self.sight = Sight::Late;
        }
        let unplaced = self.accounts.iter().filter(|account| account.ordinal.is_none());
        let unplaced_bytes: i64 =
            if is_first { unplaced.map(|account| account.device_bytes).sum() } else { 0 };
        let beyond_bytes =
            (counters.reserved.bytes as i64 - self.held_bytes(counters.ordinal, false) - unplaced_bytes)
                .max(0);
        let position = self.account(Place::Untraced(counters.ordinal), totals);
        let account = &mut self.accounts[position];
        let before_bytes = account.device_bytes;
        account.device_bytes = match (self.sight, self.unknown_free_ns) {
            (Sight::None, _) => beyond_bytes,
            (Sight::Late, _) if is_first => beyond_bytes,
            (Sight::Late, Some(_)) => beyond_bytes.min(before_bytes),
            _ => return false,
        };
        if self.unknown_free_ns.is_some_and(|freed_ns| self.charges.is_after(freed_ns)) {
            account.polled_bytes = account.device_bytes;
        }
        // The driver's last reading may cover this memory already.
        account.polled_bytes = account.polled_bytes.max(account.device_bytes);
        let has_fallen = account.device_bytes < before_bytes;
        if before_bytes == 0 {
            self.place_accounts(totals);
        }
        has_fallen
    }

    /// A context from before tracing is on the one ordinal whose cache grew just as it did.
    pub(super) fn recognise_ordinal(&mut self, devices: &[DeviceCounters], totals: &mut Totals) {
        let growth_bytes = |counters: &DeviceCounters| {
            let before =
                self.torch.allocators.iter().find(|allocator| allocator.latest.ordinal == counters.ordinal);
            counters.reserved.bytes as i64
                - before.map_or(0, |allocator| allocator.latest.reserved.bytes as i64)
        };
        let grown: Vec<_> = devices
            .iter()
            .map(|counters| (counters.ordinal, growth_bytes(counters)))
            .filter(|(_, bytes)| *bytes > 0)
            .collect();
        let is_torn = devices.iter().any(|counters| counters.consistency == Consistency::Torn);
        // With no growth yet, this may be a reading from between the driver's call and PyTorch's count.
        if grown.is_empty() || is_torn {
            return;
        }
        let mut has_learned = false;
        for account in &mut self.accounts {
            let growth_bytes = std::mem::take(&mut account.recent_growth_bytes);
            let mut matches = grown.iter().filter(|(_, bytes)| *bytes == growth_bytes);
            if let (None, Some(&(ordinal, _)), None) = (account.ordinal, matches.next(), matches.next()) {
                account.ordinal = Some(ordinal);
                has_learned = true;
            }
        }
        if has_learned {
            self.place_accounts(totals);
        }
    }
}
