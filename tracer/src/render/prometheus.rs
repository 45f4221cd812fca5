//! The fleet in Prometheus's text format.

use std::{
    collections::HashSet,
    fmt::{Display, Write},
};

use crate::{
    fleet::snapshot::{Level, Snapshot, WorkloadView},
    model::{
        figure::Metric,
        host::{DeviceMemory, Source},
    },
    report::schema::Cause,
};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
/// No name that a scheduler gives is longer.
const MAX_LABEL_CHARACTERS: usize = 253;

/// The daemon's own state and cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Health {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
    pub open_descriptors: u64,
    pub started_unix_seconds: f64,
    pub probed_files: u64,
    pub history_bytes: u64,
    pub history_errors: u64,
    pub window_seconds: f64,
}

struct Page(String);

impl Page {
    fn family<L: Display, V: Display>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (L, V)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value) in series {
            let _ = writeln!(self.0, "{name}{{{labels}}} {value}");
        }
    }
}

/// Those with no value are left out.
fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, Option<&'a str>)>) -> String {
    let label = |(name, value): (&str, Option<&str>)| {
        let value = format!("{:.MAX_LABEL_CHARACTERS$}", super::printable(value?));
        Some(format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"")))
    };
    pairs.into_iter().filter_map(label).collect::<Vec<_>>().join(",")
}

fn gpu_labels(uuid: Option<&str>, index: Option<u32>) -> String {
    labels([("gpu", index.map(|index| index.to_string()).as_deref()), ("uuid", uuid.or(Some("unknown")))])
}

fn meaning(metric: Metric) -> &'static str {
    match metric {
        Metric::TorchAllocated => "Memory in PyTorch's live tensors",
        Metric::TorchReserved => "Memory in PyTorch's tensors and its cache",
        Metric::GpuAllocations => "Device memory held through allocation calls",
        _ => "Device memory that the driver charges, contexts included",
    }
}

pub fn render(snapshot: &Snapshot, health: &Health) -> String {
    let mut page = Page(String::new());
    workloads(&mut page, snapshot);
    devices(&mut page, snapshot);
    own_state(&mut page, snapshot, health);
    page.0
}

fn workloads(page: &mut Page, snapshot: &Snapshot) {
    let labelled = snapshot.workloads.iter().map(|workload| {
        let identity = &workload.identity;
        let fixed = [("kind", Some(identity.kind.name())), ("workload", Some(&*identity.id))];
        let names = [
            ("name", &identity.name),
            ("namespace", &identity.namespace),
            ("pod", &identity.pod),
            ("user", &identity.user),
        ];
        (labels(fixed.into_iter().chain(names.map(|(name, value)| (name, value.as_deref())))), workload)
    });
    // Names that differ only in what is cut or escaped must not repeat a series.
    let mut seen = HashSet::new();
    let labelled: Vec<_> = labelled.filter(|(labels, _)| seen.insert(labels.clone())).collect();
    let gpus = labelled.iter().flat_map(|(own, workload)| {
        workload
            .gpus
            .iter()
            .map(move |gpu| (format!("{own},{}", gpu_labels(gpu.uuid.as_deref(), gpu.index)), gpu))
    });
    let gpus: Vec<_> = gpus.collect();
    type Read = fn(&Level) -> u64;
    let forms: [(&str, &str, Read); 3] = [
        ("", "now", |level| level.bytes),
        ("_peak", "at its highest since the workload was first seen", |level| level.peak_bytes),
        ("_window_max", "at its highest within the sliding window", |level| level.recent_bytes),
    ];
    for (metric, (suffix, when, read)) in
        Metric::NESTED.into_iter().flat_map(|metric| forms.map(|form| (metric, form)))
    {
        let series = gpus.iter().filter_map(|(labels, gpu)| Some((labels, read(gpu.levels.get(&metric)?))));
        page.family(
            &format!("gputrace_{}{suffix}_bytes", metric.name()),
            &format!("{}, {when}.", meaning(metric)),
            series,
        );
    }
    let qualities = gpus.iter().flat_map(|(labels, gpu)| {
        gpu.levels.iter().map(move |(metric, level)| {
            (format!("{labels},metric=\"{}\",quality=\"{}\"", metric.name(), level.quality.name()), 1)
        })
    });
    page.family(
        "gputrace_quality_info",
        "How far a metric can be trusted: exact, approximate, sampled or partial.",
        qualities,
    );
    for (suffix, when, read) in &forms[..2] {
        let series = labelled
            .iter()
            .filter_map(|(labels, workload)| Some((labels, read(workload.host_rss.as_ref()?))));
        page.family(
            &format!("gputrace_host_rss{suffix}_bytes"),
            &format!("Sampled resident memory of the GPU processes and their descendants, {when}."),
            series,
        );
    }
    // Only probes see failures and kills, and without them zero would be a guess.
    let seen_by = |source| labelled.iter().filter(move |_| snapshot.has(source));
    // Every cause starts at zero, or `increase` would miss a workload's first failure.
    let failures = seen_by(Source::AllocatorProbes).flat_map(|(labels, workload)| {
        Cause::ALL.map(|cause| {
            (
                format!("{labels},cause=\"{}\"", cause.name()),
                workload.failures.get(&cause).copied().unwrap_or(0),
            )
        })
    });
    page.family("gputrace_failed_allocations_total", "Allocations refused for want of memory.", failures);
    let each = |read: fn(&WorkloadView) -> f64| {
        labelled.iter().map(move |(labels, workload)| (labels, read(workload)))
    };
    page.family(
        "gputrace_oom_kills_total",
        "Processes that the kernel killed for want of host memory.",
        seen_by(Source::ProcessProbes).map(|(labels, workload)| (labels, workload.oom_kills)),
    );
    page.family(
        "gputrace_workload_running",
        "0 once the workload has finished.",
        each(|workload| (!workload.is_finished).into()),
    );
    page.family(
        "gputrace_workload_partial",
        "1 if something is known to be missing from a peak, as when it was found running.",
        each(|workload| workload.is_partial.into()),
    );
    page.family(
        "gputrace_workload_start_time_seconds",
        "When it was first seen.",
        each(|workload| workload.started_unix_seconds),
    );
}

fn devices(page: &mut Page, snapshot: &Snapshot) {
    let labelled: Vec<_> = snapshot
        .devices
        .iter()
        .map(|view| (gpu_labels(Some(&view.device.uuid), view.device.index), view))
        .collect();
    let models = labelled.iter().map(|(own, view)| {
        (format!("{own},{}", labels([("model", view.device.name.as_deref().or(Some("unknown")))])), 1)
    });
    page.family("gputrace_device_info", "A device and its model.", models);
    type Read = fn(DeviceMemory) -> u64;
    let sizes: [(&str, &str, Read); 4] = [
        ("total", "A device's capacity.", |memory| memory.total_bytes),
        ("reserved", "What its driver keeps for itself.", |memory| memory.reserved_bytes),
        ("used", "What all processes hold on it.", |memory| memory.used_bytes),
        ("free", "What is left on it.", |memory| memory.free_bytes),
    ];
    for (name, help, read) in sizes {
        page.family(
            &format!("gputrace_device_memory_{name}_bytes"),
            help,
            labelled.iter().filter_map(|(labels, view)| Some((labels, read(view.memory?)))),
        );
    }
    let busy = labelled
        .iter()
        .filter_map(|(labels, view)| Some((labels, f64::from(view.utilisation_percent?) / 100.0)));
    page.family("gputrace_device_utilization_ratio", "The share of time in which any kernel ran.", busy);
}

fn own_state(page: &mut Page, snapshot: &Snapshot, health: &Health) {
    page.family(
        "gputrace_build_info",
        "The daemon's version.",
        [(labels([("version", Some(env!("CARGO_PKG_VERSION")))]), 1)],
    );
    let sources = snapshot
        .sources
        .iter()
        .map(|(source, state)| (labels([("source", Some(source.name()))]), u8::from(state.is_working)));
    page.family("gputrace_source_up", "Whether a source of figures is working.", sources);
    let values = [
        ("gputrace_window_seconds", "The span of the sliding window.", health.window_seconds),
        (
            "gputrace_lost_events_total",
            "Kernel events that could not be recorded.",
            snapshot.lost_events as f64,
        ),
        (
            "gputrace_traced_processes",
            "GPU processes and their descendants.",
            snapshot.traced_processes as f64,
        ),
        (
            "gputrace_probed_files",
            "Libraries that carry probes for all processes.",
            health.probed_files as f64,
        ),
        ("gputrace_history_bytes", "The history's size on disk.", health.history_bytes as f64),
        (
            "gputrace_history_errors_total",
            "Summaries and recordings that could not be written.",
            health.history_errors as f64,
        ),
        ("process_cpu_seconds_total", "The daemon's own CPU time.", health.cpu_seconds),
        ("process_resident_memory_bytes", "The daemon's own resident memory.", health.resident_bytes as f64),
        ("process_open_fds", "The daemon's own open descriptors.", health.open_descriptors as f64),
        ("process_start_time_seconds", "When the daemon started.", health.started_unix_seconds),
    ];
    values.into_iter().for_each(|(name, help, value)| page.family(name, help, [("", value)]));
}
