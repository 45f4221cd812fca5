//! Gives shell scripts a directory of their own, with gputrace at hand.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use crate::dialogue::{Dialogue, SIGNAL_RECORDER, Streams};
use crate::harness::{Need, gputrace_path};

/// The system's own, since scripts get a plain `PATH` and may run as another user.
pub const PYTHON: Need = Need::Program("/usr/bin/python3");

/// A directory in which scripts find `gputrace` on their `PATH`, and `signals.py`.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Result<Self> {
        let scratch = Self(tempfile::tempdir()?);
        fs::create_dir(scratch.path().join("bin"))?;
        symlink(gputrace_path()?, scratch.path().join("bin/gputrace"))?;
        scratch.write("signals.py", SIGNAL_RECORDER)?;
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.path().join(name), text)?)
    }

    pub fn read(&self, name: &str) -> Result<String> {
        fs::read_to_string(self.path().join(name)).with_context(|| format!("reading {name}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.path().join(name).exists()
    }

    pub fn report(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.read("r.json")?)?)
    }

    pub fn start(&self, streams: Streams, script: &str) -> Result<Dialogue> {
        Dialogue::start(self.path(), streams, script)
    }

    /// Runs a script that must exit with `status`, and returns what it printed.
    pub fn run(&self, script: &str, status: i32) -> Result<String> {
        self.start(Streams::Pipes, script)?.finish(status)
    }
}
