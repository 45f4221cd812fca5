//! The command's life: forked and held while the probes are set up, then released and awaited.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::Context;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;

use super::error::LaunchError;
use super::invoker::Invoker;
use super::keeper::Keeper;
use super::process::Forked;
use super::signals::{self, Inherited, Interruptible};
use super::witness::Witness;
use super::{exec, relay};

/// A process that will become the command. If this is dropped, or we die, it ends instead.
pub struct HeldJob {
    process: Forked,
    /// A byte from us releases the process. It answers with an exit code and a message, or execs.
    gate: UnixStream,
    interruptible: Interruptible,
    job: Job,
}

/// The running command. It carries on if this is dropped, or we die.
pub struct Job {
    pid: Pid,
    pending_signals: SignalFd,
    fatal_signals: SigSet,
    witness: Witness,
}

impl HeldJob {
    /// Forks the process and holds it. Until `release`, a signal such as Ctrl-C ends us both.
    ///
    /// Call this before starting any thread, since all must inherit the signal mask that it sets,
    /// and before changing anything that the command would inherit, such as a resource limit.
    pub fn fork(command: &[OsString], invoker: &Invoker) -> Result<HeldJob, LaunchError> {
        let Some((program, arguments)) = command.split_first() else {
            return Err(LaunchError::ours(
                "no command to run; put one after `--`, as in `gputrace -- python train.py`",
            ));
        };
        let hold = || -> io::Result<HeldJob> {
            let inherited = Inherited::take_over()?;
            let keeper = invoker.is_on_sudos_terminal().then(Keeper::split_off).transpose()?;
            // The witness comes first, so that it has no copy of the gate to keep open.
            let witness = Witness::fork(command, invoker)?;
            let (process, gate) = Forked::start(|mut gate| {
                if gate.read_exact(&mut [0]).is_ok() {
                    let error = exec::exec(program, arguments, invoker, inherited);
                    let _ = gate.write_all(&[&[error.exit_code], error.message.as_bytes()].concat());
                }
            })?;
            keeper.map(|keeper| keeper.stay_for(process.pid())).transpose()?;
            Ok(HeldJob {
                interruptible: Interruptible::by(inherited.fatal())?,
                job: Job {
                    pid: process.pid(),
                    pending_signals: signals::queue(&(signals::relayed() | Signal::SIGCHLD))?,
                    fatal_signals: inherited.fatal(),
                    witness,
                },
                process,
                gate,
            })
        };
        hold().map_err(|error| {
            LaunchError::ours(format!(
                "cannot create a process for {}: {error}; \
                 check free memory and the limits that `ulimit -u -n` shows",
                program.display()
            ))
        })
    }

    /// The pid that the command will have.
    pub fn pid(&self) -> u32 {
        self.process.pid().as_raw().cast_unsigned()
    }

    /// Lets the command start, and returns once it has, or has failed to.
    pub fn release(mut self) -> Result<Job, LaunchError> {
        drop(self.interruptible);
        let mut answer = Vec::new();
        self.gate.write_all(&[0]).and_then(|()| self.gate.read_to_end(&mut answer)).map_err(|error| {
            LaunchError::ours(format!(
                "process {} was killed before it could run the command ({error}); try again",
                self.process.pid()
            ))
        })?;
        if let Some((&exit_code, message)) = answer.split_first() {
            let message = String::from_utf8_lossy(message);
            return Err(LaunchError::new(exit_code, message));
        }
        self.process.keep();
        Ok(self.job)
    }
}

impl Job {
    /// Blocks until the command itself ends, relaying signals to it meanwhile, and returns its exit
    /// status or 128 + the signal that killed it.
    ///
    /// From then on a signal ends us only after a delay that leaves time for the reports.
    pub fn wait(self) -> anyhow::Result<u8> {
        let status = relay::until_exit(self.pid, &self.pending_signals, self.witness);
        signals::allow_delayed_death(self.fatal_signals);
        status.with_context(|| {
            format!(
                "cannot wait for the command; if it is still running, follow it with `--pid {}`",
                self.pid
            )
        })
    }
}
