//! One simulated machine: the environment that puts processes on the same simulated devices.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::MIB;

/// Variables from the caller's shell that would change what a job sees or allocates.
const INHERITED_SETTINGS: &[&str] =
    &["CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"];

/// A machine whose state lasts until this is dropped. `sim/README.md` lists the settings.
#[derive(Debug)]
pub struct Gpu {
    library_path: Vec<PathBuf>,
    settings: BTreeMap<OsString, OsString>,
    state_directory: TempDir,
}

impl Gpu {
    pub const NAME: &str = "Simulated GPU";
    pub const DRIVER_VERSION: &str = "595.45.04";
    pub const CUDA_VERSION: &str = "13.2";
    pub const DEVICES: usize = 2;
    pub const CAPACITY_BYTES: u64 = 16384 * MIB;
    pub const RESERVED_BYTES: u64 = 500 * MIB;
    pub const CONTEXT_BYTES: u64 = 300 * MIB;
    pub const BUSY_PERCENT: u64 = 80;

    pub(crate) fn new(library_path: Vec<PathBuf>) -> Result<Self> {
        let state_directory = tempfile::tempdir_in(crate::cache_directory()?)?;
        // Jobs of any user share the state.
        std::fs::set_permissions(&state_directory, Permissions::from_mode(0o755))?;
        let gpu = Self { library_path, settings: BTreeMap::new(), state_directory };
        File::create(gpu.state_file())?.set_permissions(Permissions::from_mode(0o666))?;
        Ok(gpu)
    }

    /// The UUID of the device with that NVML index.
    pub fn uuid(index: usize) -> String {
        let hex: String = (0..16).map(|at| format!("{:02x}", 0xf0 - 0x10 * index + at)).collect();
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hex[range]);
        format!("GPU-{}", groups.join("-"))
    }

    /// Adds a variable, such as `GPUSIM_DEVICES`, to the machine's environment.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.settings.insert(name.into(), value.as_ref().into());
        self
    }

    /// Takes one of the [`Simulator`](crate::Simulator)'s directories off the library path.
    #[must_use]
    pub fn without(mut self, directory: &Path) -> Self {
        self.library_path.retain(|entry| entry != directory);
        self
    }

    /// The variables that a job, and the gputrace watching it, both need.
    pub fn env(&self) -> BTreeMap<OsString, OsString> {
        let directories: Vec<_> = self.library_path.iter().map(|it| it.as_os_str()).collect();
        let mut variables = BTreeMap::from([
            ("LD_LIBRARY_PATH".into(), directories.join(OsStr::new(":"))),
            ("GPUSIM_STATE".into(), self.state_file().into()),
        ]);
        variables.extend(self.settings.clone());
        variables
    }

    /// A command that runs on this machine.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for name in INHERITED_SETTINGS {
            command.env_remove(name);
        }
        command.envs(self.env());
        command
    }

    fn state_file(&self) -> PathBuf {
        self.state_directory.path().join("state")
    }
}
