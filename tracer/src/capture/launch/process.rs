//! Forks and names our helper processes.

use std::ffi::{CStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

pub(super) const OWN_FAILURE: i32 = 125;

/// A child that stays connected to us by a socket. Dropping this kills and reaps it.
pub(super) struct Forked(Pid);

impl Forked {
    /// Runs `body` in a child. Each side gets an end of the socket, which closes on exec or death.
    ///
    /// There must be no other thread: a lock that one held would never be released in the child.
    pub(super) fn start(body: impl FnOnce(UnixStream)) -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: with one thread the child's state is consistent, so it may run any code.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => Ok((Self(child), ours)),
            ForkResult::Child => {
                drop(ours);
                // Unwinding would run the parent's destructors, and then its code, a second time.
                let _ = catch_unwind(AssertUnwindSafe(|| body(theirs)));
                // SAFETY: `_exit` has no preconditions. It leaves the parent's buffers unflushed.
                unsafe { libc::_exit(OWN_FAILURE) }
            }
        }
    }

    pub(super) fn pid(&self) -> Pid {
        self.0
    }

    /// Lets the child outlive this handle.
    pub(super) fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        // The pid is ours until it is reaped, so this cannot hit another process.
        if kill(self.0, Signal::SIGKILL).is_ok() {
            let _ = waitpid(self.0, None);
        }
    }
}

/// Makes `ps` show this process as `NAME COMMAND...`.
pub(super) fn rename(name: &CStr, command: &[OsString]) -> anyhow::Result<()> {
    rustix::thread::set_name(name)?;
    let stat = procfs::process::Process::myself()?.stat()?;
    let (Some(start), Some(end)) = (stat.arg_start, stat.arg_end) else {
        return Ok(());
    };
    let mut title = name.to_bytes_with_nul().to_vec();
    for argument in command {
        title.extend(argument.as_bytes());
        title.push(0);
    }
    // The last byte stays NUL, or the kernel would read on into the environment.
    title.resize(usize::try_from(end.saturating_sub(start + 1))?, 0);
    let memory = File::options().write(true).open("/proc/self/mem")?;
    Ok(memory.write_all_at(&title, start)?)
}
