//! Recognises PyTorch's statistics in the raw bytes of a device allocator.
//!
//! They move between versions, so they are found by shape: the counters must obey every relation
//! that holds between them. Bytes that fit no shape are refused, never guessed at.

use tracer_common::records::TORCH_WINDOW_BYTES;
use zerocopy::FromBytes;

use crate::model::{
    Ordinal,
    torch::{Consistency, Counter, DeviceCounters},
};

pub type Window = [u8; TORCH_WINDOW_BYTES];

/// PyTorch's `Stat`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct Stat {
    current: i64,
    peak: i64,
    allocated: i64,
    freed: i64,
}

/// PyTorch's `StatArray`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct Pools {
    all: Stat,
    small: Stat,
    large: Stat,
}

/// The start of PyTorch's `DeviceStats`.
#[derive(FromBytes)]
#[repr(C)]
struct Head {
    allocations: Pools,
    segments: Pools,
    active_blocks: Pools,
    split_blocks: Pools,
    allocated_bytes: Pools,
    reserved_bytes: Pools,
}

/// The rest, which newer versions put after a table of their own.
#[derive(FromBytes)]
#[repr(C)]
struct Tail {
    active_bytes: Pools,
    split_bytes: Pools,
    requested_bytes: Pools,
    retries: i64,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Layout {
    head_offset: usize,
    gap_bytes: usize,
}

/// Those of 2.1 to 2.16. Used only to choose between layouts that both fit.
const KNOWN_LAYOUTS: [Layout; 3] = [
    Layout { head_offset: 40, gap_bytes: 0 },
    Layout { head_offset: 40, gap_bytes: 32 },
    Layout { head_offset: 64, gap_bytes: 32 },
];

/// Segments come in multiples of this.
const SEGMENT_BYTES: i64 = 2 << 20;
/// The smallest block.
pub const BLOCK_BYTES: i64 = 512;
/// More than any device holds.
const MAX_BYTES: i64 = 1 << 44;

impl Pools {
    fn is_coherent(&self) -> bool {
        let Self { all, small, large } = self;
        let is_sum = |field: fn(&Stat) -> i64| field(small).checked_add(field(large)) == Some(field(all));
        [all, small, large].iter().all(|stat| {
            (0..=stat.peak).contains(&stat.current)
                && stat.peak < MAX_BYTES
                && stat.allocated.min(stat.freed) >= 0
        }) && is_sum(|stat| stat.current)
            && is_sum(|stat| stat.allocated)
            && is_sum(|stat| stat.freed)
            && (small.peak.max(large.peak)..=small.peak + large.peak).contains(&all.peak)
    }
}

struct Stats {
    head: Head,
    tail: Tail,
}

impl Stats {
    fn at(window: &Window, layout: Layout) -> Option<Self> {
        let (head, rest) = Head::read_from_prefix(&window[layout.head_offset..]).ok()?;
        Some(Self { head, tail: Tail::read_from_prefix(rest.get(layout.gap_bytes..)?).ok()?.0 })
    }

    fn is_coherent(&self) -> bool {
        let Self { head, tail } = self;
        let arrays = [
            &head.allocations,
            &head.segments,
            &head.active_blocks,
            &head.split_blocks,
            &head.allocated_bytes,
            &head.reserved_bytes,
            &tail.active_bytes,
            &tail.split_bytes,
            &tail.requested_bytes,
        ];
        let nests = |level: fn(&Pools) -> i64| {
            let (count, allocated_bytes) = (level(&head.allocations), level(&head.allocated_bytes));
            [count * BLOCK_BYTES, allocated_bytes, level(&tail.active_bytes), level(&head.reserved_bytes)]
                .is_sorted()
                && count <= level(&head.active_blocks)
                && (count == 0) == (allocated_bytes == 0)
        };
        arrays.iter().all(|pools| pools.is_coherent())
            && nests(|pools| pools.all.current)
            && nests(|pools| pools.all.peak)
            && tail.active_bytes.all.current + tail.split_bytes.all.current <= head.reserved_bytes.all.current
    }

    /// Whether the peaks are believable, though the rest was caught in mid-update.
    fn has_sane_peaks(&self) -> bool {
        [0, self.head.allocated_bytes.all.peak, self.head.reserved_bytes.all.peak, MAX_BYTES].is_sorted()
            && self.has_whole_segments()
    }

    fn has_whole_segments(&self) -> bool {
        self.head.reserved_bytes.all.peak % SEGMENT_BYTES == 0
    }

    /// Whether the device has been used since the process began.
    fn was_used(&self) -> bool {
        let reserved = self.head.reserved_bytes.all;
        reserved.peak > 0 || reserved.allocated > 0
    }
}

/// The bytes are not statistics in any layout that is understood.
#[derive(Debug, PartialEq)]
pub struct Unrecognised;

/// Decodes the allocators of one process, and remembers their layout.
#[derive(Clone, Copy, Default)]
pub struct Decoder {
    layout: Option<Layout>,
}

impl Decoder {
    /// The offset of a word that is zero until the device is used: the bytes ever reserved.
    pub fn in_use_offset(&self) -> Option<u64> {
        let within_head = std::mem::offset_of!(Head, reserved_bytes) + std::mem::offset_of!(Stat, peak);
        Some((self.layout?.head_offset + within_head) as u64)
    }

    /// The bytes in free blocks, and the offset at which the arrays of statistics end.
    pub fn cache(&self, window: &Window) -> Option<(u64, usize)> {
        let layout = self.layout.or(KNOWN_LAYOUTS.into_iter().find(|&layout| {
            Stats::at(window, layout).is_some_and(|stats| stats.was_used() && stats.is_coherent())
        }))?;
        let Stats { head, tail } = Stats::at(window, layout)?;
        let free_bytes = head.reserved_bytes.all.current.checked_sub(tail.active_bytes.all.current)?;
        Some((
            free_bytes.try_into().ok()?,
            layout.head_offset + size_of::<Head>() + layout.gap_bytes + size_of::<Tail>(),
        ))
    }

    /// None for a device that has not been used.
    pub fn decode(
        &mut self,
        ordinal: Ordinal,
        window: &Window,
    ) -> Result<Option<DeviceCounters>, Unrecognised> {
        // Wherever the statistics start, their first arrays cover this part.
        if self.layout.is_none() && window[256..576].iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        let layout = self.layout.map_or_else(|| self.search(window), Ok)?;
        let stats = Stats::at(window, layout).ok_or(Unrecognised)?;
        // The allocator begins with its mutex.
        let consistency = match (stats.is_coherent(), window[..4] == [0; 4]) {
            (true, true) => Consistency::Settled,
            (true, false) => Consistency::Busy,
            (false, _) if stats.has_sane_peaks() => Consistency::Torn,
            (false, _) => return Err(Unrecognised),
        };
        // Of a torn reading only the peaks have been checked.
        let level = |stat: Stat| stat.current.clamp(0, MAX_BYTES) as u64;
        let counter = |pools: Pools| Counter { bytes: level(pools.all), peak_bytes: pools.all.peak as u64 };
        let (allocated, reserved) = (counter(stats.head.allocated_bytes), counter(stats.head.reserved_bytes));
        Ok(stats.was_used().then_some(DeviceCounters {
            ordinal,
            allocated,
            reserved,
            small_allocated_bytes: level(stats.head.allocated_bytes.small),
            small_reserved_bytes: level(stats.head.reserved_bytes.small),
            // What follows the arrays is in its place only if the layout is sure.
            retries: self.layout.map_or(0, |_| stats.tail.retries.max(0) as u64),
            consistency,
        }))
    }

    fn search(&mut self, window: &Window) -> Result<Layout, Unrecognised> {
        let fits = |layout: &Layout| {
            Stats::at(window, *layout)
                .is_some_and(|stats| stats.was_used() && stats.is_coherent() && stats.has_whole_segments())
        };
        let layouts = (0..32)
            .flat_map(|head| (0..9).map(move |gap| Layout { head_offset: 8 * head, gap_bytes: 8 * gap }));
        let mut fitting: Vec<_> = layouts.filter(fits).collect();
        if let [only] = fitting[..] {
            self.layout = Some(only);
            return Ok(only);
        }
        // Counters that are mostly zero fit several. The choice is not kept, since later ones will tell.
        fitting.retain(|layout| KNOWN_LAYOUTS.contains(layout));
        let first = *fitting.first().ok_or(Unrecognised)?;
        fitting
            .iter()
            .all(|layout| layout.head_offset == first.head_offset)
            .then_some(first)
            .ok_or(Unrecognised)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::sample::window, *};

    #[test]
    fn a_layout_never_seen_before_is_found_by_its_shape() {
        let counters = Decoder::default().decode(1, &window(104, 48)).unwrap().unwrap();
        assert_eq!(counters.allocated, Counter { bytes: 30 << 20, peak_bytes: 50 << 20 });
        assert_eq!(counters.reserved, Counter { bytes: 64 << 20, peak_bytes: 64 << 20 });
        assert_eq!(counters.consistency, Consistency::Settled);
    }

    #[test]
    fn a_layout_beyond_the_search_is_refused() {
        let window = window(40, 200);
        assert_eq!(Decoder::default().decode(0, &window), Err(Unrecognised));
    }

    #[test]
    fn a_half_made_update_gives_only_peaks_and_only_once_the_layout_is_known() {
        let whole = window(40, 0);
        let mut torn = whole;
        torn[40] += 1;
        let mut decoder = Decoder::default();
        assert_eq!(decoder.decode(0, &torn), Err(Unrecognised));
        decoder.decode(0, &whole).unwrap();
        assert_eq!(decoder.decode(0, &torn).unwrap().unwrap().consistency, Consistency::Torn);

        // As in memory that an exiting process has freed and used again.
        let reserved_peak = decoder.in_use_offset().unwrap() as usize;
        torn[reserved_peak] = 1;
        assert_eq!(decoder.decode(0, &torn), Err(Unrecognised));
    }
}
