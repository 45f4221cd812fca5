//! Who holds memory now, who held it at the peak, and who still held it at the end.
//!
//! A new peak copies nothing. Each holder remembers which peak it last saw, and saves its share of
//! that peak only when it next changes.

use rustc_hash::FxHashMap;

use super::gauge::Peak;
use crate::model::stack::{Caller, Origin};

/// Holders of nothing are swept out when the table reaches this, or twice its size after a sweep.
const FIRST_SWEEP: usize = 4096;

/// One allocation. All that are alike have one entry.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Holding {
    pub origin: Origin,
    pub bytes: u64,
}

impl Holding {
    /// Memory from before the probes is counted in single bytes, its sizes being unknown.
    const EARLIER: Self = Self { origin: Origin { caller: Caller::Earlier, native: None }, bytes: 1 };
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub count: i64,
    /// Since when there has been at least one, and when the last was made.
    pub since_ns: u64,
    pub newest_ns: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    now: Tally,
    at_peak: Tally,
    /// The peak that `at_peak` belongs to. If there has been a later one, `now` is its share.
    peaks_seen: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Holders {
    entries: FxHashMap<Holding, Entry>,
    total_bytes: i64,
    pub peak: Option<Peak>,
    peaks: u64,
    sweep_at: usize,
    pub at_end: FxHashMap<Holding, Tally>,
}

impl Holders {
    fn change(&mut self, holding: Holding, count: i64, at_ns: u64) {
        if self.entries.len() >= self.sweep_at.max(FIRST_SWEEP) {
            let peaks = self.peaks;
            self.entries.retain(|_, entry| entry.now.count != 0 || entry.share(peaks).count != 0);
            self.sweep_at = 2 * self.entries.len();
        }
        let entry = self.entries.entry(holding).or_default();
        (entry.at_peak, entry.peaks_seen) = (entry.share(self.peaks), self.peaks);
        if count > 0 {
            entry.now.newest_ns = at_ns;
            if entry.now.count == 0 {
                entry.now.since_ns = at_ns;
            }
        }
        entry.now.count += count;
        self.total_bytes += count * holding.bytes as i64;
    }

    /// Called once every change of one moment is in.
    pub fn settle(&mut self, at_ns: u64) {
        if self.total_bytes > self.peak.map_or(0, |peak| peak.bytes as i64) {
            self.peak = Some(Peak::new(self.total_bytes as u64, at_ns));
            self.peaks += 1;
        }
    }

    /// All that a report could yet list.
    pub fn holdings(&self) -> impl Iterator<Item = &Holding> {
        self.entries.keys().chain(self.at_end.keys())
    }

    pub fn at_peak(&self) -> impl Iterator<Item = (Holding, Tally)> {
        let shares = self.entries.iter().map(|(holding, entry)| (*holding, entry.share(self.peaks)));
        shares.filter(|(_, tally)| tally.count > 0)
    }
}

impl Entry {
    fn share(&self, peaks: u64) -> Tally {
        if self.peaks_seen == peaks { self.at_peak } else { self.now }
    }
}

/// One process's dealings with the holders, which are none unless stacks were asked for.
#[derive(Default)]
pub struct Book {
    traced_bytes: i64,
    earlier_bytes: i64,
}

impl Book {
    pub fn enter(&mut self, holders: &mut Option<Holders>, holding: Holding, count: i64, at_ns: u64) {
        if let Some(holders) = holders {
            holders.change(holding, count, at_ns);
            self.traced_bytes += count * holding.bytes as i64;
        }
    }

    /// Whatever of the process's total has no holder was taken before the probes came.
    pub fn balance(&mut self, holders: &mut Option<Holders>, total_bytes: i64, at_ns: u64) {
        let earlier_bytes = (total_bytes - self.traced_bytes).max(0);
        if let Some(holders) = holders
            && earlier_bytes != self.earlier_bytes
        {
            holders.change(Holding::EARLIER, earlier_bytes - self.earlier_bytes, at_ns);
            self.earlier_bytes = earlier_bytes;
        }
    }

    pub fn close(&mut self, holders: &mut Option<Holders>, live: impl Iterator<Item = Holding>, at_ns: u64) {
        if holders.is_some() {
            live.for_each(|holding| self.enter(holders, holding, -1, at_ns));
            self.balance(holders, 0, at_ns);
        }
    }

    pub fn note_end(&self, holders: &mut Option<Holders>, live: impl Iterator<Item = Holding>) {
        let Some(holders) = holders else { return };
        let earlier = Some((Holding::EARLIER, self.earlier_bytes)).filter(|(_, count)| *count > 0);
        for (holding, count) in live.map(|holding| (holding, 1)).chain(earlier) {
            let now = holders.entries.get(&holding).map(|entry| entry.now).unwrap_or_default();
            holders.at_end.entry(holding).or_insert(Tally { count: 0, ..now }).count += count;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_proptest(256))]

        #[test]
        fn the_holders_at_the_peak_are_those_of_a_copy_taken_then(moves in prop::collection::vec((0..4_u32, 1..4_u64, any::<bool>()), 0..200)) {
            let mut holders = Holders::default();
            let (mut live, mut at_peak, mut peak_bytes) = (BTreeMap::<Holding, i64>::new(), BTreeMap::new(), 0);
            for (stack, bytes, is_free) in moves {
                let holding = Holding { origin: Origin { caller: Caller::Python(stack), native: None }, bytes };
                let count = if is_free && live.contains_key(&holding) { -1 } else { 1 };
                holders.change(holding, count, 0);
                holders.settle(0);
                *live.entry(holding).or_default() += count;
                live.retain(|_, count| *count > 0);
                let total_bytes: i64 = live.iter().map(|(holding, count)| holding.bytes as i64 * count).sum();
                if total_bytes > peak_bytes {
                    (peak_bytes, at_peak) = (total_bytes, live.clone());
                }
            }
            prop_assert_eq!(holders.at_peak().map(|(holding, tally)| (holding, tally.count)).collect::<BTreeMap<_, _>>(), at_peak);
            prop_assert_eq!(holders.peak.map_or(0, |peak| peak.bytes as i64), peak_bytes);
        }
    }
}
