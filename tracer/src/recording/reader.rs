//! Reads a recording, which may be cut short, damaged or made to do harm.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use zstd::stream::raw::{DParameter, Decoder, InBuffer, Operation, OutBuffer};

use super::{MAGIC, MAX_CHUNK_BYTES, MAX_EXPANSION, VERSION, WINDOW_LOG, codec::Codec, limits::is_plausible};
use crate::model::event::Event;

/// What a file may expand to beyond [`MAX_EXPANSION`].
const UNCONDITIONAL_BYTES: u64 = 4 << 20;

pub const DAMAGED: &str = "it is damaged; copy it again from where it was recorded";

/// True also for a file that ends before it could be told.
pub fn may_start_recording(start: &[u8]) -> bool {
    start.iter().zip(MAGIC).all(|(found, expected)| *found == expected)
}

pub struct Reader<R> {
    source: R,
    decompressor: Decoder<'static>,
    codec: Codec,
    chunk: Vec<u8>,
    position: usize,
    stored_bytes: u64,
    expanded_bytes: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(mut source: R) -> Result<Self> {
        let head = take(&mut source, MAGIC.len() + 4)?;
        ensure!(
            may_start_recording(&head),
            "it is not a gputrace recording; make one with `-o run.gputrace`"
        );
        let version = head
            .get(MAGIC.len()..)
            .and_then(|bytes| bytes.try_into().ok())
            .map_or(VERSION, u32::from_le_bytes);
        ensure!(
            version <= VERSION,
            "it is in format {version}, and this gputrace reads up to {VERSION}; use a newer gputrace"
        );
        ensure!(version > 0, DAMAGED);
        let mut decompressor = Decoder::new()?;
        decompressor.set_parameter(DParameter::WindowLogMax(WINDOW_LOG))?;
        Ok(Self {
            source,
            decompressor,
            codec: Codec::default(),
            chunk: Vec::new(),
            position: 0,
            stored_bytes: 0,
            expanded_bytes: 0,
        })
    }

    /// None at the end of the file, or of its last whole chunk.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        while self.position == self.chunk.len() {
            if !self.read_chunk()? {
                return Ok(None);
            }
        }
        let mut rest = &self.chunk[self.position..];
        let event = self.codec.decode(&mut rest).context("it is damaged, or was made by a newer gputrace")?;
        self.position = self.chunk.len() - rest.len();
        ensure!(is_plausible(&event), "it holds sizes, counts or times that no run could have; {DAMAGED}");
        Ok(Some(event))
    }

    fn read_chunk(&mut self) -> Result<bool> {
        let Ok(head) = <[u8; 8]>::try_from(take(&mut self.source, 8)?) else { return Ok(false) };
        let [len, checksum]: [u32; 2] = zerocopy::transmute!(head);
        let (len, checksum) = (u32::from_le(len) as usize, u32::from_le(checksum));
        // A host that dies can leave zeros where the last writes were to go.
        if len == 0 {
            return Ok(false);
        }
        ensure!(len <= MAX_CHUNK_BYTES, DAMAGED);
        let stored = take(&mut self.source, len)?;
        if stored.len() < len {
            return Ok(false);
        }
        if crc32fast::hash(&stored) != checksum {
            ensure!(
                stored.ends_with(&[0]) && take(&mut self.source, 8)?.iter().all(|&byte| byte == 0),
                DAMAGED
            );
            return Ok(false);
        }
        self.stored_bytes += len as u64;
        let allowed_bytes = (UNCONDITIONAL_BYTES + MAX_EXPANSION * self.stored_bytes - self.expanded_bytes)
            .min(MAX_CHUNK_BYTES as u64);
        self.chunk.clear();
        self.position = 0;
        let mut input = InBuffer::around(&stored);
        while input.pos() < len || self.chunk.len() == self.chunk.capacity() {
            self.chunk.reserve(64 << 10);
            let filled = self.chunk.len();
            self.decompressor
                .run(&mut input, &mut OutBuffer::around_pos(&mut self.chunk, filled))
                .ok()
                .context(DAMAGED)?;
            ensure!(
                self.chunk.len() as u64 <= allowed_bytes,
                "it expands to far more than any real recording; {DAMAGED}"
            );
        }
        self.expanded_bytes += self.chunk.len() as u64;
        Ok(true)
    }
}

/// Up to `len` bytes; fewer only at the end of the file.
fn take(source: &mut impl Read, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(len as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
