//! Reads the command line, runs one verb, and chooses the exit status.

mod arguments;
mod attached;
mod daemon;
mod diff;
mod doctor;
mod estimate;
#[cfg(test)]
mod fuzz;
mod load;
mod load_limits;
mod output_file;
mod outputs;
mod placeholders;
mod report;
mod signals;
mod step_lines;
mod top;
mod trace;

use std::{
    fmt::Display,
    io::{ErrorKind, Write},
    process::ExitCode,
    time::Instant,
};

use anyhow::{Result, bail};
use clap::Parser;

use crate::{capture::launch::LaunchError, render::printable};
use arguments::{Arguments, Verb};

/// As `env` and `timeout` have it, so that it is not taken for the command's own.
const OWN_FAILURE: u8 = 125;
const OVER_BUDGET: u8 = 123;

/// The command line's definition, from which the man page and the completions are made.
pub fn command() -> clap::Command {
    <Arguments as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    // SAFETY: no other thread exists yet. A fixed threshold makes glibc give back large buffers,
    // such as a library's symbol table, as they are freed.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10) };
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(refusal) => {
            let _ = refusal.print();
            return ExitCode::from(if refusal.use_stderr() { OWN_FAILURE } else { 0 });
        }
    };
    if arguments.verbose {
        start_logging();
    }
    let outcome = match arguments.verb {
        Some(Verb::Report(options)) => report::run(&options),
        Some(Verb::Diff(options)) => diff::run(&options),
        Some(Verb::Daemon(options)) => daemon::run(&options),
        Some(Verb::Top(options)) => top::run(&options),
        Some(Verb::Estimate(options)) => estimate::run(&options),
        Some(Verb::Doctor) => doctor::run(),
        None => trace::run(&arguments.trace),
    };
    let status = outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        error.downcast_ref().map_or(OWN_FAILURE, |error: &LaunchError| error.exit_code)
    });
    let _ = std::io::stdout().flush();
    // SAFETY: it has no precondition. Exit handlers are skipped because a vendor library's would
    // wait for a thread that hangs inside it.
    unsafe { libc::_exit(status.into()) }
}

fn start_logging() {
    let began = Instant::now();
    env_logger::Builder::new()
        .parse_filters("warn,gputrace=debug,tracer_ebpf=debug")
        .format(move |out, record| {
            // A message may hold a path that the job chose.
            let message = printable(&record.args().to_string());
            writeln!(out, "[{:.3} s] {message}", began.elapsed().as_secs_f64())
        })
        .init();
}

/// A line on standard error. A closed terminal must not stop the reports from being written.
fn say(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "gputrace: {}", printable(&message.to_string()));
}

/// A reader or a terminal that has gone is no failure. A full disk under a redirection is.
fn print(mut stream: impl Write, result: &[u8]) -> Result<()> {
    match stream.write_all(result).and_then(|()| stream.flush()) {
        Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
            bail!("cannot print the result: {error}; free some space, or send it elsewhere")
        }
        _ => Ok(()),
    }
}
