//! Chooses what the page's timeline shows, as data for `timeline.js`.

use serde_json::{Value, json};

use super::markup::chart_label;
use crate::{
    model::{figure::Metric, units::Unit},
    render::summary::meaning,
    report::schema::{Report, Timeline, shows_gpu_use},
};

/// Of each series and of ranges. It bounds the page's size.
const MOST_POINTS: usize = 16_384;

/// Outermost first, so that each area is painted over the one that holds it.
const GPU_METRICS: [Metric; 6] = [
    Metric::GpuManaged,
    Metric::GpuDevice,
    Metric::GpuProcess,
    Metric::GpuAllocations,
    Metric::TorchReserved,
    Metric::TorchAllocated,
];
const HOST_METRICS: [Metric; 3] = [Metric::HostPinned, Metric::HostRss, Metric::HostPss];

/// None if nothing was measured over time.
pub fn describe(report: &Report, unit: Unit) -> Option<Value> {
    let mut timeline = report.timeline.thinned(MOST_POINTS);
    let points =
        Some(timeline.intervals()).filter(|&points| points > 0 && timeline.interval_seconds > 0.0)?;
    let series = |metrics: &[Metric]| {
        let mut shown: Vec<_> =
            metrics.iter().copied().filter(|metric| timeline.bytes.contains_key(metric)).collect();
        shown.sort_by_key(|metric| is_line(*metric));
        Vec::from_iter(shown.into_iter().map(|metric| series(report, &timeline, unit, metric)))
    };
    let refusals = report.failed_allocations.iter().map(|failed| {
        let label = format!("{} refused {} to pid {}", failed.call, unit.format(failed.bytes), failed.pid);
        json!({"at_seconds": failed.at_seconds, "label": chart_label(&label)})
    });
    let kills = report.oom_kills.iter().map(|kill| {
        json!({"at_seconds": kill.at_seconds, "label": chart_label(&format!("killed {} (pid {})", kill.name, kill.pid))})
    });
    // One host's limit says nothing of a total over several.
    let host_limit_bytes = report.host.memory_limit_bytes.filter(|_| report.parts.is_empty());
    let busy = [&timeline.utilisation_percent].into_iter().filter(|values| !values.is_empty());
    let mut panels = vec![
        json!({
            "name": "gpu", "title": "GPU memory", "series": series(&GPU_METRICS),
            "limit": capacity(report, unit), "failures": Vec::from_iter(refusals),
        }),
        json!({
            "name": "host", "title": "Host memory", "series": series(&HOST_METRICS),
            "limit": host_limit_bytes.map(|bytes| limit(bytes, format!("cgroup limit {}", unit.format(bytes)))), "failures": Vec::from_iter(kills),
        }),
        json!({
            "name": "busy", "title": "GPU utilisation", "is_percent": true, "failures": [],
            "series": Vec::from_iter(busy.map(|values| json!({"label": "GPU utilisation", "colour": "busy", "values": values}))),
        }),
    ];
    panels.retain(|panel| panel["series"] != json!([]));
    // Of ranges that start together, the outer one takes the upper lane.
    timeline
        .ranges
        .sort_by(|a, b| a.at_seconds.total_cmp(&b.at_seconds).then(b.seconds.total_cmp(&a.seconds)));
    Some(json!({
        "start_seconds": timeline.start_seconds,
        "end_seconds": timeline.start_seconds + points as f64 * timeline.interval_seconds,
        "interval_seconds": timeline.interval_seconds,
        "panels": panels,
        "phases": Vec::from_iter(report.phases.iter().map(|phase| chart_label(&phase.name))),
        "range_count": report.range_count(),
        "ranges": timeline.ranges,
    }))
}

/// These do not nest with the others, or are polled too seldom to, so they are drawn over them.
fn is_line(metric: Metric) -> bool {
    matches!(metric, Metric::GpuDevice | Metric::GpuManaged | Metric::HostPinned | Metric::HostPss)
}

fn series(report: &Report, timeline: &Timeline, unit: Unit, metric: Metric) -> Value {
    let figure = &report.tree.peak[&metric];
    let peak = figure.bytes.map(|bytes| {
        let label = format!("{}, {}", unit.format(bytes), figure.quality.name());
        json!({"bytes": bytes, "at_seconds": figure.at_seconds, "label": label})
    });
    json!({
        "label": meaning(metric), "colour": metric.name(), "is_line": is_line(metric), "peak": peak,
        "values": timeline.bytes[&metric], "first_read_seconds": timeline.seconds_at(timeline.unread_intervals(metric)),
    })
}

fn limit(bytes: u64, label: String) -> Value {
    json!({"bytes": bytes, "label": label})
}

/// What can be allocated on the devices that the job used, if all of them are known.
fn capacity(report: &Report, unit: Unit) -> Option<Value> {
    let used: Vec<_> = report.devices.iter().filter(|device| shows_gpu_use(&device.peak)).collect();
    let total_bytes: u64 = used.iter().map(|device| device.total_bytes).sum::<Option<_>>()?;
    let kept_bytes: u64 = used.iter().filter_map(|device| device.reserved_bytes).sum();
    let mut label = match used.len() {
        0 => return None,
        1 => format!("capacity {}", unit.format(total_bytes)),
        count => format!("capacity of {count} devices {}", unit.format(total_bytes)),
    };
    if kept_bytes > 0 {
        label += &format!(", less the driver's {}", unit.format(kept_bytes));
    }
    Some(limit(total_bytes.saturating_sub(kept_bytes), label))
}
