//! Provides Debian's Prometheus, unpacked rather than installed, so that no service starts.

use std::path::PathBuf;

use anyhow::Result;

use crate::cache::provision;
use crate::debian::Suite;

/// Later releases give promtool a package of its own, on which this one depends.
const PACKAGES: &[&str] = &["prometheus"];

/// The path of `prometheus` or `promtool`.
pub fn prometheus_program(name: &str) -> Result<PathBuf> {
    let root = provision("prometheus", PACKAGES, |directory| {
        Suite::own()?.unpack_with_dependencies(PACKAGES, directory)
    })?;
    Ok(root.join("usr/bin").join(name))
}
