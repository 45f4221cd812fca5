//! The objects that optimum-benchmark and the transformers benchmark make of their own readings.

use serde::Serialize;

use crate::{
    model::figure::{Metric, Quality},
    report::schema::{Report, shows_gpu_use},
};

const MB_BYTES: f64 = 1e6;
const GIB_BYTES: f64 = (1 << 30) as f64;

/// optimum-benchmark passes every key to a constructor, so none can be added.
#[derive(Serialize)]
pub struct Memory {
    unit: &'static str,
    max_ram: Option<f64>,
    max_global_vram: Option<f64>,
    max_process_vram: Option<f64>,
    max_reserved: Option<f64>,
    max_allocated: Option<f64>,
}

pub fn optimum(report: &Report) -> Memory {
    let megabytes = |metric: Metric| {
        let figure = &report.tree.peak[&metric];
        // There is nowhere to say that a figure is partial. The upper bound is the sum of the
        // processes' and devices' own peaks, which is what the harness itself would give.
        let is_whole = figure.quality < Quality::Partial && !report.cut_short;
        figure.upper_bytes.or(figure.bytes).filter(|_| is_whole).map(|bytes| bytes as f64 / MB_BYTES)
    };
    Memory {
        unit: "MB",
        max_ram: megabytes(report.tree.host_metric()),
        max_global_vram: megabytes(Metric::GpuDevice),
        max_process_vram: megabytes(Metric::GpuProcess),
        max_reserved: megabytes(Metric::TorchReserved),
        max_allocated: megabytes(Metric::TorchAllocated),
    }
}

#[derive(Serialize)]
pub struct GpuRawMetrics {
    utilization: Vec<u32>,
    memory_used: Vec<f64>,
    timestamps: Vec<f64>,
    /// Zero without samples, as the harness has it.
    timestamp_0: f64,
    monitoring_status: Status,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Success,
    Failed,
    NoGpusAvailable,
    NoSamplesCollected,
}

pub fn transformers(report: &Report) -> GpuRawMetrics {
    let samples = &report.timeline.samples;
    let first_seconds = samples.first().map(|first| first.at_seconds);
    GpuRawMetrics {
        utilization: samples.iter().map(|sample| sample.utilisation_percent).collect(),
        memory_used: samples.iter().map(|sample| sample.used_bytes as f64 / GIB_BYTES).collect(),
        timestamps: samples.iter().map(|sample| sample.at_seconds - first_seconds.unwrap_or(0.0)).collect(),
        timestamp_0: first_seconds.map_or(0.0, |seconds| report.unix_seconds + seconds),
        monitoring_status: status(report),
    }
}

fn status(report: &Report) -> Status {
    let has_driver = report.devices.iter().any(|device| device.vendor.is_some());
    let is_partial = report.cut_short || report.tree.peak[&Metric::GpuDevice].quality == Quality::Partial;
    if is_partial || (!has_driver && shows_gpu_use(&report.tree.peak)) {
        Status::Failed
    } else if !has_driver {
        Status::NoGpusAvailable
    } else if report.timeline.samples.is_empty() {
        Status::NoSamplesCollected
    } else {
        Status::Success
    }
}
