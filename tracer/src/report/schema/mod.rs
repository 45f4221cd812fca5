//! The report, exactly as it is written to JSON. Names here are a promise to users' programs.

mod causes;
mod detail;
mod gate;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{
    Pid,
    figure::{Figure, Metric, Quality},
    host::{CgroupMemory, Host, Source, Vendor},
};

pub use causes::*;
pub use detail::*;
pub use gate::*;

/// Raised only by a change that would break a reader. New fields may appear at any time.
pub const FORMAT: u32 = 1;

pub type Peaks = BTreeMap<Metric, Figure>;

/// Bytes held as tracing ended; null where unknown.
pub type Levels = BTreeMap<Metric, Option<u64>>;

/// How much memory one job used.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Report {
    pub format: u32,
    /// How long the job was traced.
    pub seconds: f64,
    /// The command's status, or 128 plus its signal; null when attached.
    pub exit_code: Option<u8>,
    /// The job was running before tracing began.
    pub attached: bool,
    /// When tracing began, in seconds since 1970.
    pub unix_seconds: f64,
    /// As the job's launcher numbers it.
    pub rank: Option<u32>,
    /// For a job that the daemon found by itself.
    pub workload: Option<crate::model::workload::Identity>,
    /// The recording stops before the run did.
    pub cut_short: bool,
    /// What the peaks were narrowed to, if anything.
    pub window: Option<Window>,
    pub budgets: Vec<BudgetCheck>,
    /// For a report made of several recordings, each one's own peaks.
    pub parts: Vec<Part>,
    pub findings: Vec<Finding>,
    pub host: Host,
    pub tree: Tree,
    /// Every device of the host, whether the job used it or not.
    pub devices: Vec<Device>,
    pub cgroup: Option<CgroupMemory>,
    /// In order of starting.
    pub processes: Vec<Process>,
    pub failed_allocations: Vec<FailedAllocation>,
    pub oom_kills: Vec<OomKill>,
    pub fragmentation: Vec<Fragmentation>,
    /// With `--stacks`: the peak that `holders` add up to.
    pub holders_peak: Option<HoldersPeak>,
    /// Largest first.
    pub holders: Vec<Holder>,
    /// What each process still held as its own code ended.
    pub holders_at_end: Vec<Holder>,
    /// At the peak of `gpu_allocations`, with native stacks.
    pub allocation_holders: Vec<Holder>,
    /// With `--phases`, in order of first appearance.
    pub phases: Vec<Phase>,
    /// The first 1,000 and the last 9,000.
    pub steps: Vec<Step>,
    pub step_summary: Option<StepSummary>,
    pub timeline: Timeline,
    /// Processes outside the tree whose GPU memory grew while it was traced. The daemon lists none.
    pub outsiders: Vec<Outsider>,
    pub coverage: Coverage,
}

/// The whole job. A peak is the largest total at one moment, never a sum of peaks.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Tree {
    /// The process at the top; null for a cgroup.
    pub pid: Option<Pid>,
    pub peak: Peaks,
    pub last: Levels,
    pub make_up: Option<MakeUp>,
    /// Forked workers share so much that `host_pss` says more than `host_rss`.
    pub rss_misleads: bool,
}

/// GPU memory at one moment, the nearest to the peak at which every part was known. The parts add
/// up to the total. A part that cannot be told apart is null, and is counted in the next.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct MakeUp {
    pub at_seconds: f64,
    pub quality: Quality,
    pub total_bytes: u64,
    pub tensors_bytes: Option<u64>,
    /// Held by PyTorch's allocator, but not by a tensor.
    pub cache_bytes: Option<u64>,
    /// Taken through allocation calls by anything but PyTorch's allocator.
    pub other_libraries_bytes: Option<u64>,
    /// What the driver charges beyond that; null, and left out of the total, if it did not say.
    pub context_and_rest_bytes: Option<u64>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Device {
    /// Null for the entry that holds memory whose device could not be told.
    pub uuid: Option<String>,
    /// Its host's name, in a report of several hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// As the vendor's tools number it, which need not be as the job does.
    pub index: Option<u32>,
    /// Null unless a driver lists it.
    pub vendor: Option<Vendor>,
    /// Its memory is the host's RAM, so its figures and the host's may overlap.
    pub shares_host_memory: bool,
    pub name: Option<String>,
    pub total_bytes: Option<u64>,
    /// Kept by the driver for itself. Where that is null, any reserve is part of `used_bytes`.
    pub reserved_bytes: Option<u64>,
    /// By every process, as tracing ended.
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub utilisation: Option<Utilisation>,
    pub peak: Peaks,
    pub last: Levels,
    pub make_up: Option<MakeUp>,
}

/// The share of time in which any process's kernel ran.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Utilisation {
    pub mean_percent: f64,
    pub max_percent: u32,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Process {
    pub pid: Pid,
    pub ppid: Pid,
    /// Its position in `parts`, where there are any.
    pub part: Option<usize>,
    pub name: String,
    /// The script or module that Python runs. No other argument is kept.
    pub script: Option<String>,
    /// It had not ended when tracing did.
    pub running: bool,
    pub devices: Vec<Share>,
    pub peak: Peaks,
    pub last: Levels,
}

/// One process's peaks on one device.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Share {
    pub uuid: Option<String>,
    /// What it is known to have taken through allocation calls.
    pub allocations_peak_bytes: u64,
    /// With its context.
    pub process_peak_bytes: u64,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Outsider {
    pub pid: Pid,
    pub name: Option<String>,
    pub gained_bytes: u64,
}

/// What could be seen.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Coverage {
    pub lost_events: u64,
    /// Small processes left out of `processes`, though not out of the tree's figures.
    pub omitted_processes: u64,
    pub omitted_failed_allocations: u64,
    pub sources: Vec<SourceState>,
    /// Why some stacks or phases are missing.
    pub unsupported: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct SourceState {
    pub name: Source,
    /// It gave figures, for at least part of the run.
    pub active: bool,
    /// What went wrong, if anything did.
    pub reason: Option<String>,
}

impl Tree {
    /// The one that says best how much host memory the job took.
    pub fn host_metric(&self) -> Metric {
        if self.rss_misleads { Metric::HostPss } else { Metric::HostRss }
    }
}

impl MakeUp {
    /// From the tensors outwards.
    pub fn parts_bytes(&self) -> [Option<u64>; 4] {
        [self.tensors_bytes, self.cache_bytes, self.other_libraries_bytes, self.context_and_rest_bytes]
    }
}

impl Device {
    /// What processes can have between them.
    pub fn usable_bytes(&self) -> Option<u64> {
        Some(self.total_bytes?.saturating_sub(self.reserved_bytes.unwrap_or(0)))
    }

    pub fn label(&self) -> String {
        let label = match (self.index, &self.uuid) {
            (Some(index), _) => match self.vendor {
                Some(Vendor::Amd) => format!("AMD GPU {index}"),
                Some(Vendor::Intel) => format!("Intel GPU {index}"),
                _ => format!("GPU {index}"),
            },
            (None, Some(uuid)) => uuid.clone(),
            (None, None) => "unknown device".to_owned(),
        };
        self.host.iter().fold(label, |label, host| format!("{label} of {host}"))
    }
}

impl Report {
    /// Refuses a report that lacks a figure which every real one has.
    pub fn from_json(json: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let not_ours = |error| {
            anyhow::anyhow!(
                "it is neither a recording nor a whole JSON report ({error}); make one with `-o run.gputrace`"
            )
        };
        let Version { format } = serde_json::from_str(json).map_err(not_ours)?;
        anyhow::ensure!(
            format <= FORMAT,
            "it is in format {format}, and this gputrace reads up to {FORMAT}; use a newer gputrace"
        );
        let report: Self = serde_json::from_str(json).map_err(not_ours)?;
        let has = |peaks: &Peaks, wanted: fn(Metric) -> bool| {
            Metric::ALL.into_iter().all(|metric| !wanted(metric) || peaks.contains_key(&metric))
        };
        let is_whole = report
            .parts
            .iter()
            .map(|part| &part.peak)
            .chain([&report.tree.peak])
            .all(|peaks| has(peaks, |_| true))
            && report.devices.iter().all(|device| has(&device.peak, Metric::is_per_device))
            && report
                .processes
                .iter()
                .all(|process| has(&process.peak, |metric| metric != Metric::GpuDevice))
            && report
                .phases
                .iter()
                .map(|phase| &phase.peak)
                .chain(report.steps.iter().map(|step| &step.peak))
                .all(|peaks| has(peaks, |metric| metric < Metric::GpuDevice));
        anyhow::ensure!(is_whole, "some of its metrics are missing; use the report as gputrace wrote it");
        Ok(report)
    }

    /// Tensors, or for a job without them the driver's allocations.
    pub fn leading_metric(&self) -> Metric {
        if self.tree.peak[&Metric::TorchAllocated].bytes.is_some() {
            Metric::TorchAllocated
        } else {
            Metric::GpuAllocations
        }
    }

    /// The last time that a device ran out of memory, which is the one that a job dies of.
    pub fn last_refusal(&self) -> Option<(&FailedAllocation, &Held)> {
        self.failed_allocations.iter().rev().find_map(|failed| Some((failed, failed.held.as_ref()?)))
    }

    /// How many ranges were marked, of which the timeline may hold only some.
    pub fn range_count(&self) -> u64 {
        self.phases.iter().map(|phase| phase.count).fold(0, u64::saturating_add)
    }

    pub fn process(&self, pid: Pid) -> Option<&Process> {
        self.processes.iter().find(|process| process.pid == pid)
    }

    pub fn device(&self, uuid: Option<&str>) -> Option<&Device> {
        self.devices.iter().find(|device| device.uuid.as_deref() == uuid)
    }
}

/// Whether the job held any GPU memory in the thing that these are the peaks of.
pub fn shows_gpu_use(peaks: &Peaks) -> bool {
    peaks.iter().any(|(metric, figure)| {
        metric.is_per_device() && *metric != Metric::GpuDevice && figure.bytes > Some(0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/report.schema.json");
        let schema = serde_json::to_string_pretty(&schemars::schema_for!(Report)).unwrap() + "\n";
        if std::env::var_os("UPDATE_EXPECTED").is_some() {
            std::fs::write(path, &schema).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == schema,
            "run this test with UPDATE_EXPECTED=1, and review the change"
        );
    }
}
