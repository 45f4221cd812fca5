//! Runs gputrace's verbs on the files in a machine's scratch directory.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use testbed::{Output, Process};

use crate::harness::{Job, Machine, gputrace_path};
use crate::report::Report;

/// A summary as one line, so that a phrase is found wherever it was wrapped or padded.
#[track_caller]
pub fn assert_says(output: &Output, phrases: &[&str]) {
    let text = output.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{output}");
    }
}

impl Machine {
    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        Ok(fs::read(self.path(name))?)
    }

    /// Runs gputrace with these words, which must give that exit status.
    pub fn verb(&self, words: &str, exit_code: i32) -> Result<Output> {
        Process::spawn(self.gputrace()?.args(words.split_whitespace()))?.finish(exit_code)
    }

    /// `gputrace report`, as JSON.
    pub fn replay(&self, words: &str, exit_code: i32) -> Result<Report> {
        let output = self.verb(&format!("report --format json {words}"), exit_code)?;
        Report::parse(&output.stdout.join("\n"), output)
    }

    /// Traces a job to its successful end, with options that are split at spaces.
    pub fn trace_with(&self, options: &str, job: &Job) -> Result<Report> {
        self.launch(&options.split_whitespace().collect::<Vec<_>>(), job)?.finish()
    }

    /// gputrace in host-name, mount and cgroup namespaces of its own, after a line of shell.
    pub fn gputrace_after(&self, setup: &str) -> Result<Command> {
        let mut command = self.command("unshare");
        command.args(["--uts", "--mount", "--cgroup", "sh", "-ec", &format!("{setup}\nexec \"$@\""), "sh"]);
        command.arg(gputrace_path()?);
        Ok(command)
    }
}
