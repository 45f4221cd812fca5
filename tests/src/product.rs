//! Finds the gputrace binary under test, building it if none is named.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use crate::tools::{run, source_path};

/// `GPUTRACE_BIN`, or else this workspace's release build, brought up to date once.
pub fn gputrace_binary() -> Result<PathBuf> {
    static BUILT: OnceLock<Result<PathBuf>> = OnceLock::new();
    if let Some(path) = std::env::var_os("GPUTRACE_BIN") {
        return std::fs::canonicalize(&path)
            .with_context(|| format!("GPUTRACE_BIN names {}", path.display()));
    }
    match BUILT.get_or_init(build) {
        Ok(path) => Ok(path.clone()),
        Err(error) => Err(anyhow!("cannot build gputrace: {error:#}")),
    }
}

fn build() -> Result<PathBuf> {
    let cargo = std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    let messages = run(Command::new(cargo)
        .args(["build", "--release", "--package", "gputrace"])
        .arg("--message-format=json-render-diagnostics")
        .current_dir(source_path(".."))
        .stderr(Stdio::inherit()))?;
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo named no executable")
}
