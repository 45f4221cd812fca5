//! The fleet at one moment, as plain data for the exporter and the live view.

use std::{collections::BTreeMap, sync::Arc};

use super::{Fleet, Poll, workload::Workload};
use crate::{
    ledger::{Ledger, SourceState, devices::DeviceAccount, gauge::Gauge},
    model::{
        Pid,
        figure::{Metric, Quality},
        host::{Device, DeviceMemory, Source},
        units::seconds,
        workload::Identity,
    },
    report::{
        figures::{Figures, Subject},
        schema::Cause,
    },
};

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub devices: Vec<DeviceView>,
    /// The live ones in order of starting, and then the finished.
    pub workloads: Vec<WorkloadView>,
    pub sources: BTreeMap<Source, SourceState>,
    pub lost_events: u64,
    pub traced_processes: usize,
}

#[derive(Clone, Debug)]
pub struct DeviceView {
    pub device: Device,
    /// These two are none unless the driver's latest poll gave them.
    pub memory: Option<DeviceMemory>,
    pub utilisation_percent: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct WorkloadView {
    pub identity: Arc<Identity>,
    pub is_finished: bool,
    /// Its peaks may be too low: one of them is `partial`.
    pub is_partial: bool,
    pub started_unix_seconds: f64,
    pub gpus: Vec<GpuView>,
    /// Of its GPU processes and their descendants.
    pub host_rss: Option<Level>,
    pub failures: BTreeMap<Cause, u64>,
    pub oom_kills: u64,
    pub processes: Vec<ProcessView>,
}

/// A workload's use of one device. A metric that is unavailable is absent.
#[derive(Clone, Debug)]
pub struct GpuView {
    /// None where the device could not be told.
    pub uuid: Option<String>,
    pub index: Option<u32>,
    pub levels: BTreeMap<Metric, Level>,
}

#[derive(Clone, Copy, Debug)]
pub struct Level {
    pub bytes: u64,
    pub peak_bytes: u64,
    /// The maximum over the sliding window.
    pub recent_bytes: u64,
    /// The peak's, as a report would give it now.
    pub quality: Quality,
}

#[derive(Clone, Debug)]
pub struct ProcessView {
    pub pid: Pid,
    pub name: String,
    pub script: Option<String>,
    /// Over all its devices, and `host_rss`.
    pub levels: BTreeMap<Metric, Level>,
}

/// None if the figure is unavailable.
fn level(ledger: &Ledger, subject: Subject, metric: Metric, gauge: &Gauge) -> Option<Level> {
    let peak = Figures(ledger).peak(subject, metric, gauge);
    Some(Level {
        bytes: gauge.bytes.unwrap_or(0),
        peak_bytes: peak.bytes?,
        recent_bytes: gauge.recent_bytes(),
        quality: peak.quality,
    })
}

impl Snapshot {
    pub fn mark_down(&mut self, source: Source) {
        self.sources.entry(source).and_modify(|state| state.is_working = false);
    }

    /// Whether a source has given figures, though it may not be giving all of them now.
    pub fn has(&self, source: Source) -> bool {
        self.sources.get(&source).is_some_and(|state| state.has_worked)
    }
}

impl Fleet {
    pub fn snapshot(&self, host: &Ledger, now_ns: u64) -> Snapshot {
        let is_silent = |poll: &Poll| now_ns.saturating_sub(poll.at_ns) > self.settings.silence_ns;
        let device = |account: &DeviceAccount| {
            let (vendor, device) = account.listing.clone()?;
            let poll = self.polls.get(&vendor).filter(|poll| !is_silent(poll));
            let reading = poll.and_then(|poll| poll.readings.iter().find(|it| it.device == device.key));
            Some(DeviceView {
                device,
                memory: reading.and_then(|reading| reading.memory),
                utilisation_percent: reading.and_then(|reading| reading.utilisation_percent),
            })
        };
        let live = self.workloads.values().map(Workload::view);
        let all = live.chain(self.finished.iter().map(|finished| finished.view.clone()));
        let mut snapshot = Snapshot {
            devices: host.totals.devices.iter().filter_map(device).collect(),
            workloads: all.filter(|view| !view.gpus.is_empty() || !view.failures.is_empty()).collect(),
            sources: host.sources.clone(),
            lost_events: host.lost_events,
            traced_processes: host.tree.live.len(),
        };
        for (vendor, _) in self.polls.iter().filter(|(_, poll)| is_silent(poll)) {
            snapshot.mark_down(vendor.source());
        }
        if !self.unprobed.is_empty() {
            snapshot.mark_down(Source::AllocatorProbes);
        }
        snapshot
    }
}

impl Workload {
    pub(super) fn view(&self) -> WorkloadView {
        let ledger = &self.ledger;
        let (totals, live) = ledger.concluded_live();
        let gpu = |(id, device): (usize, &DeviceAccount)| {
            let levels = Metric::NESTED.into_iter().enumerate().filter_map(|(position, metric)| {
                let level = level(ledger, Subject::Device, metric, &device.scope.gauges[metric])?;
                let earlier_bytes = self
                    .maxima
                    .get(id)
                    .and_then(|maxima| maxima[position].front())
                    .map_or(0, |(_, bytes)| *bytes);
                Some((metric, Level { recent_bytes: level.recent_bytes.max(earlier_bytes), ..level }))
            });
            // Memory is on no known device only for the moment that it takes to find out.
            let is_used = if device.uuid.is_some() {
                device.scope.was_used()
            } else {
                totals.has_unplaced_memory || device.scope.usage.footprint_bytes > 0
            };
            let index = device.listing.as_ref().and_then(|(_, listed)| listed.index);
            is_used.then(|| GpuView { uuid: device.uuid.clone(), index, levels: levels.collect() })
        };
        let mut gpus: Vec<_> = totals.devices.iter().enumerate().filter_map(gpu).collect();
        let is_partial =
            gpus.iter().flat_map(|gpu| gpu.levels.values()).any(|level| level.quality == Quality::Partial);
        // "At least nothing" says nothing, and a graph would show it as zero.
        for gpu in &mut gpus {
            gpu.levels.retain(|_, level| level.quality != Quality::Partial || level.peak_bytes > 0);
        }
        let processes = live.into_iter().map(|process| {
            let known =
                |metric| Some((metric, level(ledger, Subject::Process, metric, &process.gauges[metric])?));
            let levels = Metric::NESTED.into_iter().chain([Metric::HostRss]).filter_map(known).collect();
            ProcessView {
                pid: process.pid,
                name: process.program.name.clone(),
                script: process.program.script.clone(),
                levels,
            }
        });
        let host_rss = level(ledger, Subject::Tree, Metric::HostRss, &totals.tree.gauges[Metric::HostRss]);
        WorkloadView {
            identity: self.identity.clone(),
            is_finished: false,
            is_partial: is_partial || ledger.is_missing_allocations(),
            started_unix_seconds: ledger.run.as_ref().map_or(0.0, |run| seconds(run.began_unix_ns)),
            gpus,
            host_rss: host_rss.map(|level| Level {
                bytes: if ledger.tree.live.is_empty() { 0 } else { level.bytes },
                ..level
            }),
            failures: self.failures.clone(),
            oom_kills: self.oom_kills,
            processes: processes.collect(),
        }
    }
}
