//! A process that stands between sudo and us, and stays for as long as the job does.
//!
//! With `use_pty`, sudo closes the job's terminal once its own child has ended. Were that child
//! gputrace, whatever killed gputrace would hang up on the job.

use std::ffi::CStr;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::{ForkResult, Pid, fork};
use rustix::process::{PidfdFlags, WaitOptions, pidfd_open, pidfd_send_signal, waitpid};

use super::{process, signals};

/// Without "gputrace" in it, so that `pkill -9 gputrace` spares it.
const NAME: &CStr = c"keeper";

/// Our line to the keeper.
pub(super) struct Keeper(PipeWriter);

impl Keeper {
    /// Makes this process the keeper, and returns in a child, which goes on as gputrace.
    ///
    /// There must be no other thread, and the relayed signals must be blocked.
    pub(super) fn split_off() -> io::Result<Self> {
        let (listening, telling) = io::pipe()?;
        let pending = signals::queue(&signals::relayed())?;
        // SAFETY: with one thread the child's state is consistent, so it may run any code.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            return Ok(Self(telling));
        };
        drop(telling);
        let _ = process::rename(NAME, &[]);
        let code = keep(child.as_raw(), listening, &pending).unwrap_or(process::OWN_FAILURE);
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(code) }
    }

    pub(super) fn stay_for(mut self, job: Pid) -> io::Result<()> {
        self.0.write_all(&job.as_raw().to_ne_bytes())
    }
}

/// Ends as the tracer did, once the job has ended too.
fn keep(tracer_pid: i32, mut listening: PipeReader, pending: &SignalFd) -> io::Result<i32> {
    let mut job_pid = [0; 4];
    let job = listening.read_exact(&mut job_pid).and_then(|()| open(i32::from_ne_bytes(job_pid)));
    for process in [open(tracer_pid), job].iter().flatten() {
        relay_until_exit(process, pending)?;
    }
    let ended = waitpid(rustix::process::Pid::from_raw(tracer_pid), WaitOptions::empty())?;
    let (_, status) = ended.ok_or(io::ErrorKind::NotFound)?;
    match status.terminating_signal() {
        Some(number) => Signal::try_from(number).map_or(Ok(128 + number), |signal| signals::die_of(signal)),
        None => Ok(status.exit_status().unwrap_or(process::OWN_FAILURE)),
    }
}

fn open(pid: i32) -> io::Result<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

fn relay_until_exit(process: &OwnedFd, pending: &SignalFd) -> io::Result<()> {
    while let [false, _] = signals::wait_readable([process.as_fd(), pending.as_fd()], None)? {
        while let Some((signal, origin)) = signals::next(pending)? {
            // A terminal signals the whole group itself.
            if origin.ssi_code != libc::SI_KERNEL
                && let Some(signal) = rustix::process::Signal::from_named_raw(signal as i32)
            {
                let _ = pidfd_send_signal(process, signal);
            }
        }
    }
    Ok(())
}
