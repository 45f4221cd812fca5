//! Finds the GPU libraries that a job is likely to load, so that they can be probed before it starts.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::capture::probes::catalog::Layer;

/// For each vendor, those in the first folder of the job's library path that has any, or else
/// those that the system's loader knows.
pub fn likely_drivers(library_path: Option<&OsStr>) -> Vec<PathBuf> {
    let list = |directory| {
        std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    };
    let mut places: Vec<Vec<PathBuf>> =
        library_path.into_iter().flat_map(std::env::split_paths).map(list).collect();
    // The cache's paths are plain strings in every version of its format.
    let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
    places.push(
        cached
            .filter(|path| path.is_absolute() && Layer::named(path).is_some())
            .map(Path::to_owned)
            .collect(),
    );

    let mut found = Vec::new();
    for layer in [Layer::Driver, Layer::Hip, Layer::LevelZero] {
        // By the names that programs link to; the toolkit's stub has only the unversioned one.
        let is_soname = |path: &&PathBuf| {
            let version = path.file_name().and_then(OsStr::to_str).and_then(|name| name.split_once(".so."));
            Layer::named(path) == Some(layer)
                && version.is_some_and(|(_, version)| version.parse::<u8>().is_ok())
        };
        let mut matches =
            places.iter().map(|paths| paths.iter().filter(is_soname).cloned().collect::<Vec<_>>());
        found.extend(matches.find(|paths| !paths.is_empty()).unwrap_or_default());
    }
    found
}
