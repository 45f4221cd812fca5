//! An idle process beside the job that tells us which signals the job has had directly.
//!
//! `kill PID` and `kill -- -PGID` look alike to their receiver, yet only the first needs relaying.
//! The witness shares the job's process group, cgroup, user and arguments, so whatever picks the
//! job by one of those (a terminal, `timeout`, systemd, Slurm, `pkill -f`) signals it too.

use std::ffi::{CStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sys::signal::{SigSet, Signal};

use super::invoker::Invoker;
use super::process::{self, Forked};
use super::signals;

/// Without "gputrace" in it, or `pkill gputrace` would seem to have reached the job.
const NAME: &CStr = c"witness";

/// The witness process, which ends when this is dropped or we die.
pub(super) struct Witness {
    _process: Forked,
    reports: UnixStream,
}

impl Witness {
    /// There must be no other thread.
    pub(super) fn fork(command: &[OsString], invoker: &Invoker) -> io::Result<Self> {
        let (process, reports) = Forked::start(|reports| {
            // Each failure only makes a rare way of signalling less exact.
            let _ = SigSet::all().thread_block();
            let _ = process::rename(NAME, command);
            let _ = invoker.assume();
            let _ = report_signals(reports);
        })?;
        Ok(Self { _process: process, reports })
    }

    /// The next signal that the witness got, or `None` if it has been killed. This may block.
    pub(super) fn next(&mut self) -> Option<Signal> {
        let mut number = [0];
        self.reports.read_exact(&mut number).ok()?;
        Signal::try_from(i32::from(number[0])).ok()
    }
}

impl AsFd for Witness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reports.as_fd()
    }
}

fn report_signals(mut reports: UnixStream) -> io::Result<()> {
    let pending = signals::queue(&signals::relayed())?;
    loop {
        let [_, abandoned] = signals::wait_readable([pending.as_fd(), reports.as_fd()], None)?;
        if abandoned {
            return Ok(());
        }
        while let Some((signal, _)) = signals::next(&pending)? {
            reports.write_all(&[signal as u8])?;
        }
    }
}
