//! The fleet at one moment, as plain data for the exporter and the live view.

use std::{collections::BTreeMap, sync::Arc};

use super::{Fleet, workload::Workload};
use crate::{
    ledger::{Ledger, SourceState, devices::DeviceAccount, gauge::Gauge},
    model::{
        Pid,
        figure::Metric,
        host::{Device, DeviceMemory, Source, Vendor},
        units::seconds,
        workload::Identity,
    },
    report::schema::Cause,
};

pub const PER_DEVICE: [Metric; 4] =
    [Metric::TorchAllocated, Metric::TorchReserved, Metric::GpuAllocations, Metric::GpuProcess];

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
    pub vendor: Vendor,
    pub device: Device,
    pub memory: Option<DeviceMemory>,
    pub utilisation_percent: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct WorkloadView {
    pub identity: Arc<Identity>,
    pub is_finished: bool,
    /// Its peaks may be too low: it was found running, or events were lost.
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
}

#[derive(Clone, Debug)]
pub struct ProcessView {
    pub pid: Pid,
    pub name: String,
    pub script: Option<String>,
    /// Over all its devices, and `host_rss`.
    pub levels: BTreeMap<Metric, Level>,
}

fn level(gauge: &Gauge) -> Level {
    Level {
        bytes: gauge.bytes.unwrap_or(0),
        peak_bytes: gauge.peak_bytes(),
        recent_bytes: gauge.recent_bytes(),
    }
}

impl Fleet {
    pub fn snapshot(&self, host: &Ledger) -> Snapshot {
        let device = |account: &DeviceAccount| {
            let (vendor, device) = account.listing.clone()?;
            Some(DeviceView {
                vendor,
                device,
                memory: account.memory,
                utilisation_percent: account.utilisation.last_percent,
            })
        };
        let live = self.workloads.values().map(|workload| workload.view(host));
        let all = live.chain(self.finished.iter().map(|(_, view)| view.clone()));
        Snapshot {
            devices: host.totals.devices.iter().filter_map(device).collect(),
            workloads: all.filter(|view| !view.gpus.is_empty() || !view.failures.is_empty()).collect(),
            sources: host.sources.clone(),
            lost_events: host.lost_events,
            traced_processes: host.tree.live.len(),
        }
    }
}

impl Workload {
    pub(super) fn view(&self, host: &Ledger) -> WorkloadView {
        let ledger = &self.ledger;
        let is_known = |metric: Metric, gauge: &Gauge| match metric {
            Metric::GpuAllocations => host.is_active(Source::AllocatorProbes),
            Metric::GpuProcess => Vendor::ALL.iter().any(|vendor| host.is_active(vendor.source())),
            Metric::TorchReserved if ledger.has_pooled_torch => false,
            _ => gauge.peak_bytes() > 0,
        };
        let gpu = |(id, device): (usize, &DeviceAccount)| {
            let levels = PER_DEVICE.into_iter().enumerate().filter_map(|(position, metric)| {
                let gauge = Some(&device.scope.gauges[metric]).filter(|gauge| is_known(metric, gauge))?;
                let earlier_bytes = self
                    .maxima
                    .get(id)
                    .and_then(|maxima| maxima[position].front())
                    .map_or(0, |(_, bytes)| *bytes);
                Some((
                    metric,
                    Level { recent_bytes: gauge.recent_bytes().max(earlier_bytes), ..level(gauge) },
                ))
            });
            // Memory is on no known device only for the moment that it takes to find out.
            let is_used = if device.uuid.is_some() {
                device.scope.was_used()
            } else {
                ledger.totals.has_unplaced_memory || device.scope.usage.footprint_bytes > 0
            };
            let index = device.listing.as_ref().and_then(|(_, listed)| listed.index);
            is_used.then(|| GpuView { uuid: device.uuid.clone(), index, levels: levels.collect() })
        };
        let mut live: Vec<_> = ledger.tree.live.values().map(|live| &live.process).collect();
        live.sort_by_key(|process| process.serial);
        let processes = live.into_iter().map(|process| {
            let known = PER_DEVICE
                .into_iter()
                .chain([Metric::HostRss])
                .filter(|&metric| is_known(metric, &process.gauges[metric]));
            let levels = known.map(|metric| (metric, level(&process.gauges[metric]))).collect();
            ProcessView {
                pid: process.pid,
                name: process.program.name.clone(),
                script: process.program.script.clone(),
                levels,
            }
        });
        let host_rss = &ledger.totals.tree.gauges[Metric::HostRss];
        WorkloadView {
            identity: self.identity.clone(),
            is_finished: false,
            is_partial: ledger.is_missing_allocations(),
            started_unix_seconds: ledger.run.as_ref().map_or(0.0, |run| seconds(run.began_unix_ns)),
            gpus: ledger.totals.devices.iter().enumerate().filter_map(gpu).collect(),
            host_rss: host_rss.peak.map(|_| Level {
                bytes: if ledger.tree.live.is_empty() { 0 } else { level(host_rss).bytes },
                ..level(host_rss)
            }),
            failures: self.failures.clone(),
            oom_kills: self.oom_kills,
            processes: processes.collect(),
        }
    }
}
