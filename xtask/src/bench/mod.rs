//! Runs the benchmarks and prints each figure beside its target.

mod allocation;
mod blocks;
mod bystander;
mod daemon;
mod detail;
mod events;
mod faults;
mod fleet;
mod floor;
mod footprint;
mod launch;
mod neighbour;
mod page;
mod replay;
mod rig;
mod scale;
mod statistics;
mod step;
mod turnover;

use std::fs;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::host;
use rig::Rig;

type Benchmark = fn(&Rig) -> Result<Outcome>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("allocation", allocation::run),
    ("step", step::run),
    ("detail", detail::run),
    ("faults", faults::run),
    ("events", events::run),
    ("replay", replay::run),
    ("page", page::run),
    ("neighbour", neighbour::run),
    ("launch", launch::run),
    ("footprint", footprint::run),
    ("scale", scale::run),
    ("fleet", fleet::run),
    ("turnover", turnover::run),
    ("bystander", bystander::run),
];

#[derive(clap::Args)]
pub struct Options {
    /// Run only these
    #[arg(value_name = "NAME", value_parser = PossibleValuesParser::new(BENCHMARKS.iter().map(|entry| entry.0)))]
    names: Vec<String>,
    /// Run a fifth of the rounds: enough to see that it works, too few to quote
    #[arg(long)]
    quick: bool,
}

struct Outcome {
    rows: Vec<Row>,
    method: String,
}

struct Row {
    work: &'static str,
    target: String,
    measured: String,
    verdict: Verdict,
}

#[derive(Clone, Copy)]
enum Verdict {
    Met,
    Missed,
    /// The noise reaches to both sides of the target.
    Unresolved,
}

impl Verdict {
    fn met_if(is_met: bool) -> Self {
        if is_met { Self::Met } else { Self::Missed }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::Missed => "**missed**",
            Self::Unresolved => "**too noisy to tell**",
        }
    }
}

/// Fails if something could not be measured; a missed target is a result.
pub fn run(options: &Options) -> Result<()> {
    host::become_root()?;
    host::install(&[host::VENV])?;
    let machine = describe_machine()?;
    let (mut table, mut methods, mut broken) = (String::new(), String::new(), Vec::new());
    for &(name, benchmark) in BENCHMARKS {
        if !options.names.is_empty() && !options.names.iter().any(|wanted| wanted == name) {
            continue;
        }
        eprintln!("xtask: measuring {name}");
        match benchmark(&Rig::new(options.quick)?) {
            Ok(Outcome { rows, method }) => {
                for Row { work, target, measured, verdict } in rows {
                    table += &format!("| {work} | {target} | {measured} | {} |\n", verdict.word());
                }
                methods += &format!("- `{name}`: {method}\n");
            }
            Err(error) => {
                eprintln!("xtask: {name}: {error:#}");
                table += &format!("| `{name}` | | | **not measured** |\n");
                broken.push(name);
            }
        }
    }
    println!("| Work | Target | Measured | Result |\n|---|---|---|---|\n{table}\n{methods}\n{machine}");
    if options.quick {
        println!("This was a quick run, with too few rounds to quote.");
    }
    ensure!(broken.is_empty(), "could not measure {}", broken.join(", "));
    Ok(())
}

fn describe_machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let load = fs::read_to_string("/proc/loadavg")?;
    let system = rustix::system::uname();
    Ok(format!(
        "Machine: {}, {} CPUs, {}, Linux {}; load average {} at the start. No GPU took part.",
        rig::field(&cpuinfo, "model name").unwrap_or("unnamed CPU"),
        std::thread::available_parallelism()?,
        system.machine().to_string_lossy(),
        system.release().to_string_lossy(),
        load.split(' ').next().unwrap_or_default(),
    ))
}
