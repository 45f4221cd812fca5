//! Makes a memory cgroup for one test, under either version of cgroups.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::harness::Job;

/// It is removed when this is dropped, by when its processes must have ended.
pub struct Cgroup {
    directory: PathBuf,
    is_first_version: bool,
}

impl Cgroup {
    pub fn new() -> Result<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup")?;
        let own = |marker, mount| {
            let (_, path) = memberships.lines().find_map(|line| line.split_once(marker))?;
            Some(Path::new(mount).join(path))
        };
        let first_version = own(":memory:/", "/sys/fs/cgroup/memory");
        let is_first_version = first_version.is_some();
        // In version 2 a cgroup that has processes cannot pass a controller on, but one above it can.
        let second_version = || {
            let passes_memory_on = |directory: &&Path| {
                fs::read_to_string(directory.join("cgroup.subtree_control"))
                    .is_ok_and(|controllers| controllers.contains("memory"))
            };
            own("0::/", "/sys/fs/cgroup")?.ancestors().find(passes_memory_on).map(Path::to_owned)
        };
        let parent = first_version.or_else(second_version).context("no memory controller")?;
        Self::beneath(&parent, is_first_version)
    }

    /// One of version 2, which has no memory controller on a host that mounts both versions.
    pub fn unified() -> Result<Self> {
        let own = Self::new().ok().filter(|own| !own.is_first_version);
        own.map_or_else(|| Self::beneath(Path::new("/sys/fs/cgroup/unified"), false), Ok)
    }

    pub fn child(&self) -> Result<Self> {
        Self::beneath(&self.directory, self.is_first_version)
    }

    /// A child with a name such as a scheduler or a container engine would give it.
    pub fn named(&self, name: &str) -> Result<Self> {
        let directory = self.directory.join(name);
        fs::create_dir(&directory)?;
        Ok(Self { directory, is_first_version: self.is_first_version })
    }

    fn beneath(parent: &Path, is_first_version: bool) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("gputrace-test-").tempdir_in(parent)?.keep();
        let cgroup = Self { directory, is_first_version };
        ensure!(cgroup.directory.join("cgroup.procs").exists(), "no cgroups are mounted");
        Ok(cgroup)
    }

    pub fn path(&self) -> &str {
        self.directory.to_str().expect("a plain path")
    }

    pub fn admit(&self, pid: u64) -> Result<()> {
        Ok(fs::write(self.directory.join("cgroup.procs"), pid.to_string())?)
    }

    /// By the kernel's own count, which version 2 keeps from Linux 5.19.
    pub fn peak_bytes(&self) -> Option<u64> {
        let name = if self.is_first_version { "memory.max_usage_in_bytes" } else { "memory.peak" };
        fs::read_to_string(self.directory.join(name)).ok()?.trim().parse().ok()
    }

    /// Past this, the kernel kills rather than swaps.
    pub fn limit(&self, bytes: u64) -> Result<()> {
        let (limit, swap) = if self.is_first_version {
            ("memory.limit_in_bytes", "memory.swappiness")
        } else {
            ("memory.max", "memory.swap.max")
        };
        fs::write(self.directory.join(limit), bytes.to_string())?;
        // A kernel without swap has no such file.
        if self.directory.join(swap).exists() {
            fs::write(self.directory.join(swap), "0")?;
        }
        Ok(())
    }

    /// The same job, which first moves itself here.
    pub fn confine(&self, job: Job) -> Job {
        let mut confined: Job = vec!["sh".into(), "-c".into(), r#"echo $$ > "$0" && exec "$@""#.into()];
        confined.push(self.directory.join("cgroup.procs").into());
        confined.extend(job);
        confined
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.directory);
    }
}
