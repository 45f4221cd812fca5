//! Copies of a thread's registers and stack, for the loader to unwind.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::records::Header;

/// The stack is copied in aligned chunks, each of which lies within one page.
pub const CHUNK_BYTES: usize = 1024;
pub const CHUNKS: usize = 16;

/// Enough for the kernel's `pt_regs` on each architecture.
pub const REGISTER_WORDS: usize = 34;

/// A thread at the entry of a driver call.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct NativeStack {
    pub header: Header,
    /// Starts with the kernel's `pt_regs`.
    pub registers: [u64; REGISTER_WORDS],
    /// Where the first chunk came from.
    pub address: u64,
    /// A bit for each chunk that was copied. The others are past the stack's end, or not in memory.
    pub copied: u64,
    pub chunks: [[u8; CHUNK_BYTES]; CHUNKS],
}

impl NativeStack {
    /// The word that the thread had at `address`, if it was copied.
    pub fn word(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.address)?).ok()?;
        let index = offset / CHUNK_BYTES;
        let chunk = self.chunks.get(index).filter(|_| self.copied >> index & 1 != 0)?;
        chunk.get(offset % CHUNK_BYTES..)?.first_chunk().copied().map(u64::from_ne_bytes)
    }
}
