//! Writes a recording. The disk is on a thread of its own, so that a slow one delays nothing.

use std::{
    fs::File,
    io::{self, Write},
    sync::{Arc, mpsc},
    time::Duration,
};

use parking_lot::Mutex;
use zstd::stream::write::Encoder;

use super::{CHUNK_BYTES, MAGIC, MAX_CHUNK_BYTES, MAX_EXPANSION, VERSION, WINDOW_LOG, codec::Codec};
use crate::model::event::Event;

/// How much of a run is lost if gputrace or the host dies.
const FLUSH_INTERVAL: Duration = Duration::from_millis(900);
/// Chunks waiting for the disk: 64 MiB. Past that the recording ends, rather than our memory grow.
const MAX_WAITING_CHUNKS: usize = 256;
const EMPTY_ZSTD_BLOCK: [u8; 3] = [0; 3];

/// Compresses and frames chunks of encoded events.
pub struct Writer<W> {
    pub destination: W,
    compressor: Encoder<'static, Vec<u8>>,
}

impl<W: Write> Writer<W> {
    pub fn new(mut destination: W) -> io::Result<Self> {
        destination.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        let mut compressor = Encoder::new(Vec::new(), 3)?;
        compressor.window_log(WINDOW_LOG)?;
        Ok(Self { destination, compressor })
    }

    /// Writes a whole run at once.
    pub fn write_all(destination: W, events: impl IntoIterator<Item = Event>) -> io::Result<W> {
        let (mut writer, mut codec, mut chunk) = (Self::new(destination)?, Codec::default(), Vec::new());
        for event in events {
            codec.encode(&event, &mut chunk);
            if chunk.len() >= CHUNK_BYTES {
                writer.write_chunk(&std::mem::take(&mut chunk))?;
            }
        }
        writer.write_chunk(&chunk)?;
        Ok(writer.destination)
    }

    pub fn write_chunk(&mut self, events: &[u8]) -> io::Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        if events.len() > MAX_CHUNK_BYTES {
            return Err(io::Error::other("one event is larger than the format allows"));
        }
        self.compressor.write_all(events)?;
        self.compressor.flush()?;
        let mut bytes = std::mem::take(self.compressor.get_mut());
        // An idle job's polls repeat, and can shrink by more than a reader allows.
        while (bytes.len() as u64) * MAX_EXPANSION < events.len() as u64 {
            bytes.extend(EMPTY_ZSTD_BLOCK);
        }
        let head = [bytes.len() as u32, crc32fast::hash(&bytes)].map(u32::to_le_bytes);
        self.destination.write_all(&[head.as_flattened(), &bytes].concat())
    }
}

#[derive(Default)]
struct Pending {
    codec: Codec,
    chunks: Vec<Vec<u8>>,
    /// Events are no longer kept, because they could not be written.
    is_abandoned: bool,
}

/// Takes events as they happen, and keeps them until there is a file.
#[derive(Clone)]
pub struct Recorder {
    pending: Arc<Mutex<Pending>>,
    wake: mpsc::SyncSender<Prompt>,
}

enum Prompt {
    ChunkIsFull,
    Finish,
}

/// The part of a recording that has the file.
pub struct Recording {
    recorder: Recorder,
    prompts: Option<mpsc::Receiver<Prompt>>,
    outcome: Option<mpsc::Receiver<io::Result<()>>>,
}

impl Recorder {
    pub fn new() -> (Self, Recording) {
        let (wake, prompts) = mpsc::sync_channel(2);
        let recorder = Self { pending: Arc::default(), wake };
        (recorder.clone(), Recording { recorder, prompts: Some(prompts), outcome: None })
    }

    pub fn record(&self, event: &Event) {
        let Pending { codec, chunks, is_abandoned } = &mut *self.pending.lock();
        if chunks.last().is_none_or(|chunk| chunk.len() >= CHUNK_BYTES) {
            *is_abandoned |= chunks.len() >= MAX_WAITING_CHUNKS;
            if *is_abandoned {
                return;
            }
            if !chunks.is_empty() {
                let _ = self.wake.try_send(Prompt::ChunkIsFull);
            }
            chunks.push(Vec::new());
        }
        if let Some(chunk) = chunks.last_mut() {
            codec.encode(event, chunk);
        }
    }
}

impl Recording {
    /// `open` is called on the recording's own thread, since it may block.
    pub fn start(&mut self, open: impl FnOnce() -> io::Result<File> + Send + 'static) {
        let Some(prompts) = self.prompts.take() else { return };
        let (pending, (done, outcome)) = (self.recorder.pending.clone(), mpsc::channel());
        let _ = std::thread::Builder::new().name("recording".to_owned()).spawn(move || {
            let outcome = open().and_then(|file| write_as_it_comes(&file, &pending, &prompts));
            *pending.lock() = Pending { is_abandoned: true, ..Pending::default() };
            let _ = done.send(outcome);
        });
        self.outcome = Some(outcome);
    }

    /// Waits for the last events to reach the disk.
    pub fn finish(self, patience: Duration) -> io::Result<()> {
        let wake = self.recorder.wake;
        // The queue may be full behind a disk that hangs.
        let _ = std::thread::Builder::new().spawn(move || wake.send(Prompt::Finish).unwrap_or_default());
        let outcome = self.outcome.and_then(|outcome| outcome.recv_timeout(patience).ok());
        outcome.unwrap_or_else(|| Err(io::Error::new(io::ErrorKind::TimedOut, "the disk did not answer")))
    }
}

fn write_as_it_comes(
    file: &File,
    pending: &Mutex<Pending>,
    prompts: &mpsc::Receiver<Prompt>,
) -> io::Result<()> {
    let mut writer = Writer::new(file)?;
    let mut synced = std::time::Instant::now();
    let mut is_last = false;
    loop {
        let (chunks, is_abandoned) = {
            let mut pending = pending.lock();
            (std::mem::take(&mut pending.chunks), pending.is_abandoned)
        };
        chunks.iter().try_for_each(|chunk| writer.write_chunk(chunk))?;
        if (is_last || synced.elapsed() >= FLUSH_INTERVAL) && file.metadata()?.is_file() {
            file.sync_data()?;
            synced = std::time::Instant::now();
        }
        if is_abandoned {
            return Err(io::Error::other("the disk could not keep up, so the recording stops early"));
        }
        if is_last {
            return Ok(());
        }
        is_last = matches!(prompts.recv_timeout(FLUSH_INTERVAL), Ok(Prompt::Finish));
    }
}
