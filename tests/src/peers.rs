//! Installs the tools that the benchmarks hold gputrace against.

use std::path::PathBuf;

use anyhow::Result;

use crate::cache::provision;
use crate::debian::Suite;
use crate::tools::{C_FLAGS, contents, gcc, run, source_path};
use crate::{Simulator, python};

#[derive(Clone, Debug)]
pub struct Peers {
    /// The interpreter of the environment that holds [`Peers::PACKAGES`].
    pub python: PathBuf,
    /// Holds the simulated `nvidia-smi`, and nothing else that could be run.
    pub smi_directory: PathBuf,
}

impl Peers {
    pub const PACKAGES: [&str; 4] =
        ["gpu-tracker==5.0.1", "nvitop==1.7.2", "psutil==7.2.2", "nvidia-ml-py==13.615.71"];
    pub const GNU_TIME_PACKAGE: &str = "time=1.9-0.2";

    pub fn install() -> Result<Self> {
        let interpreter = python::base_interpreter()?;
        let environment = provision("peers", (&interpreter, Self::PACKAGES), |environment| {
            python::create_environment(&interpreter, environment)?;
            // As a user's pip would, or compiling would count as the peers' start-up.
            python::pip_install(environment, &[&["--compile"], &Self::PACKAGES[..]].concat())
        })?;
        let nvml = Simulator::build()?.library("libnvidia-ml.so.1");
        let smi_directory = provision("smi", (contents(&["sim/smi"])?, C_FLAGS, &nvml), |directory| {
            run(gcc(&directory.join("nvidia-smi")).arg(source_path("sim/smi/main.c")).arg(&nvml)).map(drop)
        })?;
        Ok(Self { python: environment.join("bin/python"), smi_directory })
    }

    pub fn install_gnu_time() -> Result<PathBuf> {
        let unpack = |root: &_| Suite::own()?.unpack(Self::GNU_TIME_PACKAGE, root);
        Ok(provision("gnu-time", Self::GNU_TIME_PACKAGE, unpack)?.join("usr/bin/time"))
    }
}
