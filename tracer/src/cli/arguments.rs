//! The command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};

use super::estimate::EstimateArguments;
use crate::{
    daemon::history::DEFAULT_DIRECTORY,
    ledger::window::Window,
    model::{
        Pid,
        units::{Unit, parse_size},
    },
    render::{Format, PlainFormat},
    report::{budget::Budget, diff::Threshold},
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
    subcommand_help_heading = "Verbs",
    subcommand_value_name = "VERB",
    override_usage = "gputrace [OPTIONS] -- COMMAND...\n       gputrace [OPTIONS] --pid PID\n       gputrace [OPTIONS] --cgroup PATH\n       gputrace <VERB> ...",
    after_help = "Examples:\n  sudo gputrace -- python train.py\n  sudo gputrace --pid 1234 -o report.json\n\n\
        Exit status: the command's own, or 128 + its signal; 123 over budget; 125 if gputrace failed;\n\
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
    /// Render a recording; several files are one job on several hosts
    Report(ReportArguments),
    /// Compare two runs, from recordings or JSON reports
    Diff(DiffArguments),
    /// Show this host's GPUs and workloads, live
    Top(TopArguments),
    /// Follow every GPU process of this host, and export its figures to Prometheus
    Daemon(DaemonArguments),
    /// Say whether a model fits a device for inference, and the largest batch and context that do
    Estimate(EstimateArguments),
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

impl Trace {
    pub fn wants_phases(&self) -> bool {
        self.phases || self.step_on.is_some() || self.presentation.window.phase.is_some()
    }
}

#[derive(Args)]
pub struct Presentation {
    /// Also write a file: .gputrace (the recording), .json, .md, .txt, .html, .csv, .pftrace, .pb.gz
    /// or .folded, or FORMAT:FILE. %h, %p and %r are the host, pid and rank; repeatable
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

    /// Exit with 123 if a peak is above a size, as in gpu_allocations=20GiB. A GPU metric is held
    /// against the fullest device, or as total:METRIC against their sum; repeatable
    #[arg(long, value_name = "METRIC=SIZE")]
    pub budget: Vec<Budget>,

    /// Let a sampled figure pass a budget, though it may have missed a spike
    #[arg(long)]
    pub allow_sampled: bool,

    #[command(flatten)]
    pub window: WindowArguments,
}

#[derive(Args)]
pub struct WindowArguments {
    /// Count peaks only from this time on, such as 90s or 2m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    from: Option<Duration>,

    /// Count peaks only up to this time
    #[arg(long, value_name = "TIME", value_parser = duration)]
    to: Option<Duration>,

    /// Count peaks only while a range of this name is open
    #[arg(long, value_name = "NAME")]
    pub phase: Option<String>,
}

impl WindowArguments {
    pub fn validated(&self) -> anyhow::Result<Window> {
        let is_ordered = self.to.is_none_or(|to| to > self.from.unwrap_or_default());
        anyhow::ensure!(is_ordered, "--to must be later than --from; both count from the start of tracing");
        let nanoseconds = |time: Duration| time.as_nanos() as u64;
        Ok(Window {
            from_ns: self.from.map(nanoseconds),
            to_ns: self.to.map(nanoseconds),
            phase: self.phase.clone(),
        })
    }
}

#[derive(Args)]
pub struct ReportArguments {
    /// Recordings of one job, or one JSON report
    #[arg(required_unless_present = "job", value_name = "FILE")]
    pub files: Vec<PathBuf>,

    /// A finished job in the daemon's history: its id, container name or pod
    #[arg(long, value_name = "ID", conflicts_with = "files")]
    pub job: Option<String>,

    /// That job's recording of the minutes before it last ran out of memory
    #[arg(long, requires = "job", conflicts_with = "files")]
    pub oom: bool,

    /// Where the daemon keeps its history
    #[arg(long, value_name = "FOLDER", default_value = DEFAULT_DIRECTORY)]
    pub history: PathBuf,

    #[command(flatten)]
    pub presentation: Presentation,
}

#[derive(Args)]
pub struct TopArguments {
    /// How often to refresh
    #[arg(long, value_name = "TIME", value_parser = interval, default_value = "1s")]
    pub interval: Duration,

    /// The unit of sizes: auto, B, KiB, MiB, GiB, MB or GB
    #[arg(long, value_enum, ignore_case = true, default_value_t, hide_possible_values = true)]
    pub unit: Unit,

    /// Load no eBPF at all, and only sample
    #[arg(long)]
    pub no_probes: bool,
}

#[derive(Args)]
pub struct DaemonArguments {
    /// Where to serve /metrics and /healthz. They are open to whoever can reach this address
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9842", value_parser = address)]
    pub listen: String,

    /// How often to poll PyTorch's counters and the devices
    #[arg(long, value_name = "TIME", value_parser = interval, default_value = "1s")]
    pub interval: Duration,

    /// The span of the *_window_max_bytes metrics; make it longer than the scrape interval
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "90s")]
    pub window: Duration,

    /// How long a finished workload stays in /metrics
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "5m")]
    pub linger: Duration,

    /// Where to keep summaries of finished workloads, and recordings of out-of-memory events
    #[arg(long, value_name = "FOLDER", default_value = DEFAULT_DIRECTORY)]
    pub history: PathBuf,

    /// The most that the history may take on disk; the oldest files go first
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "512MiB")]
    pub history_size: u64,

    /// Keep no history
    #[arg(long, conflicts_with_all = ["history", "history_size"])]
    pub no_history: bool,

    /// Follow each process's resident memory on every page fault, at a cost to the whole host
    #[arg(long, conflicts_with = "no_probes")]
    pub trace_faults: bool,

    /// Load no eBPF at all, and only sample
    #[arg(long)]
    pub no_probes: bool,
}

/// A bare port is on loopback, and `:PORT` on every interface, as in other exporters.
fn address(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(match text.parse::<u16>() {
        Ok(port) => format!("127.0.0.1:{port}"),
        Err(_) if text.starts_with(':') => format!("0.0.0.0{text}"),
        Err(_) => text.to_owned(),
    })
}

#[derive(Args)]
pub struct DiffArguments {
    pub old: PathBuf,
    pub new: PathBuf,

    /// Exit with 123 if a peak rose by more than this: 5% for every trustworthy metric, or
    /// gpu_allocations=5% for one; repeatable
    #[arg(long, value_name = "PERCENT")]
    pub fail_above: Vec<Threshold>,

    /// Judge sampled figures too, though they may have missed a spike
    #[arg(long)]
    pub allow_sampled: bool,

    #[command(flatten)]
    pub output: PlainOutput,

    #[command(flatten)]
    pub window: WindowArguments,
}

#[derive(Args, Clone, Copy)]
pub struct PlainOutput {
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub format: PlainFormat,

    /// The unit of sizes: auto, B, KiB, MiB, GiB, MB or GB
    #[arg(long, value_enum, ignore_case = true, default_value_t, hide_possible_values = true)]
    pub unit: Unit,
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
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
