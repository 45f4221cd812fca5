//! Copies the start of a structure in one read, since reads are most of the cost of a walk.

use aya_ebpf::helpers::generated::bpf_probe_read_user;

/// Large enough for a word at any one-byte offset, so that no access needs a check.
#[repr(C, align(8))]
pub struct Window([u8; 256 + 8]);

impl Window {
    /// Says whether the address could be read. If not, the bytes are zero.
    #[inline(always)]
    pub fn load(&mut self, address: u64, bytes: u8) -> bool {
        copy(&mut self.0, address, bytes.into()) == 0
    }

    /// Loads as far as the word at `last_offset`.
    #[inline(always)]
    pub fn load_through(&mut self, address: u64, last_offset: u8) -> bool {
        copy(&mut self.0, address, u64::from(last_offset) + 8) == 0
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

/// Copies as many of `bytes` as fit. If the job's memory cannot be read, they are zero and the
/// result is negative.
#[inline(always)]
pub fn copy<const BYTES: usize>(to: &mut [u8; BYTES], address: u64, bytes: u64) -> i32 {
    let bytes = bytes.min(BYTES as u64) as u32;
    // SAFETY: the length is within the buffer, and the helper checks the address.
    unsafe { bpf_probe_read_user(to.as_mut_ptr().cast(), bytes, address as *const _) as i32 }
}
