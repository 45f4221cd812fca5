//! Installs a real PyTorch CUDA wheel, with simulated libraries in place of NVIDIA's.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::cache::provision;
use crate::tools::run;
use crate::{Gpu, Simulator, python, stand_ins};

/// What the wheel needs apart from NVIDIA's packages.
const DEPENDENCIES: &[&str] =
    &["filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing-extensions"];

#[derive(Clone, Debug)]
pub struct Torch {
    pub version: String,
    /// The interpreter of the environment that holds the wheel.
    pub python: PathBuf,
    /// The wheel's `torch/lib`.
    pub library_directory: PathBuf,
    pub simulator: Simulator,
}

impl Torch {
    pub const DEFAULT_VERSION: &str = "2.11.0";

    /// The versions to test: `GPUTRACE_TORCH_VERSIONS`, split at commas or spaces, or else the
    /// default, the oldest and the newest. Tests that need only one take the first.
    pub fn versions() -> Vec<String> {
        std::env::var("GPUTRACE_TORCH_VERSIONS")
            .unwrap_or_else(|_| format!("{},2.1.2,2.16.0", Self::DEFAULT_VERSION))
            .split([',', ' '])
            .filter(|version| !version.is_empty())
            .map(str::to_owned)
            .collect()
    }

    pub fn install(version: &str) -> Result<Self> {
        let interpreter = python::base_interpreter()?;
        let name = format!("torch-{version}");
        let environment = provision(&name, (&interpreter, DEPENDENCIES), |environment| {
            python::create_environment(&interpreter, environment)?;
            python::pip_install(environment, DEPENDENCIES)?;
            python::pip_install(environment, &["--no-deps", &format!("torch=={version}")])
                .context("if the wheel does not suit this Python, set GPUTRACE_PYTHON")
        })?;
        let library_directory = python::site_packages(&environment)?.join("torch/lib");
        let stand_ins = stand_ins::needed_by(&library_directory)?;
        let torch = Self {
            version: version.to_owned(),
            python: environment.join("bin/python"),
            simulator: Simulator::build_with(&format!("{name}-simulator"), stand_ins)?,
            library_directory,
        };
        provision(&format!("{name}-warm"), &environment, |_| torch.warm_up())?;
        Ok(torch)
    }

    /// A new simulated machine on which this wheel runs.
    pub fn gpu(&self) -> Result<Gpu> {
        self.simulator.gpu()
    }

    /// Compiles the modules that training imports, which other users have no right to cache.
    fn warm_up(&self) -> Result<()> {
        let script = "import os; os.umask(0o022); import torch, torch._dynamo";
        run(self.gpu()?.command(&self.python).env_remove("PYTHONDONTWRITEBYTECODE").args(["-c", script]))
            .map(drop)
    }
}
