//! Runs a shell script in a session of its own, on pipes or a terminal, and talks to it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

const PATIENCE: Duration = Duration::from_secs(60);

/// A job that prints `ready PID PARENT;`, each signal as it comes, and after a quiet second
/// `got` with all of them.
pub const SIGNAL_RECORDER: &str = r#"
import os, signal
watched = {getattr(signal, "SIG" + name) for name in "HUP INT QUIT TERM USR1 USR2".split()}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print(f"ready {os.getpid()} {os.getppid()};", flush=True)
got = []
while info := signal.sigtimedwait(watched, 1 if got else 30):
    got.append(signal.Signals(info.si_signo).name)
    print(got[-1], flush=True)
print("got", *sorted(got), end=";\n", flush=True)
"#;

/// What a script's standard streams are connected to.
#[derive(Clone, Copy)]
pub enum Streams {
    Pipes,
    Terminal,
}

/// A running script, with its standard output and error merged.
pub struct Dialogue {
    child: Child,
    /// Where we type and where we read; `None` after a hang-up.
    ends: Option<(File, File)>,
    transcript: String,
    consumed: usize,
}

impl Dialogue {
    /// Runs `script` in `directory`, with `directory/bin` and the system's programs as its `PATH`.
    pub fn start(directory: &Path, streams: Streams, script: &str) -> Result<Self> {
        let mut command = Command::new("setsid");
        let ends: (OwnedFd, OwnedFd) = match streams {
            Streams::Pipes => {
                let ((stdin, input), (output, stdout)) = (io::pipe()?, io::pipe()?);
                command.stdin(stdin).stderr(stdout.try_clone()?);
                command.stdout(stdout);
                (input.into(), output.into())
            }
            Streams::Terminal => {
                let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
                let master = openpt(flags)?;
                unlockpt(&master)?;
                let terminal = ioctl_tiocgptpeer(&master, flags)?;
                command.arg("--ctty").stdin(terminal.try_clone()?);
                command.stderr(terminal.try_clone()?).stdout(terminal);
                (master.try_clone()?, master)
            }
        };
        let path = format!("{}/bin:/usr/sbin:/usr/bin:/sbin:/bin", directory.display());
        // The tests may have been started with signals ignored, as background jobs are.
        command.args(["env", "--default-signal", "sh", "-c", script]);
        command.env_clear().env("PATH", path).env("TERM", "dumb");
        Ok(Self {
            child: command.current_dir(directory).spawn()?,
            ends: Some((ends.0.into(), ends.1.into())),
            transcript: String::new(),
            consumed: 0,
        })
    }

    /// The script's pid, which is also its process group.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn send(&mut self, keys: &str) -> Result<()> {
        let (input, _) = self.ends.as_mut().context("already hung up")?;
        Ok(input.write_all(keys.as_bytes())?)
    }

    pub fn hang_up(&mut self) {
        self.ends = None;
    }

    /// Waits for `text`, and returns what came between the last wait and it.
    pub fn expect(&mut self, text: &str) -> Result<String> {
        loop {
            let unread = &self.transcript[self.consumed..];
            if let Some((before, _)) = unread.split_once(text) {
                self.consumed += before.len() + text.len();
                return Ok(before.to_owned());
            }
            let more = self.read(PATIENCE)?;
            ensure!(more, "no {text:?} in:\n{}", self.transcript);
        }
    }

    /// Waits for `LABEL VALUE;`, and returns the value.
    pub fn value(&mut self, label: &str) -> Result<String> {
        self.expect(label)?;
        Ok(self.expect(";")?.trim().to_owned())
    }

    /// Waits for `ready PID PARENT;`, and returns the pids of the job and of gputrace.
    pub fn ready(&mut self) -> Result<(Pid, Pid)> {
        let pids = self.value("ready ")?;
        let (job, tracer) = pids.split_once(' ').context("two pids")?;
        let pid = |text: &str| Pid::from_raw(text.parse()?).context("a pid");
        Ok((pid(job)?, pid(tracer)?))
    }

    /// Waits for the script to end with `expected` (negative for a signal), and returns its output.
    pub fn finish(&mut self, expected: i32) -> Result<String> {
        let deadline = Instant::now() + PATIENCE;
        let status = loop {
            let status = self.child.try_wait()?;
            while self.read(Duration::ZERO)? {}
            match status {
                Some(status) => break status,
                None if Instant::now() > deadline => bail!("no exit after:\n{}", self.transcript),
                None => thread::sleep(Duration::from_millis(10)),
            }
        };
        let code = status.code().or(status.signal().map(|signal| -signal));
        ensure!(code == Some(expected), "{status}, not {expected}, after:\n{}", self.transcript);
        Ok(self.transcript.clone())
    }

    /// Extends the transcript. False if nothing came in time, or nothing more can.
    fn read(&mut self, timeout: Duration) -> Result<bool> {
        let Some((_, output)) = &mut self.ends else {
            return Ok(false);
        };
        let timeout = Timespec::try_from(timeout)?;
        if poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&timeout))? == 0 {
            return Ok(false);
        }
        let mut buffer = [0; 4096];
        // A terminal that nobody has open any more gives an error, where a pipe gives zero.
        let length = output.read(&mut buffer).unwrap_or(0);
        self.transcript += &String::from_utf8_lossy(&buffer[..length]).replace('\r', "");
        Ok(length > 0)
    }
}

impl Drop for Dialogue {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(self.pid(), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
