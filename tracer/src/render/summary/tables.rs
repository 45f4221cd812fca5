//! The summary's tables of peaks, devices, processes and failed allocations.

use std::cmp::Reverse;

use super::{Summary, busy, list, process_name, time};
use crate::{
    model::figure::{Figure, Metric},
    render::document::{Block, Column, Table, section},
    report::{
        frames::{describe_frame, own_frame},
        schema::{Held, Peaks, Process, shows_gpu_use},
    },
};

/// The JSON report has the rest.
const MOST_ROWS: usize = 10;

pub fn meaning(metric: Metric) -> &'static str {
    match metric {
        Metric::TorchAllocated => "live tensors",
        Metric::TorchReserved => "tensors and allocator cache",
        Metric::GpuAllocations => "all allocation calls",
        Metric::GpuProcess => "with contexts, as the driver counts",
        Metric::GpuDevice => "whole cards, with neighbours",
        Metric::GpuManaged => "managed, on device or host",
        Metric::HostPinned => "page-locked",
        Metric::HostRss => "sum of resident sets",
        Metric::HostPss => "shared pages counted once",
        Metric::HostUss => "private pages",
    }
}

impl Summary<'_> {
    /// Figures that are unavailable or zero take no row; the notes give the reasons that matter.
    pub fn peaks(&self) -> Option<Block> {
        let shown = self.report.tree.peak.iter().filter(|(_, figure)| figure.bytes > Some(0));
        let rows: Vec<_> = shown
            .map(|(metric, figure)| {
                let when = figure
                    .at_seconds
                    .map_or(if self.report.attached { "earlier" } else { "-" }.to_owned(), time);
                vec![
                    metric.name().to_owned(),
                    self.size(figure.bytes),
                    when,
                    self.quality(figure),
                    meaning(*metric).to_owned(),
                ]
            })
            .collect();
        let columns = vec![
            Column::text("Metric"),
            Column::number("Peak"),
            Column::number("At"),
            Column::text("Quality"),
            Column::text("Meaning"),
        ];
        (!rows.is_empty()).then_some(Block::Table(Table { columns, rows }))
    }

    fn quality(&self, figure: &Figure) -> String {
        let name = figure.quality.name();
        match (figure.upper_bytes, figure.error_bytes) {
            (Some(upper_bytes), _) => format!("{name}, at most {}", self.size(upper_bytes)),
            (_, Some(error_bytes)) => format!("{name} ±{}", self.size(error_bytes)),
            _ => name.to_owned(),
        }
    }

    /// Those of `metrics` that some row has a value for.
    fn metrics_in<'a>(metrics: &[Metric], rows: impl Iterator<Item = &'a Peaks> + Clone) -> Vec<Metric> {
        metrics
            .iter()
            .copied()
            .filter(|metric| rows.clone().any(|peaks| peaks[metric].bytes > Some(0)))
            .collect()
    }

    pub fn devices(&self) -> Vec<Block> {
        let used: Vec<_> = self.report.devices.iter().filter(|device| shows_gpu_use(&device.peak)).collect();
        let metrics = Self::metrics_in(&Metric::ALL[..5], used.iter().map(|device| &device.peak));
        let mut columns = vec![Column::text("Device")];
        columns.extend(metrics.iter().map(|metric| Column::number(metric.name())));
        columns.extend([Column::number("Capacity"), Column::number("Busy")]);
        let rows = used.iter().map(|device| {
            let peaks = metrics.iter().map(|metric| self.size(device.peak[metric].bytes));
            [device.label()]
                .into_iter()
                .chain(peaks)
                .chain([self.size(device.total_bytes), busy(device.utilisation)])
                .collect()
        });
        section("Peaks by device", columns, rows.collect(), usize::MAX)
    }

    pub fn process_metrics(&self) -> Vec<Metric> {
        let wanted = [
            Metric::TorchAllocated,
            Metric::GpuAllocations,
            Metric::GpuProcess,
            Metric::HostRss,
            Metric::HostPss,
        ];
        Self::metrics_in(&wanted, self.report.processes.iter().map(|process| &process.peak))
    }

    pub fn processes(&self) -> Vec<Block> {
        let mut processes: Vec<_> = self.report.processes.iter().collect();
        if processes.len() < 2 {
            return Vec::new();
        }
        let metrics = self.process_metrics();
        processes.sort_by_key(|process| Reverse(process_weight(process)));
        let mut columns = vec![Column::number("Pid"), Column::text("Process")];
        columns.extend(metrics.iter().map(|metric| Column::number(metric.name())));
        let rows = processes.iter().map(|process| {
            let peaks = metrics.iter().map(|metric| self.size(process.peak[metric].bytes));
            [process.pid.to_string(), process_name(process)].into_iter().chain(peaks).collect()
        });
        section("Peaks by process", columns, rows.collect(), MOST_ROWS)
    }

    pub fn failures(&self) -> Vec<Block> {
        let columns = vec![
            Column::number("At"),
            Column::number("Pid"),
            Column::number("Size"),
            Column::text("Device"),
            Column::text("Cause"),
            Column::number("Times"),
            Column::text("Where"),
        ];
        let failed = &self.report.failed_allocations;
        let rows = failed.iter().rev().map(|failed| {
            let cause = if failed.out_of_memory {
                failed.cause.name().to_owned()
            } else {
                format!("error {}", failed.error_code)
            };
            let frameless = if failed.in_backward { "(backward pass)" } else { &failed.call };
            let place = own_frame(&failed.stack).map_or(frameless.to_owned(), describe_frame);
            let device = self.device_label(failed.device.as_deref());
            vec![
                time(failed.at_seconds),
                failed.pid.to_string(),
                self.size(failed.bytes),
                device,
                cause,
                failed.count.to_string(),
                place,
            ]
        });
        let mut blocks = section("Failed allocations, latest first", columns, rows.collect(), MOST_ROWS);
        if let Some((last, held)) = self.report.last_refusal() {
            blocks.push(Block::Paragraph(self.held(held)));
            let frames: Vec<_> = last.stack.iter().take(MOST_ROWS).map(describe_frame).collect();
            if !frames.is_empty() {
                blocks.extend([Block::Heading("Its stack, innermost first".to_owned()), Block::List(frames)]);
            } else if last.in_backward {
                let why =
                    "It has no Python stack, since PyTorch runs the backward pass on threads of its own.";
                blocks.push(Block::Paragraph(why.to_owned()));
            }
        }
        blocks
    }

    fn held(&self, held: &Held) -> String {
        let own = self.parts([
            held.tensors_bytes,
            held.cache_bytes,
            held.other_libraries_bytes,
            held.context_and_rest_bytes,
        ]);
        let others = held.other_processes.iter().map(|other| {
            let whose = if other.in_job { "the job's " } else { "" };
            format!(
                "{whose}{} (pid {}) held {}",
                other.name.as_deref().unwrap_or("process"),
                other.pid,
                self.size(other.bytes)
            )
        });
        let mut facts = vec![format!("the process held {own}")];
        facts.extend(Some(list(others.collect())).filter(|others| !others.is_empty()));
        facts.extend(held.free_bytes.map(|bytes| format!("{} was free", self.size(bytes))));
        format!("When memory last ran out, {}.", facts.join("; "))
    }
}

/// Orders processes by their GPU memory, and then by their host memory.
pub fn process_weight(process: &Process) -> [Option<u64>; 3] {
    [Metric::GpuProcess, Metric::GpuAllocations, Metric::HostRss].map(|metric| process.peak[&metric].bytes)
}
