//! Runs every test binary as root, and sums their results.

use std::{
    fmt,
    io::{BufRead, BufReader},
    process::{ExitCode, Stdio},
};

use anyhow::{Context, Result};

use crate::{cargo, host, package};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let has_root = host::is_root() || host::can_sudo();
    if has_root {
        host::install(&[host::CHROMIUM, host::GO, host::PROCPS, host::SUDO, host::TMUX, host::VENV])?;
    } else {
        eprintln!("xtask: without root or sudo, the eBPF tests are skipped");
    }
    let mut command = cargo();
    command.args(["test", "--locked", "--no-fail-fast"]).env("GPUTRACE_BIN", testbed::gputrace_binary()?);
    let wants_packages = options.filter.as_ref().is_none_or(|filter| filter.contains("package"));
    if has_root
        && wants_packages
        && package::TOOLS.into_iter().all(|tool| testbed::find_program(tool).is_some())
    {
        host::install(&[host::SYSTEMD])?;
        command.env("GPUTRACE_PACKAGES", std::env::join_paths(package::pack()?)?);
    }
    if has_root && !host::is_root() {
        // Cargo builds as the user, and only the test binaries run as root.
        let prefix = host::sudo_prefix()?;
        let words: Vec<_> = prefix.iter().map(|word| word.to_string_lossy()).collect();
        command.arg(format!("--config=target.'cfg(all())'.runner={}", serde_json::to_string(&words)?));
    }
    command.args(["--", "--color=never"]).args(&options.filter);

    let mut child = command.stdout(Stdio::piped()).spawn().context("cannot start cargo")?;
    let mut totals = Totals::default();
    for line in BufReader::new(child.stdout.take().context("no standard output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        totals.add(&line);
    }
    if !child.wait()?.success() {
        // A build that breaks or a binary that crashes prints no result, and must not read as a pass.
        totals.failed = totals.failed.max(1);
    }
    let is_empty = totals == Totals::default();
    if is_empty {
        eprintln!("xtask: no test has such a name");
    }
    println!("{totals}");
    Ok(if totals.failed > 0 || is_empty { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

#[derive(Default, PartialEq)]
struct Totals {
    passed: u64,
    failed: u64,
    skipped: u64,
}

impl Totals {
    /// Takes any line of the tests' output, and counts those that end a binary's run.
    fn add(&mut self, line: &str) {
        let Some(result) = line.strip_prefix("test result: ") else {
            return;
        };
        let words: Vec<_> = result.split([' ', ';']).collect();
        for pair in words.windows(2) {
            match (pair[0].parse::<u64>(), pair[1]) {
                (Ok(count), "passed") => self.passed += count,
                (Ok(count), "failed") => self.failed += count,
                (Ok(count), "ignored") => self.skipped += count,
                _ => {}
            }
        }
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_are_summed_over_binaries() {
        let mut totals = Totals::default();
        totals.add("test result: ok. 12 passed; 0 failed; 1 ignored; 0 measured; 7 filtered out");
        totals.add("a job that says 5 passed");
        totals.add("test result: FAILED. 3 passed; 2 failed; 4 ignored; 0 measured; 0 filtered out");
        assert_eq!(totals.to_string(), "15 passed, 2 failed, 5 skipped");
    }
}
