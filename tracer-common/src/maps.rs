//! Values of the maps that both sides read or write.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A page count and the highest it has been.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct PageGauge {
    pub pages: i64,
    pub peak_pages: i64,
    pub peak_at_ns: u64,
}

/// The one value of the `STATE` map.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct State {
    /// Resident pages of the whole tree.
    pub resident: PageGauge,
    /// The tree's threads, and the most that there have been at once.
    pub threads: i64,
    pub most_threads: i64,
    /// Records that found the ring full, and entries that found a table full.
    pub lost: u64,
    /// The loader's PID namespace, in which every reported pid is given.
    pub namespace: u64,
    pub namespace_level: u32,
    pub loader_pid: u32,
    /// Non-zero while the root is still a copy of the loader, whose memory must not count.
    pub root_is_held: u32,
    /// How many running processes have been adopted.
    pub adopted: u32,
    /// The traced cgroup: its directory's inode, which is unique only within its hierarchy.
    pub cgroup_id: u64,
    pub cgroup_hierarchy: u64,
}

/// One address space of the tree, keyed by its `mm_struct`.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct AddressSpace {
    /// The last value of each kernel counter: file, anonymous, swap (unused), shared.
    pub counters: [i64; 4],
    pub resident: PageGauge,
    pub pid: u64,
}

/// How many places a [`TorchWatch`] may name.
pub const TORCH_VECTOR_CANDIDATES: usize = 3;

/// Tells the programs where one process keeps PyTorch's per-device allocators. Keyed by pid.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct TorchWatch {
    /// Addresses that may hold the `std::vector` of allocators. The first with its shape is used.
    pub vectors: [u64; TORCH_VECTOR_CANDIDATES],
    /// Offset in an allocator of a word that is zero until the device is used; zero if unknown.
    pub in_use_offset: u64,
    /// Written by the programs: memory was taken since the last release.
    pub has_grown: u16,
    /// Written by the programs: memory was released since the counters were last copied.
    pub has_shrunk: u16,
    /// Written by the programs: the last fatal signal for which the counters were copied.
    pub copied_for_signal: u32,
}

impl TorchWatch {
    /// The first element's address and the length, if three words have the shape of a short
    /// `std::vector` of pointers.
    #[inline(always)]
    pub fn elements([begin, end, capacity]: [u64; 3]) -> Option<(u64, u64)> {
        let (used, held) = (end.wrapping_sub(begin), capacity.wrapping_sub(begin));
        let fits = begin > 4096 && (begin | end) % 8 == 0 && 0 < used && used <= held && held <= 8 * 256;
        fits.then_some((begin, used / 8))
    }
}

/// A sieve is an array beside a hash map, with a count of the keys that fall in each slot. Reading
/// it takes no call into the kernel, which is most of the cost of finding that a key is absent.
pub const SIEVE_SLOTS: u32 = 4096;

/// Spreads keys evenly over a power of two of slots.
#[inline(always)]
pub fn scatter(key: u64, slots: u32) -> u32 {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - slots.ilog2())) as u32
}
