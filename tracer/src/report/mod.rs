//! Draws a report from a ledger.

pub mod budget;
mod causes;
pub mod diff;
pub mod figures;
mod findings;
mod holders;
pub mod hosts;
mod phases;
pub mod schema;

use crate::{
    ledger::{
        Ledger,
        devices::{DeviceAccount, Totals, UNKNOWN_DEVICE},
        scope::Scope,
    },
    model::{
        figure::{Metric, Quality},
        host::Host,
        units::seconds,
    },
};
use figures::{Figures, Subject};
use phases::Ranges;
use schema::{
    Coverage, Device, FORMAT, MakeUp, OomKill, Outsider, Process, Report, Share, SourceState, Tree,
    Utilisation,
};

impl Report {
    pub fn new(ledger: &Ledger) -> Self {
        let figures = Figures(ledger);
        let (mut totals, processes) = ledger.concluded();
        bound_tree_by_its_devices(&mut totals);
        let (peak, last) = figures.of(Subject::Tree, &totals.tree.gauges);
        let tree = Tree {
            pid: ledger.run.as_ref().and_then(|run| run.root),
            peak,
            last,
            make_up: make_up(&totals.tree, &figures),
            rss_misleads: ledger.host_memory.rss_misleads,
        };
        let failed_allocations =
            ledger.failures.listed.iter().map(|entry| causes::failed_allocation(entry, &totals, &figures));
        let oom_kills = processes.iter().filter_map(|process| {
            Some(OomKill {
                pid: process.pid,
                name: process.program.name.clone(),
                at_seconds: figures.seconds(process.killed_for_memory_ns?),
                host_peak_bytes: tree.peak[&Metric::HostRss].bytes,
                limit_bytes: process.memory_limit_bytes,
            })
        });
        let oom_kills = oom_kills.collect();
        let memory_limit_bytes = processes.first().and_then(|root| root.memory_limit_bytes);
        let holders = figures.holders(&totals, &tree.peak);
        let marked = ledger.phases.closed(ledger.totals.span, ledger.now_ns);
        let ranges = Ranges { figures: &figures, tree_peaks: &tree.peak };
        // `--stacks` alone follows backward passes too, but only to label holders.
        let wants_phases = ledger.run.as_ref().is_some_and(|run| run.detail.phases);
        let named = marked.named.iter().filter(|phase| wants_phases && phase.count > 0);
        let phases = named.map(|phase| ranges.phase(phase)).collect();
        let steps = marked.steps.listed().map(|step| ranges.step(step)).collect();
        let outsiders = ledger.outsiders.seen.iter().filter(|(_, outsider)| outsider.gained_bytes > 0);
        let coverage = Coverage {
            lost_events: ledger.lost_events,
            unsupported: ledger.unsupported.iter().cloned().chain(phases::missing_steps(ledger)).collect(),
            omitted_processes: ledger.tree.started - processes.len() as u64,
            omitted_failed_allocations: ledger.failures.omitted,
            sources: ledger
                .sources
                .iter()
                .map(|(&name, state)| SourceState {
                    name,
                    active: state.has_worked,
                    reason: state.problem.clone(),
                })
                .collect(),
        };
        let processes = processes.into_iter().map(|process| {
            let (peak, last) = figures.of(Subject::Process, &process.gauges);
            let (name, script) = (process.program.name, process.program.script);
            Process {
                pid: process.pid,
                ppid: process.parent,
                part: None,
                name,
                script,
                running: process.ended_ns.is_none(),
                devices: process
                    .shares
                    .iter()
                    .filter(|share| {
                        share.charged_peak_bytes > 0
                            && (share.device != UNKNOWN_DEVICE || totals.has_unplaced_memory)
                    })
                    .map(|share| Share {
                        uuid: totals.devices[share.device].uuid.clone(),
                        allocations_peak_bytes: share.allocations_peak_bytes,
                        process_peak_bytes: share.charged_peak_bytes,
                    })
                    .collect(),
                peak,
                last,
            }
        });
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
            devices: devices(&totals, &figures),
            processes: processes.collect(),
            failed_allocations: failed_allocations.collect(),
            outsiders: outsiders
                .map(|(&pid, outsider)| Outsider {
                    pid,
                    name: outsider.name.clone(),
                    gained_bytes: outsider.gained_bytes,
                })
                .collect(),
            coverage,
        };
        report.findings = findings::find(&report, &totals, &marked.steps);
        report
    }
}

/// A job may have used a device only between two polls, and then only the device's own gauge has it.
fn bound_tree_by_its_devices(totals: &mut Totals) {
    let tree = &mut totals.tree.gauges[Metric::GpuDevice];
    for device in totals.devices.iter().filter(|device| device.scope.was_used()) {
        let card = &device.scope.gauges[Metric::GpuDevice];
        card.doubt.iter().for_each(|doubt| doubt.offer_to(&mut tree.doubt));
        tree.bytes = tree.bytes.or(card.bytes);
        card.peak.into_iter().for_each(|peak| tree.saw(peak));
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

fn devices(totals: &Totals, figures: &Figures<'_>) -> Vec<Device> {
    let is_shown = |(id, device): &(usize, &DeviceAccount)| match *id {
        UNKNOWN_DEVICE => totals.has_unplaced_memory,
        _ => !device.is_excluded && (device.listing.is_some() || device.scope.was_used()),
    };
    let mut devices: Vec<_> = totals
        .devices
        .iter()
        .enumerate()
        .filter(is_shown)
        .map(|(_, device)| {
            let (peak, last) = figures.of(Subject::Device, &device.scope.gauges);
            let (samples, listed) = (device.utilisation, device.listing.as_ref().map(|(_, listed)| listed));
            Device {
                uuid: device.uuid.clone(),
                host: None,
                index: listed.and_then(|listed| listed.index),
                vendor: device.listing.as_ref().map(|(vendor, _)| *vendor),
                shares_host_memory: listed.is_some_and(|listed| listed.shares_host_memory),
                name: listed.and_then(|listed| listed.name.clone()),
                total_bytes: device.memory.map(|memory| memory.total_bytes),
                reserved_bytes: device.memory.map(|memory| memory.reserved_bytes).filter(|&bytes| bytes > 0),
                used_bytes: device.memory.map(|memory| memory.used_bytes),
                free_bytes: device.memory.map(|memory| memory.free_bytes),
                utilisation: (samples.samples > 0).then(|| Utilisation {
                    mean_percent: samples.sum_percent as f64 / samples.samples as f64,
                    max_percent: samples.max_percent,
                }),
                peak,
                last,
                make_up: make_up(&device.scope, figures),
            }
        })
        .collect();
    devices.sort_by_key(|device| {
        (device.uuid.is_none(), device.vendor.is_none(), device.vendor, device.index.is_none(), device.index)
    });
    devices
}

fn make_up(scope: &Scope, figures: &Figures<'_>) -> Option<MakeUp> {
    let snapshot = scope.make_up.filter(|snapshot| snapshot.total_bytes() > 0)?;
    let others_bytes =
        snapshot.footprint_bytes - snapshot.torch.map_or(0, |(_, reserved_bytes)| reserved_bytes);
    let is_partial = |metric: Metric| {
        scope.gauges[metric].doubt.as_ref().is_some_and(|doubt| doubt.quality >= Quality::Partial)
    };
    let is_doubted = is_partial(Metric::GpuAllocations) || is_partial(Metric::GpuProcess);
    // Without the driver's figure there is no next part to merge into.
    let is_apart =
        (snapshot.is_footprint_whole && !is_partial(Metric::GpuAllocations)) || snapshot.rest_bytes.is_none();
    let is_missing_part =
        figures.0.lost_events > 0 || snapshot.rest_bytes.is_none() || (is_doubted && is_apart);
    Some(MakeUp {
        at_seconds: figures.seconds(snapshot.at_ns),
        quality: if is_missing_part { Quality::Partial } else { Quality::Sampled },
        total_bytes: snapshot.total_bytes(),
        tensors_bytes: snapshot.torch.map(|(tensors_bytes, _)| tensors_bytes),
        cache_bytes: snapshot.torch.map(|(tensors_bytes, reserved_bytes)| reserved_bytes - tensors_bytes),
        other_libraries_bytes: Some(others_bytes)
            .filter(|&bytes| is_apart && (snapshot.is_footprint_whole || bytes > 0)),
        context_and_rest_bytes: snapshot
            .rest_bytes
            .map(|rest_bytes| rest_bytes + if is_apart { 0 } else { others_bytes }),
    })
}
