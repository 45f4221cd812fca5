//! Fetches the oldest glibc that the packages run on, from conda-forge; needs `micromamba`.

use std::env::consts::ARCH;
use std::path::PathBuf;

use anyhow::Result;

use crate::cache::provision;
use crate::tools::install_from_conda_forge;

/// Libraries to link against, and a loader to run under.
pub struct OldGlibc {
    pub sysroot: PathBuf,
    /// Holds a `libgcc_s` that needs no newer glibc, as this machine's own may.
    pub gcc_libraries: PathBuf,
}

impl OldGlibc {
    /// That of RHEL 8 and Debian 10.
    pub const VERSION: &str = "2.28";

    pub fn install() -> Result<Self> {
        let platform = if ARCH == "x86_64" { "64" } else { ARCH };
        let sysroot = format!("sysroot_linux-{platform}={}", Self::VERSION);
        let arguments = ["--no-deps", &sysroot, "libgcc"];
        let root = provision("old-glibc", arguments, |root| install_from_conda_forge(root, &arguments))?;
        Ok(Self {
            sysroot: root.join(format!("prefix/{ARCH}-conda-linux-gnu/sysroot")),
            gcc_libraries: root.join("prefix/lib"),
        })
    }

    pub fn libraries(&self) -> PathBuf {
        self.sysroot.join("lib64")
    }

    pub fn loader(&self) -> PathBuf {
        self.libraries().join(format!("ld-{}.so", Self::VERSION))
    }
}
