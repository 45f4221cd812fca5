//! Builds each provisioned directory once, outside the repository, where any user can read it.

use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools::run;

/// The directory that `GPUTRACE_CACHE` names, or else one of this user's under `/var/tmp`.
pub fn cache_directory() -> Result<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let directory = match std::env::var_os("GPUTRACE_CACHE") {
        Some(path) => std::path::absolute(path)?,
        None => PathBuf::from(format!("/var/tmp/gputrace-cache-{uid}")),
    };
    if !directory.exists() {
        fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
        fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
    }
    // Root runs programs from here, and anyone could have taken the name first.
    ensure!(
        fs::symlink_metadata(&directory)?.uid() == uid,
        "{} belongs to another user; set GPUTRACE_CACHE to a directory of your own",
        directory.display()
    );
    Ok(directory)
}

/// The directory for `name` and `inputs`, which `fill` is asked to fill unless that was done.
///
/// Other inputs give another directory, so a rebuild never changes files under a running job.
pub(crate) fn provision(
    name: &str,
    inputs: impl Hash,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    let cache = cache_directory()?;
    let directory = cache.join(format!("{name}-{:016x}", hasher.finish()));
    let marker = directory.join(".complete");

    let lock = File::create(cache.join(format!(".{name}.lock")))?;
    lock.lock()?;
    if !marker.exists() {
        eprintln!("testbed: preparing {name}");
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir(&directory)?;
        fill(&directory).with_context(|| format!("cannot prepare {name}"))?;
        run(Command::new("chmod").args(["-R", "a+rX"]).arg(&directory))?;
        File::create(marker)?;
    }
    Ok(directory)
}
