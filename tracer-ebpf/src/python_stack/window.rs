//! Copies of the job's structures. A read costs the same for a word as for a page, and reads are
//! most of the cost of a walk.

use aya_ebpf::helpers::generated::bpf_probe_read_user;

use super::branchless::{at_most, is_below, is_zero};

/// How far a [`Stretch`] reaches below its last structure. It leaves a thread's room under the
/// 4 KiB that the kernel will give a map's value.
const REACH_BYTES: usize = 1792;
/// The smallest page of any architecture.
const PAGE_BYTES: u64 = 4096;

/// The start of one structure. It holds a word at any one-byte offset, so no access needs a check.
#[repr(C)]
pub struct Window([u8; 256 + 8]);

impl Window {
    /// Says whether the address could be read. If not, the bytes are zero.
    #[inline(always)]
    pub fn load(&mut self, address: u64, bytes: u8) -> bool {
        copy(&mut self.0[..bytes.into()], address) == 0
    }

    /// Loads as far as the word at `last_offset`.
    #[inline(always)]
    pub fn load_through(&mut self, address: u64, last_offset: u8) -> bool {
        copy(&mut self.0[..usize::from(last_offset) + 8], address) == 0
    }

    #[inline(always)]
    pub fn word(&self, offset: u8) -> u64 {
        // SAFETY: the window holds a word past any offset. BPF has no need of alignment, and
        // `read_unaligned` would go byte by byte.
        unsafe { self.0.as_ptr().add(offset.into()).cast::<u64>().read() }
    }

    #[inline(always)]
    pub fn half_word(&self, offset: u8) -> u32 {
        // SAFETY: as for a word.
        unsafe { self.0.as_ptr().add(offset.into()).cast::<u32>().read() }
    }

    #[inline(always)]
    pub fn byte(&self, offset: u8) -> u8 {
        self.0[usize::from(offset)]
    }
}

/// A structure and the memory below it, in which more of its kind may lie.
#[repr(C)]
pub struct Stretch {
    start: u64,
    /// How many addresses, from `start` on, a whole structure can have.
    places: u64,
    bytes: [u8; REACH_BYTES + size_of::<Window>()],
}

impl Stretch {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.places = 0;
    }

    /// A mask.
    #[inline(always)]
    pub fn holds(&self, address: u64) -> u64 {
        let offset = address.wrapping_sub(self.start);
        is_zero(offset >> 32) & is_below(offset, self.places)
    }

    /// Reaches down only if the mask is set, and only within the page, which must be there.
    #[inline(always)]
    pub fn load(&mut self, address: u64, bytes: u8, reach_mask: u64) -> bool {
        let reach_bytes = at_most::<REACH_BYTES>(((address % PAGE_BYTES) & reach_mask) as u32);
        (self.start, self.places) = (address - reach_bytes as u64, reach_bytes as u64 + 1);
        // SAFETY: the reach and a structure fit.
        copy(unsafe { self.bytes.get_unchecked_mut(..reach_bytes + usize::from(bytes)) }, self.start) == 0
    }

    /// The structure at an address that the stretch holds.
    #[inline(always)]
    pub fn at(&self, address: u64) -> &Window {
        let offset = at_most::<REACH_BYTES>(address.wrapping_sub(self.start) as u32);
        // SAFETY: a window is plain bytes, and one fits past any such offset.
        unsafe { &*self.bytes.as_ptr().add(offset).cast() }
    }
}

/// If the job's memory cannot be read, the bytes are zero and the result is negative.
#[inline(always)]
pub fn copy(to: &mut [u8], address: u64) -> i64 {
    // SAFETY: the length is the buffer's, and the helper checks the address.
    unsafe { bpf_probe_read_user(to.as_mut_ptr().cast(), to.len() as u32, address as *const _) }
}
