//! What is remembered of one PyTorch allocator's cache: at its fullest, at the end, and its trend.

use super::{
    devices::DeviceId,
    timeline::{Series, TREND_BUCKETS},
};
use crate::model::{
    Pid,
    torch::{Consistency, DeviceCounters, FreeBlocks},
};

/// Past twice this many allocators of ended processes, only this many are kept: the largest.
const SUMMARIES_KEPT: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub at_ns: u64,
    pub counters: DeviceCounters,
    /// False where only the total of the tensors is known, and not their pools.
    pub was_read: bool,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    /// The moment with most reserved and then most allocated.
    pub fullest: Option<Moment>,
    pub fullest_blocks: Option<(u64, FreeBlocks)>,
    pub last_blocks: Option<(u64, FreeBlocks)>,
    pub retries: u64,
    pub is_expandable: bool,
    /// The most that tensors held, over time.
    pub trend: Option<Series>,
    pub last_peak_bytes: u64,
    /// The window is closed.
    pub is_paused: bool,
}

fn fullness(counters: &DeviceCounters) -> (u64, u64) {
    (counters.reserved.bytes, counters.allocated.bytes)
}

impl History {
    pub fn read(&mut self, counters: &DeviceCounters, new_peak_bytes: Option<u64>, at_ns: u64) {
        self.last_peak_bytes = counters.allocated.peak_bytes;
        if counters.consistency == Consistency::Torn {
            return;
        }
        self.retries = self.retries.max(counters.retries);
        self.note_tensors(new_peak_bytes.unwrap_or(counters.allocated.bytes), at_ns);
        self.offer(Moment { at_ns, counters: *counters, was_read: true });
    }

    /// Tensors are known to have held `bytes` while the segments were as in `counters`.
    pub fn infer(&mut self, mut counters: DeviceCounters, bytes: u64, at_ns: u64) {
        counters.allocated.bytes = bytes;
        self.offer(Moment { at_ns, counters, was_read: false });
    }

    fn offer(&mut self, new: Moment) {
        match &mut self.fullest {
            _ if self.is_paused => {}
            Some(old)
                if (fullness(&new.counters), new.was_read) <= (fullness(&old.counters), old.was_read) =>
            {
                // A tensor's report does not say which pool has just grown; the next reading does.
                if new.was_read && !old.was_read && new.counters.reserved == old.counters.reserved {
                    old.counters.small_reserved_bytes = new.counters.small_reserved_bytes;
                }
            }
            fullest => *fullest = Some(new),
        }
    }

    pub fn note_tensors(&mut self, bytes: u64, at_ns: u64) {
        if !self.is_paused {
            self.trend.get_or_insert_with(|| Series::new(at_ns, TREND_BUCKETS)).spike(bytes, at_ns);
        }
    }

    pub fn read_blocks(&mut self, blocks: FreeBlocks, at_ns: u64) {
        if self.is_paused {
            return;
        }
        if self
            .fullest_blocks
            .as_ref()
            .is_none_or(|(_, fullest)| fullness(&blocks.counters) > fullness(&fullest.counters))
        {
            self.fullest_blocks = Some((at_ns, blocks.clone()));
        }
        self.last_blocks = Some((at_ns, blocks));
    }
}

#[derive(Clone, Debug)]
pub struct AllocatorSummary {
    pub pid: Pid,
    pub device: DeviceId,
    pub history: History,
}

impl AllocatorSummary {
    pub fn keep(summaries: &mut Vec<Self>, pid: Pid, device: DeviceId, history: &History) {
        if summaries.len() >= 2 * SUMMARIES_KEPT {
            summaries.sort_by_key(|summary| {
                std::cmp::Reverse(summary.history.fullest.map(|moment| fullness(&moment.counters)))
            });
            summaries.truncate(SUMMARIES_KEPT);
        }
        summaries.push(Self { pid, device, history: history.clone() });
    }
}
