//! Keeps some file descriptors free, since a process whose files cannot be opened looks like one
//! that has ended or has no library.

use std::io;

use anyhow::{Error, Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For the files that our threads have open for a moment, and those that the drivers keep.
const SPARE: u64 = 24;

/// Each PyTorch process takes a descriptor or more for its probes. A launched job must have been
/// forked already, or it would inherit the new limit.
pub fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// To be called after opening anything that stays open, which is to be closed if this fails.
pub fn ensure_spare() -> Result<()> {
    let open = std::fs::read_dir("/proc/self/fd").map_or(u64::MAX, |entries| entries.count() as u64);
    if limit().saturating_sub(open) >= SPARE { Ok(()) } else { Err(shortage()) }
}

/// Gives the remedy for an error that came of the limit, of which only the text may be left.
pub fn explain(error: Error) -> Error {
    let cause = io::Error::from_raw_os_error(libc::EMFILE).to_string();
    if format!("{error:#}").contains(&cause) { shortage() } else { error }
}

fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

fn shortage() -> Error {
    anyhow!("a limit of {} open files is too low for gputrace; raise `ulimit -Hn`", limit())
}
