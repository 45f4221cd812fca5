//! What to trace.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use procfs::process::Process;

use super::sensors::cgroup::Cgroup;
use crate::model::Pid;

#[derive(Clone, Debug)]
pub enum Target {
    /// Our own child, which has not yet run the job's command.
    Held(Pid),
    Running(Pid),
    /// Every process in it, and whatever they start.
    Cgroup(Cgroup),
    /// Every process that uses a GPU, and whatever they start.
    Host,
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

    pub fn cgroup(path: &Path) -> Result<Self> {
        let cgroup = Cgroup::named(path)?;
        if cgroup.members().is_empty() {
            bail!(
                "cgroup {} has no process that gputrace can see; start the job first, and run gputrace outside any container",
                path.display()
            );
        }
        Ok(Self::Cgroup(cgroup))
    }

    pub fn root(&self) -> Option<Pid> {
        match self {
            Self::Held(pid) | Self::Running(pid) => Some(*pid),
            Self::Cgroup(_) | Self::Host => None,
        }
    }

    /// The processes to start from.
    pub fn roots(&self) -> Vec<Pid> {
        if let Self::Cgroup(cgroup) = self { cgroup.members() } else { self.root().into_iter().collect() }
    }

    pub fn is_running(&self) -> bool {
        !matches!(self, Self::Held(_))
    }
}

/// In another PID namespace's `/proc`, the job's pids would name strangers.
pub fn ensure_own_procfs() -> Result<()> {
    let own =
        std::fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()));
    ensure!(
        own,
        "/proc is not that of gputrace's PID namespace; mount its own there, as `unshare --mount-proc` does"
    );
    Ok(())
}

impl std::fmt::Display for Target {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Held(pid) | Self::Running(pid) => write!(formatter, "pid {pid}"),
            Self::Host => write!(formatter, "this host"),
            Self::Cgroup(cgroup) => write!(formatter, "cgroup {}", cgroup.path().display()),
        }
    }
}
