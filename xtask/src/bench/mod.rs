//! Runs the benchmarks, prints each figure beside its target, and keeps docs/cost.md up to date.

mod accuracy;
mod allocation;
mod blocks;
mod bystander;
mod cost_page;
mod daemon;
mod detail;
mod events;
mod faults;
mod fleet;
mod flood;
mod floor;
mod footprint;
mod launch;
mod mmap;
mod neighbour;
mod page;
mod replay;
mod rig;
mod scale;
mod statistics;
mod step;
mod tools;
mod tracer_cpu;
mod turnover;
mod verbs;

use std::fs;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::host;
use cost_page::CostPage;
use rig::Rig;

type Benchmark = fn(&Rig) -> Result<Outcome>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("accuracy", accuracy::run),
    ("allocation", allocation::run),
    ("step", step::run),
    ("detail", detail::run),
    ("faults", faults::run),
    ("events", events::run),
    ("flood", flood::run),
    ("replay", replay::run),
    ("verbs", verbs::run),
    ("page", page::run),
    ("neighbour", neighbour::run),
    ("launch", launch::run),
    ("footprint", footprint::run),
    ("tracer-cpu", tracer_cpu::run),
    ("mmap", mmap::run),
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
    /// Run a fifth of the rounds: enough to see that it works, too few for docs/cost.md
    #[arg(long)]
    quick: bool,
}

struct Outcome {
    rows: Vec<Row>,
    /// One line of Markdown, and then any [`cost_page::table`]s.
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
    let names: Vec<_> = BENCHMARKS.iter().map(|entry| entry.0).collect();
    let path = crate::repository().join("docs/cost.md");
    let mut broken = Vec::new();
    for &(name, benchmark) in BENCHMARKS {
        if !options.names.is_empty() && !options.names.iter().any(|wanted| wanted == name) {
            continue;
        }
        eprintln!("xtask: measuring {name}");
        match benchmark(&Rig::new(options.quick)?) {
            Ok(outcome) => {
                let part = cost_page::Part::new(name, &outcome, &machine);
                println!("{part}");
                if !options.quick {
                    let mut page =
                        CostPage::parse(&fs::read_to_string(&path).context("cannot read docs/cost.md")?);
                    page.replace(name, part);
                    fs::write(&path, page.render(&names))?;
                }
            }
            Err(error) => {
                eprintln!("xtask: {name}: {error:#}");
                broken.push(name);
            }
        }
    }
    println!("Machine: {machine}.");
    if options.quick {
        println!("This was a quick run, with too few rounds to quote, so docs/cost.md is unchanged.");
    }
    ensure!(
        broken.is_empty(),
        "could not measure {}; docs/cost.md keeps any earlier figures",
        broken.join(", ")
    );
    Ok(())
}

fn describe_machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let load = fs::read_to_string("/proc/loadavg")?;
    let system = rustix::system::uname();
    Ok(format!(
        "{}, {} CPUs, {}, Linux {}, load average {} at the start",
        rig::field(&cpuinfo, "model name").unwrap_or("unnamed CPU"),
        std::thread::available_parallelism()?,
        system.machine().to_string_lossy(),
        system.release().to_string_lossy(),
        load.split(' ').next().unwrap_or_default(),
    ))
}
