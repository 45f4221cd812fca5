//! The command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};

use crate::{
    model::{Pid, units::Unit},
    render::Format,
};

/// Faster than this, polling costs a job more than it tells.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// How much GPU and host memory a job really used, and why, without changing the job.
#[derive(Parser)]
#[command(
    name = "gputrace",
    version,
    args_conflicts_with_subcommands = true,
    arg_required_else_help = true,
    disable_help_subcommand = true,
    override_usage = "gputrace [OPTIONS] -- COMMAND...\n       gputrace [OPTIONS] --pid PID\n       gputrace [OPTIONS] --cgroup PATH\n       gputrace doctor",
    after_help = "Examples:\n  sudo gputrace -- python train.py\n  sudo gputrace --pid 1234 -o report.json\n\n\
        Exit status: the command's own, or 128 + its signal; 125 if gputrace failed;\n\
        126 if the command cannot be run; 127 if it is not found."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub verb: Option<Verb>,

    #[command(flatten)]
    pub trace: Trace,

    /// Log what gputrace and its kernel programs do
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Say what works on this host, and how to fix the rest
    Doctor,
}

#[derive(Args)]
pub struct Trace {
    /// Attach to a running process and its descendants, until they end or Ctrl-C
    #[arg(short, long, conflicts_with = "command", value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: Option<Pid>,

    /// Attach to every process in a cgroup, such as a container's or a batch job's
    #[arg(long, value_name = "PATH", conflicts_with_all = ["command", "pid"])]
    pub cgroup: Option<PathBuf>,

    /// Count only these devices: indices as the vendor's tools show them, or UUIDs
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub devices: Vec<String>,

    /// Detach after this long, such as 90s or 2m
    #[arg(long, value_name = "TIME", value_parser = duration, conflicts_with = "command")]
    pub duration: Option<Duration>,

    #[command(flatten)]
    pub presentation: Presentation,

    /// Show who holds the memory, by source line; probes each tensor
    #[arg(long, conflicts_with = "no_probes")]
    pub stacks: bool,

    /// Show NVTX and record_function ranges, backward passes and steps; probes each tensor
    #[arg(long, conflicts_with = "no_probes")]
    pub phases: bool,

    /// Cut steps at the end of this range, not at the optimizer's; implies --phases
    #[arg(long, value_name = "NAME", conflicts_with = "no_probes")]
    pub step_on: Option<String>,

    /// How often to poll PyTorch's counters and the devices
    #[arg(long, value_name = "TIME", value_parser = interval, default_value = "100ms")]
    pub interval: Duration,

    /// Measure shared pages even in large processes, whose mmap calls then stall 6 ms a GiB
    #[arg(long)]
    pub pss: bool,

    /// Load no eBPF at all, and only sample
    #[arg(long)]
    pub no_probes: bool,

    /// The command to run and trace
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Presentation {
    /// Also write the report to a file: .json, .md or .txt; repeatable
    #[arg(short, long, value_name = "FILE")]
    pub output: Vec<PathBuf>,

    /// The format of the summary
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub format: Format,

    /// The unit of sizes in text and Markdown
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        default_value_t,
        hide_possible_values = true,
        long_help = "The unit of sizes in text and Markdown: auto, B, KiB, MiB, GiB, MB or GB"
    )]
    pub unit: Unit,
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or_else(|| "expected a time such as 500ms, 90s, 2m or 1.5h".to_owned())
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = duration(text)?;
    if interval < MIN_INTERVAL {
        Err("the shortest interval is 10ms; the probes catch what is shorter".to_owned())
    } else {
        Ok(interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, milliseconds) in [
            ("90s", 90_000),
            ("2m", 120_000),
            ("1.5", 1500),
            ("0.5s", 500),
            ("1m 30s", 90_000),
            ("2 min", 120_000),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(milliseconds)), "{text}");
        }
        for text in ["", "-1", "soon", "nan", "1e30"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
