//! Our own signal state: what we inherited, what we block, and when a signal may end us.

use std::io::{self, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, raise, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// The signals that people and schedulers send to a job, all of which would kill us.
const RELAYED: [Signal; 6] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];

/// How long the reports may take once the job has ended and a signal asks us to follow.
const TIME_TO_FINISH: Duration = Duration::from_secs(10);

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, so only a constructor sees what we inherited.
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing set up.
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        SIGPIPE_WAS_IGNORED.store(is_ignored(Signal::SIGPIPE), Ordering::Relaxed);
    }
    note
};

pub(super) fn relayed() -> SigSet {
    RELAYED.into_iter().collect()
}

/// The parts of the signal state that we inherited and have changed since.
#[derive(Clone, Copy)]
pub(super) struct Inherited {
    mask: SigSet,
    sigchld_ignored: bool,
}

impl Inherited {
    /// Blocks the relayed signals and SIGCHLD, for this thread and those that it starts.
    pub(super) fn take_over() -> io::Result<Self> {
        let inherited = Self {
            mask: (relayed() | Signal::SIGCHLD).thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
            sigchld_ignored: is_ignored(Signal::SIGCHLD),
        };
        // While SIGCHLD is ignored the kernel discards the exit statuses of children.
        set_ignored(Signal::SIGCHLD, false)?;
        Ok(inherited)
    }

    pub(super) fn restore(&self) -> io::Result<()> {
        set_ignored(Signal::SIGPIPE, SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed))?;
        set_ignored(Signal::SIGCHLD, self.sigchld_ignored)?;
        Ok(self.mask.thread_set_mask()?)
    }

    /// The relayed signals that would have killed us. Under `nohup`, SIGHUP is not one.
    pub(super) fn fatal(&self) -> SigSet {
        let is_fatal = |&signal: &Signal| !self.mask.contains(signal) && !is_ignored(signal);
        RELAYED.into_iter().filter(is_fatal).collect()
    }
}

/// While this lives, blocked signals still kill us at once, whatever our set-up is stuck in.
pub(super) struct Interruptible(Option<(PipeWriter, JoinHandle<()>)>);

impl Interruptible {
    pub(super) fn by(signals: SigSet) -> io::Result<Self> {
        let pending = queue(&signals)?;
        let (stopped, stop) = io::pipe()?;
        let watcher = thread::Builder::new().spawn(move || {
            if wait_readable([pending.as_fd(), stopped.as_fd()], None).is_ok()
                && let Ok(Some((signal, _))) = next(&pending)
            {
                die_of(signal);
            }
        })?;
        Ok(Self(Some((stop, watcher))))
    }
}

impl Drop for Interruptible {
    fn drop(&mut self) {
        if let Some((stop, watcher)) = self.0.take() {
            drop(stop);
            let _ = watcher.join();
        }
    }
}

/// Lets `signals` end us again, but only after time enough for the reports.
///
/// One may be a late copy of the signal that ended the job; but an output can also block for ever.
pub(super) fn allow_delayed_death(signals: SigSet) {
    let _ = thread::Builder::new().spawn(move || {
        if let Ok(signal) = signals.wait() {
            thread::sleep(TIME_TO_FINISH);
            die_of(signal);
        }
    });
}

/// A descriptor from which to read `signals`, which must be blocked.
pub(super) fn queue(signals: &SigSet) -> io::Result<SignalFd> {
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    Ok(SignalFd::with_flags(signals, flags)?)
}

/// The next pending signal, if any, and where it came from.
pub(super) fn next(queue: &SignalFd) -> io::Result<Option<(Signal, libc::signalfd_siginfo)>> {
    let Some(origin) = queue.read_signal()? else {
        return Ok(None);
    };
    let signal = Signal::try_from(origin.ssi_signo.cast_signed())?;
    Ok(Some((signal, origin)))
}

/// Waits until one of `sources` is readable or closed, or until `timeout`, and says which are.
pub(super) fn wait_readable<const N: usize>(
    sources: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut sources = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
    // Rounded up, or the last millisecond would be a busy loop.
    let timeout = timeout.map_or(PollTimeout::NONE, |timeout| {
        PollTimeout::try_from(timeout.as_millis() + 1).unwrap_or(PollTimeout::MAX)
    });
    loop {
        match poll(&mut sources, timeout) {
            Ok(_) => return Ok(sources.map(|source| source.any().unwrap_or(true))),
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// Dies by the signal itself, which is how a calling shell knows to stop its script too.
pub(super) fn die_of(signal: Signal) -> ! {
    let _ = SigSet::from(signal).thread_unblock();
    let _ = raise(signal);
    // SAFETY: `_exit` has no preconditions. A container's first process, immune above, gets here.
    unsafe { libc::_exit(128 + signal as i32) }
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills in `action`, for which zeros are valid too.
    let action = unsafe {
        libc::sigaction(signal as i32, ptr::null(), action.as_mut_ptr());
        action.assume_init()
    };
    action.sa_sigaction == libc::SIG_IGN
}

fn set_ignored(which: Signal, ignored: bool) -> io::Result<()> {
    let handler = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither disposition runs any code, and the previous handler is not used.
    unsafe { signal(which, handler) }?;
    Ok(())
}
