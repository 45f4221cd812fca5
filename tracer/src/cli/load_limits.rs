//! Keeps a small file from taking much memory to load.

use std::{
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use anyhow::{Result, ensure};
use procfs::process::Process;

use crate::{ledger::Ledger, model::stack::MAX_STACKS, recording::DAMAGED};

/// As many as the kernel programs can follow.
const MAX_LIVE_PROCESSES: usize = 32_768;
/// The memory allowed: some for any input, some for each file, and a multiple of their size.
const BASE_BYTES: u64 = 128 << 20;
const FILE_BYTES: u64 = 8 << 20;
const MAX_GROWTH: u64 = 300;
const INTERVAL: Duration = Duration::from_millis(5);

/// Refuses a ledger that holds more than capture could have given it.
pub fn check(ledger: &Ledger) -> Result<()> {
    ensure!(
        ledger.tree.live.len() <= MAX_LIVE_PROCESSES,
        "it is past the limit of {MAX_LIVE_PROCESSES} processes at once; {DAMAGED}"
    );
    ensure!(ledger.stacks.len() <= MAX_STACKS, "it is past the limit of {MAX_STACKS} stacks; {DAMAGED}");
    Ok(())
}

/// Counts that are each within their limits can multiply, as processes do with their devices, ranges
/// and names, so the memory itself is watched. After a refusal `load` runs on until gputrace exits.
pub fn within_memory<T: Send + 'static>(
    paths: &[PathBuf],
    load: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let sizes = paths.iter().map(|path| path.metadata().map_or(0, |found| found.len()));
    let allowed_bytes = sizes
        .map(|bytes| bytes.saturating_mul(MAX_GROWTH).saturating_add(FILE_BYTES))
        .fold(BASE_BYTES, u64::saturating_add);
    let before_bytes = resident_bytes();
    // The channel closes as the thread ends, however it ends.
    let (alive, ended) = mpsc::channel::<()>();
    let loading = std::thread::Builder::new().name("load".to_owned()).spawn(move || {
        let _alive = alive;
        load()
    })?;
    while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
        ensure!(
            resident_bytes().saturating_sub(before_bytes) <= allowed_bytes,
            "cannot read {}: it is past the limit of {} MiB of memory for its size; \
             if it comes through a pipe, save it first; otherwise {DAMAGED}",
            paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", "),
            allowed_bytes >> 20
        );
    }
    loading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn resident_bytes() -> u64 {
    let pages = Process::myself().and_then(|process| process.statm()).map_or(0, |memory| memory.resident);
    pages * procfs::page_size()
}
