//! Draws a report from a ledger.

pub mod budget;
mod causes;
mod delay;
mod devices;
pub mod diff;
pub mod figures;
mod findings;
pub mod frames;
mod holders;
pub mod hosts;
mod phases;
mod processes;
pub mod schema;

use crate::{
    ledger::Ledger,
    model::{host::Host, units::seconds},
};
use figures::{Figures, Subject};
use phases::Ranges;
use schema::{Coverage, FORMAT, Report, SourceState, Tree};

impl Report {
    pub fn new(ledger: &Ledger) -> Self {
        let figures = Figures(ledger);
        let (mut totals, processes) = ledger.concluded();
        devices::bound_tree(&mut totals);
        let (peak, last) = figures.of(Subject::Tree, &totals.tree.gauges);
        let tree = Tree {
            pid: ledger.run.as_ref().and_then(|run| run.root),
            peak,
            last,
            make_up: devices::make_up(&totals.tree, &figures),
            rss_misleads: ledger.host_memory.rss_misleads,
        };
        let failed_allocations =
            ledger.failures.listed.iter().map(|entry| causes::failed_allocation(entry, &totals, &figures));
        let oom_kills = processes.iter().filter_map(|it| processes::oom_kill(it, &tree, &figures)).collect();
        let memory_limit_bytes = processes.first().and_then(|root| root.memory_limit_bytes);
        let holders = figures.holders(&totals, &tree.peak);
        let marked = ledger.phases.closed(ledger.totals.span, ledger.now_ns);
        let ranges = Ranges { figures: &figures, tree_peaks: &tree.peak };
        // `--stacks` alone follows backward passes too, but only to label holders.
        let wants_phases = ledger.run.as_ref().is_some_and(|run| run.detail.phases);
        let named = marked.named.iter().filter(|phase| wants_phases && phase.count > 0);
        let phases = named.map(|phase| ranges.phase(phase)).collect();
        let steps = marked.steps.listed().map(|step| ranges.step(step)).collect();
        let coverage = coverage(ledger, processes.len());
        let processes = processes.into_iter().map(|process| processes::describe(process, &totals, &figures));
        let mut report = Self {
            format: FORMAT,
            findings: Vec::new(),
            oom_kills,
            cgroup: ledger.cgroup.clone(),
            fragmentation: causes::fragmentation(&totals, &figures),
            holders_peak: holders.peak,
            holders: holders.at_peak,
            holders_at_end: holders.at_end,
            allocation_holders: holders.of_allocations,
            phases,
            steps,
            step_summary: phases::step_summary(&marked.steps),
            timeline: schema::Timeline {
                ranges: if wants_phases { phases::drawn_ranges(&marked, &figures) } else { Vec::new() },
                samples: phases::samples(&totals, &figures),
                ..phases::timeline(&totals.timeline, (ledger.began_ns, ledger.now_ns), &tree.peak)
            },
            unix_seconds: ledger.run.as_ref().map_or(0.0, |run| seconds(run.began_unix_ns)),
            rank: ledger.run.as_ref().and_then(|run| run.rank),
            workload: ledger.run.as_ref().and_then(|run| run.workload.clone()),
            cut_short: !ledger.has_ended,
            window: Some(&ledger.window.asked).filter(|window| !window.is_whole()).map(|window| {
                schema::Window {
                    from_seconds: window.from_ns.map(seconds),
                    to_seconds: window.to_ns.map(seconds),
                    phase: window.phase.clone(),
                }
            }),
            budgets: Vec::new(),
            parts: Vec::new(),
            seconds: figures.seconds(ledger.now_ns),
            exit_code: ledger.exit_code,
            attached: ledger.is_attached(),
            host: Host { memory_limit_bytes, ..host(ledger) },
            tree,
            devices: devices::describe(&totals, &figures),
            processes: processes.collect(),
            failed_allocations: failed_allocations.collect(),
            outsiders: processes::outsiders(&ledger.outsiders),
            coverage,
        };
        report.findings = findings::find(&report, &totals, &marked.steps);
        report
    }
}

fn coverage(ledger: &Ledger, listed_processes: usize) -> Coverage {
    let sources = ledger.sources.iter().map(|(&name, state)| SourceState {
        name,
        active: state.has_worked,
        reason: state.problem.clone(),
    });
    Coverage {
        lost_events: ledger.lost_events,
        unsupported: ledger.unsupported.iter().cloned().chain(phases::missing_steps(ledger)).collect(),
        omitted_processes: ledger.tree.started - listed_processes as u64,
        omitted_failed_allocations: ledger.failures.omitted,
        sources: sources.collect(),
    }
}

fn host(ledger: &Ledger) -> Host {
    let learned = ledger.versions.clone();
    Host {
        driver_version: learned.driver_version,
        cuda_version: learned.cuda_version,
        python_version: learned.python_version,
        torch_version: learned.torch_version,
        ..ledger.run.as_ref().map(|run| run.host.clone()).unwrap_or_default()
    }
}
