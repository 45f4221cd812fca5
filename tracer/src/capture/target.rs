//! What to trace.

use anyhow::{Result, bail};
use procfs::process::Process;

use crate::model::Pid;

#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// Our own child, which has not yet run the job's command.
    Held(Pid),
    Running(Pid),
}

impl Target {
    /// Checks a pid that the user gave. A thread's id stands for its process.
    pub fn running(pid: Pid) -> Result<Self> {
        let Ok(status) = Process::new(pid as i32).and_then(|process| process.status()) else {
            bail!(
                "no process has pid {pid}; find the job's with `nvidia-smi` or `ps`, in the PID namespace where gputrace runs"
            );
        };
        if status.state.starts_with('Z') && status.threads <= 1 {
            bail!(
                "process {pid} has ended already; attach while it runs, or start it with `gputrace -- COMMAND`"
            );
        }
        if status.tgid as Pid == std::process::id() {
            bail!("pid {pid} is gputrace itself; give the job's pid");
        }
        let user = rustix::process::geteuid();
        if !user.is_root() && std::fs::File::open(format!("/proc/{pid}/maps")).is_err() {
            bail!("process {pid} is not yours to read; run `sudo gputrace --pid {pid}`");
        }
        Ok(Self::Running(status.tgid as Pid))
    }

    pub fn root(self) -> Pid {
        match self {
            Self::Held(pid) | Self::Running(pid) => pid,
        }
    }

    pub fn is_running(self) -> bool {
        matches!(self, Self::Running(_))
    }
}
