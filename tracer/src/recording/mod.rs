//! The `.gputrace` file: a run's events, from which any report can be made again.
//!
//! ```text
//! file  = "GPUTRACE" version:u32 chunk*
//! chunk = length:u32 crc32:u32 bytes        all little-endian
//! ```
//!
//! The chunks' bytes are one zstd stream, flushed at the end of each chunk, and each chunk holds
//! whole events as [`codec`] writes them. A file cut anywhere is therefore whole up to its last
//! complete chunk. Every later release must read what this one writes.

#[cfg(test)]
pub mod arbitrary;
pub mod codec;
mod limits;
mod polls;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use codec::Codec;
#[cfg(test)]
pub use limits::is_plausible;
pub use reader::{DAMAGED, Reader, may_start_recording};
pub use writer::{Recorder, Recording, Writer};

pub const EXTENSION: &str = ".gputrace";
const MAGIC: [u8; 8] = *b"GPUTRACE";
const VERSION: u32 = 1;

/// A chunk ends after this many bytes of events, or after a second.
const CHUNK_BYTES: usize = 256 << 10;
/// Room for that and then the largest single event.
const MAX_CHUNK_BYTES: usize = 16 << 20;
/// A reader refuses a file whose events are more than this many times its size, as a bomb.
const MAX_EXPANSION: u64 = 200;
/// How far back the compressor looks, and so how much the reader must keep: a mebibyte.
const WINDOW_LOG: u32 = 20;
