//! Finds the driver that a job is likely to load, so that it can be probed before the job starts.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

const DRIVER: &str = "libcuda.so.1";

/// The first on the job's library path, or else those that the system's loader knows.
pub fn likely_drivers(library_path: Option<&OsStr>) -> Vec<PathBuf> {
    let directories = library_path.into_iter().flat_map(std::env::split_paths);
    if let Some(own) = directories.map(|directory| directory.join(DRIVER)).find(|path| path.is_file()) {
        return vec![own];
    }
    // The cache's paths are plain strings in every version of its format.
    let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
    let paths = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
    paths.filter(|path| path.is_absolute() && path.ends_with(DRIVER)).map(Path::to_owned).collect()
}
