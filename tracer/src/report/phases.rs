//! Describes phases, steps and the timeline.

use std::collections::BTreeMap;

use super::{
    figures::Figures,
    schema::{DeviceMemory, Peaks, Phase, Range, Sample, Step, StepSummary, Timeline, Utilisation},
};
use crate::{
    ledger::{
        Ledger,
        devices::Totals,
        gauge::Peak,
        phases, samples,
        steps::{self, Steps},
        timeline::{self, Track},
    },
    model::{
        figure::{Figure, Metric, Quality},
        units::seconds,
    },
};

/// A range's figures come from the same sources as the tree's, and so are as good as those.
pub struct Ranges<'a> {
    pub figures: &'a Figures<'a>,
    pub tree_peaks: &'a Peaks,
}

impl Ranges<'_> {
    fn known<T: Copy>(&self, values: [T; Metric::NESTED.len()]) -> BTreeMap<Metric, T> {
        Metric::NESTED
            .into_iter()
            .zip(values)
            .filter(|(metric, _)| self.tree_peaks[metric].bytes.is_some())
            .collect()
    }

    fn peaks(&self, peaks: phases::Peaks) -> Peaks {
        let figure = |(metric, peak): (Metric, Option<Peak>)| {
            let whole = &self.tree_peaks[&metric];
            // PyTorch's own peaks make the tree's exact without a probe on each tensor, but not a range's.
            let is_polled = metric <= Metric::TorchReserved && !self.figures.0.has_traced_tensors;
            let figure = Figure {
                quality: whole.quality.max(if is_polled { Quality::Sampled } else { Quality::Exact }),
                bytes: whole.bytes.map(|_| peak.map_or(0, |peak| peak.bytes)),
                at_seconds: whole.bytes.and(peak).and_then(|peak| Some(self.figures.seconds(peak.at_ns?))),
                ..Figure {
                    upper_bytes: None,
                    reason: whole.reason.clone().filter(|_| whole.bytes.is_none()),
                    ..*whole
                }
            };
            (metric, figure)
        };
        Metric::NESTED.into_iter().zip(peaks).map(figure).collect()
    }

    pub fn phase(&self, phase: &phases::Phase) -> Phase {
        let (percent, bytes) = (phase.utilisation_percent, phase.device_bytes);
        Phase {
            name: phase.name.clone(),
            count: phase.count,
            seconds: seconds(phase.total_ns),
            peak: self.peaks(phase.peaks),
            before: self.known(phase.before),
            after: self.known(phase.after),
            change: self.known(phase.change),
            utilisation: (percent.count > 0).then(|| Utilisation {
                mean_percent: percent.sum as f64 / percent.count as f64,
                max_percent: percent.max as u32,
            }),
            device_memory: (bytes.count > 0).then(|| DeviceMemory {
                mean_bytes: (bytes.sum / u128::from(bytes.count)) as u64,
                max_bytes: bytes.max,
            }),
        }
    }

    pub fn step(&self, step: &steps::Step) -> Step {
        Step {
            index: step.index,
            pid: step.pid,
            at_seconds: self.figures.seconds(step.ended_ns),
            seconds: seconds(step.ended_ns.saturating_sub(step.began_ns)),
            peak: self.peaks(step.peaks),
            after: self.known(step.after),
            tensors: step.tensors,
            new_peak: step.is_new_peak,
        }
    }
}

pub fn step_summary(steps: &Steps) -> Option<StepSummary> {
    let (highest, last) = (steps.highest.as_ref()?, steps.listed().next_back()?);
    let settled = steps.listed().nth(1).unwrap_or(last);
    Some(StepSummary {
        cut_on: steps.cut_on.clone()?,
        metric: highest.leading_metric(),
        count: steps.count,
        peak_bytes: highest.peak_bytes(),
        peak_step: highest.index,
        mean_bytes: (steps.sum_of_peaks_bytes / u128::from(steps.count)) as u64,
        minimum_bytes: steps.lowest_peak_bytes,
        final_bytes: last.peak_bytes(),
        growth_bytes: last.peak_bytes() as i64 - settled.peak_bytes() as i64,
    })
}

/// `extent` is when the run began, and the present.
pub fn timeline(
    timeline: &timeline::Timeline,
    (began_ns, now_ns): (u64, u64),
    tree_peaks: &Peaks,
) -> Timeline {
    let (from_ns, now_ns) = timeline.extent(now_ns);
    let mut described =
        Timeline { start_seconds: seconds(from_ns.saturating_sub(began_ns)), ..Timeline::default() };
    for metric in Metric::ALL.into_iter().filter(|metric| tree_peaks[metric].bytes.is_some()) {
        if let Some(series) = timeline.until(Track::Memory(metric), now_ns) {
            described.interval_seconds = seconds(series.bucket_ns);
            described.bytes.insert(metric, series.maxima);
        }
    }
    described.utilisation_percent =
        timeline.until(Track::Utilisation, now_ns).map(|series| series.maxima).unwrap_or_default();
    described
}

/// Says so if steps were to be cut at a range that never came.
pub fn missing_steps(ledger: &Ledger) -> Option<String> {
    let name = ledger.run.as_ref()?.detail.step_on.as_ref().filter(|_| ledger.phases.steps.count == 0)?;
    Some(format!(
        "no range named \"{name}\" ended, so there are no steps; --step-on takes a name from the table of phases"
    ))
}

/// The single ranges, with each phase's position among those that are listed.
pub fn drawn_ranges(marked: &phases::Phases, figures: &Figures<'_>) -> Vec<Range> {
    let listed: Vec<usize> = marked
        .named
        .iter()
        .scan(0, |count, phase| Some(std::mem::replace(count, *count + usize::from(phase.count > 0))))
        .collect();
    let mut drawn = marked.drawn.clone();
    drawn.sort_by_key(|range| (range.began_ns, std::cmp::Reverse(range.took_ns)));
    let describe = |range: phases::DrawnRange| Range {
        phase: listed[range.phase],
        pid: range.pid,
        thread: range.thread,
        at_seconds: figures.seconds(range.began_ns),
        seconds: seconds(range.took_ns),
    };
    drawn.into_iter().map(describe).collect()
}

pub fn samples(totals: &Totals, figures: &Figures<'_>) -> Vec<Sample> {
    let sampled = totals
        .timeline
        .samples
        .0
        .iter()
        .zip(&totals.devices)
        .filter(|(samples, device)| !samples.kept.is_empty() && !device.is_excluded);
    let most_used =
        sampled.rev().max_by_key(|(_, device)| device.scope.gauges[Metric::GpuProcess].peak_bytes());
    let describe = |sample: &samples::Sample| Sample {
        at_seconds: figures.seconds(sample.at_ns),
        used_bytes: sample.used_bytes,
        utilisation_percent: sample.utilisation_percent,
    };
    most_used.into_iter().flat_map(|(samples, _)| &samples.kept).map(describe).collect()
}
