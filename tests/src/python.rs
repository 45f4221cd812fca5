//! Makes virtual environments from a Python that every user can run.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools::{find_program, run};

/// `GPUTRACE_PYTHON`, or else the system's Python: one on `PATH` may be in a private home.
pub(crate) fn base_interpreter() -> Result<PathBuf> {
    if let Some(path) = std::env::var_os("GPUTRACE_PYTHON") {
        return Ok(path.into());
    }
    [Some("/usr/bin/python3".into()), find_program("python3")]
        .into_iter()
        .flatten()
        .find(|python: &PathBuf| run(Command::new(python).args(["-c", "import ensurepip"])).is_ok())
        .context("no Python with venv support; install python3-venv or set GPUTRACE_PYTHON")
}

pub(crate) fn create_environment(base_interpreter: &Path, directory: &Path) -> Result<()> {
    run(Command::new(base_interpreter).args(["-m", "venv"]).arg(directory)).map(drop)
}

pub(crate) fn pip_install(environment: &Path, arguments: &[&str]) -> Result<()> {
    run(Command::new(environment.join("bin/python"))
        .args(["-m", "pip", "install", "--quiet", "--no-compile"])
        .args(arguments))
    .map(drop)
}

pub(crate) fn site_packages(environment: &Path) -> Result<PathBuf> {
    let script = "import sysconfig; print(sysconfig.get_path('platlib'))";
    let path = run(Command::new(environment.join("bin/python")).args(["-c", script]))?;
    Ok(path.trim_end().into())
}
