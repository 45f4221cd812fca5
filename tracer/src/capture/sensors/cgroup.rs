//! A process's memory cgroup, under either version of cgroups.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result};
use procfs::process::Process;
use rustix::fs::{major, minor};

use crate::model::{Pid, host::CgroupMemory};

/// Version 1 writes "no limit" as a number near the largest.
const UNLIMITED_BYTES: u64 = 1 << 60;

#[derive(Clone, Debug)]
pub struct Cgroup {
    directory: PathBuf,
}

/// Far more than any container or batch job has beneath it.
const MAX_CGROUPS: usize = 4096;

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
        let directory =
            holding.find_map(|mount| Some(mount.mount_point.join(within(&group.pathname, &mount.root)?)))?;
        Some(Self { directory })
    }

    /// A directory of a cgroup filesystem, or a path as `/proc/PID/cgroup` gives it.
    pub fn named(path: &Path) -> Result<Self> {
        let mounts = Process::myself()?.mountinfo()?.0;
        let first_version = mounts
            .iter()
            .filter(|mount| mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"));
        let mounts = first_version.chain(mounts.iter().filter(|mount| mount.fs_type == "cgroup2"));
        let beneath = mounts.map(|mount| mount.mount_point.join(path.strip_prefix("/").unwrap_or(path)));
        let directory = [path.to_owned()]
            .into_iter()
            .chain(beneath)
            .find(|directory| directory.join("cgroup.procs").is_file());
        let directory = directory.with_context(|| {
            format!("{} is not a cgroup; give its directory under /sys/fs/cgroup, or the path that /proc/PID/cgroup shows", path.display())
        })?;
        Ok(Self { directory })
    }

    pub fn path(&self) -> &Path {
        &self.directory
    }

    /// How the kernel knows it: the number of its hierarchy, which is zero for version 2, and its own.
    pub fn identity(&self) -> Result<(u64, u64)> {
        let (directory, myself) = (fs::metadata(&self.directory)?, Process::myself()?);
        let device = format!("{}:{}", major(directory.dev()), minor(directory.dev()));
        let mount = myself.mountinfo()?.0.into_iter().find(|mount| mount.majmin == device);
        let options =
            mount.with_context(|| format!("{} is on no mount", self.directory.display()))?.super_options;
        let is_mounted = |controller: &String| match controller.split_once('=') {
            Some((key, value)) => options.get(key).is_some_and(|own| own.as_deref() == Some(value)),
            None => options.contains_key(controller),
        };
        let group = myself.cgroups()?.0.into_iter().find(|group| group.controllers.iter().any(is_mounted));
        Ok((group.map_or(0, |group| group.hierarchy.into()), directory.ino()))
    }

    /// The processes in it and in the cgroups beneath it, other than ourselves.
    pub fn members(&self) -> Vec<Pid> {
        let (mut directories, mut members) = (vec![self.directory.clone()], Vec::new());
        for _ in 0..MAX_CGROUPS {
            let Some(directory) = directories.pop() else { break };
            let listed = fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
            // A process outside our PID namespace is listed as zero.
            members.extend(
                listed
                    .lines()
                    .filter_map(|line| line.parse().ok())
                    .filter(|&pid: &Pid| pid != 0 && pid != std::process::id()),
            );
            let entries = fs::read_dir(directory).into_iter().flatten().flatten();
            directories.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
        members
    }

    /// None once it has been removed.
    pub fn memory(&self) -> Option<CgroupMemory> {
        // A cgroup without the memory controller has a path and no figures.
        let statistics = fs::read_to_string(self.directory.join("memory.stat")).unwrap_or_default();
        let statistic = |name: &str| {
            statistics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        };
        let memory = CgroupMemory {
            path: self.directory.display().to_string(),
            peak_bytes: read_bytes(&self.directory, ["memory.peak", "memory.max_usage_in_bytes"]),
            limit_bytes: self.limit_bytes(),
            page_cache_bytes: statistic("file").or(statistic("total_cache")),
        };
        // Checked last, so that a removal during the reading does not blank the last good one.
        self.directory.join("cgroup.procs").exists().then_some(memory)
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

/// None for a cgroup outside the mount, whose path would lead through ours and take our limit.
fn within<'a>(path: &'a str, mount_root: &str) -> Option<&'a Path> {
    let rest = Path::new(path).strip_prefix(mount_root).ok()?;
    rest.components().all(|part| part != Component::ParentDir).then_some(rest)
}

/// A file that has one name in version 2 and another in version 1.
fn read_bytes(directory: &Path, names: [&str; 2]) -> Option<u64> {
    names.iter().find_map(|name| fs::read_to_string(directory.join(name)).ok()?.trim().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_outside_our_namespace_is_found_only_in_a_mount_that_holds_it() {
        assert_eq!(within("/../../pod/job", "/"), None);
        assert_eq!(within("/../../pod/job", "/../.."), Some(Path::new("pod/job")));
    }
}
