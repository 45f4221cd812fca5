//! A process's memory cgroup, under either version of cgroups.

use std::{
    fs,
    path::{Path, PathBuf},
};

use procfs::process::Process;

use crate::model::Pid;

/// Version 1 writes "no limit" as a number near the largest.
const UNLIMITED_BYTES: u64 = 1 << 60;

#[derive(Clone, Debug)]
pub struct Cgroup {
    directory: PathBuf,
}

impl Cgroup {
    pub fn of(pid: Pid) -> Option<Self> {
        let memberships = Process::new(pid as i32).ok()?.cgroups().ok()?.0;
        let first_version =
            memberships.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
        let group = first_version.or(memberships.iter().find(|group| group.hierarchy == 0))?;
        let mounts = Process::myself().ok()?.mountinfo().ok()?.0;
        let mut holding = mounts.into_iter().filter(|mount| match first_version {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
            None => mount.fs_type == "cgroup2",
        });
        let directory = holding.find_map(|mount| {
            Some(mount.mount_point.join(Path::new(&group.pathname).strip_prefix(&mount.root).ok()?))
        })?;
        Some(Self { directory })
    }

    /// The tightest limit on it or any cgroup above it.
    pub fn limit_bytes(&self) -> Option<u64> {
        let limits = self
            .directory
            .ancestors()
            .filter_map(|directory| read_bytes(directory, ["memory.max", "memory.limit_in_bytes"]));
        limits.filter(|&bytes| bytes < UNLIMITED_BYTES).min()
    }
}

/// A file that has one name in version 2 and another in version 1.
fn read_bytes(directory: &Path, names: [&str; 2]) -> Option<u64> {
    names.iter().find_map(|name| fs::read_to_string(directory.join(name)).ok()?.trim().parse().ok())
}
