//! What changed between two runs: by metric, by phase and by source line.

use std::{cmp::Reverse, collections::BTreeMap, str::FromStr};

use serde::Serialize;

use super::{
    frames::own_frame,
    schema::{Peaks, Report},
};
use crate::model::figure::{Metric, Quality};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub name: String,
    /// Null where that run has no such figure.
    pub old_bytes: Option<u64>,
    pub new_bytes: Option<u64>,
    /// The worse of the two.
    pub quality: Quality,
}

impl Change {
    pub fn bytes(&self) -> i64 {
        self.new_bytes.unwrap_or(0).wrapping_sub(self.old_bytes.unwrap_or(0)) as i64
    }

    /// Infinite for a rise from nothing.
    pub fn percent(&self) -> Option<f64> {
        let (old_bytes, new_bytes) = (self.old_bytes? as f64, self.new_bytes? as f64);
        Some(if old_bytes == new_bytes { 0.0 } else { 100.0 * (new_bytes - old_bytes) / old_bytes })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diff {
    pub metrics: Vec<Change>,
    /// Only those that changed, the largest change first.
    pub phases: Vec<Change>,
    pub lines: Vec<Change>,
    /// Why the comparison fails; empty if it passes.
    pub failures: Vec<String>,
}

/// How much a metric, or any that can be trusted, may rise.
#[derive(Clone, Debug, PartialEq)]
pub struct Threshold {
    metric: Option<Metric>,
    percent: f64,
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (metric, percent) =
            text.split_once('=').map_or((None, text), |(metric, percent)| (Some(metric), percent));
        let percent = percent
            .trim()
            .trim_end_matches('%')
            .trim()
            .parse()
            .ok()
            .filter(|percent: &f64| (0.0..f64::MAX).contains(percent));
        let percent = percent.ok_or("expected a percentage, such as 5% or gpu_allocations=2.5%")?;
        Ok(Self { metric: metric.map(str::parse).transpose()?, percent })
    }
}

impl Diff {
    pub fn new(old: &Report, new: &Report, thresholds: &[Threshold], allows_sampled: bool) -> Self {
        let metrics = Metric::ALL.map(|metric| {
            (metric, change(metric.name(), Some(&old.tree.peak), Some(&new.tree.peak), metric))
        });
        let failures =
            thresholds.iter().flat_map(|threshold| threshold.failures(old, &metrics, allows_sampled));
        Self {
            failures: failures.collect(),
            metrics: metrics
                .into_iter()
                .map(|(_, change)| change)
                .filter(|change| change.old_bytes.max(change.new_bytes) > Some(0))
                .collect(),
            phases: largest_first(phases(old, new)),
            lines: largest_first(lines(old, new)),
        }
    }
}

impl Threshold {
    fn failures(&self, old: &Report, changes: &[(Metric, Change)], allows_sampled: bool) -> Vec<String> {
        let worst_allowed = if allows_sampled { Quality::Sampled } else { Quality::Approximate };
        // The card's total moves with its neighbours, and the sharing of pages with the moment sampled.
        let is_judged = |metric: Metric| match self.metric {
            Some(named) => metric == named,
            None => {
                old.tree.peak[&metric].quality <= worst_allowed
                    && !matches!(metric, Metric::GpuDevice | Metric::HostPss | Metric::HostUss)
            }
        };
        let judged: Vec<_> =
            changes.iter().filter(|(metric, _)| is_judged(*metric)).map(|(_, change)| change).collect();
        if judged.is_empty() {
            return vec!["the old run has no figure good enough to compare; record it with sudo, or pass --allow-sampled".to_owned()];
        }
        let failure = |change: &Change| match change.percent() {
            Some(percent) if percent > self.percent => {
                let rise =
                    if percent.is_finite() { format!("by {percent:.1}%") } else { "from nothing".to_owned() };
                Some(format!("{} rose {rise}, and may rise by {}%", change.name, self.percent))
            }
            _ if change.quality <= worst_allowed => None,
            _ if change.quality == Quality::Sampled => {
                Some(format!("{} is only sampled; pass --allow-sampled to accept that", change.name))
            }
            _ => Some(format!(
                "{} is {} in one of the runs, so it cannot pass",
                change.name,
                change.quality.name()
            )),
        };
        judged.into_iter().filter_map(failure).collect()
    }
}

fn change(name: &str, old: Option<&Peaks>, new: Option<&Peaks>, metric: Metric) -> Change {
    let figures = [old, new].map(|peaks| peaks?.get(&metric));
    let quality = figures.iter().flatten().map(|figure| figure.quality).max().unwrap_or(Quality::Unavailable);
    let [old_bytes, new_bytes] = figures.map(|figure| figure?.bytes);
    Change { name: name.to_owned(), old_bytes, new_bytes, quality }
}

fn largest_first(mut changes: Vec<Change>) -> Vec<Change> {
    changes.retain(|change| change.bytes() != 0);
    changes.sort_by_key(|change| Reverse(change.bytes().unsigned_abs()));
    changes
}

fn phases(old: &Report, new: &Report) -> Vec<Change> {
    if old.phases.is_empty() || new.phases.is_empty() {
        return Vec::new();
    }
    let mut by_name = BTreeMap::<&str, [Option<&Peaks>; 2]>::new();
    for (side, report) in [old, new].into_iter().enumerate() {
        report
            .phases
            .iter()
            .for_each(|phase| by_name.entry(&phase.name).or_default()[side] = Some(&phase.peak));
    }
    by_name
        .into_iter()
        .map(|(name, [before, after])| change(name, before, after, old.leading_metric()))
        .collect()
}

fn lines(old: &Report, new: &Report) -> Vec<Change> {
    let (Some(old_peak), Some(new_peak)) = (&old.holders_peak, &new.holders_peak) else { return Vec::new() };
    // Tensors and driver allocations are held by different lines, even in the same program.
    if old_peak.metric != new_peak.metric {
        return Vec::new();
    }
    // An edit moves every line below it, so lines are matched within their function.
    let mut functions = BTreeMap::<String, [BTreeMap<Option<u32>, (String, u64)>; 2]>::new();
    for (side, report) in [old, new].into_iter().enumerate() {
        for holder in &report.holders {
            let (frame, label) = (own_frame(&holder.stack), holder.label());
            let function =
                frame.map_or(label.clone(), |frame| format!("{} {}", frame.file_name(), frame.function));
            let held_bytes = &mut functions.entry(function).or_default()[side]
                .entry(frame.and_then(|frame| frame.line))
                .or_insert((label, 0))
                .1;
            *held_bytes = held_bytes.saturating_add(holder.bytes);
        }
    }
    let quality = old_peak.figure.quality.max(new_peak.figure.quality);
    let mut changes = Vec::new();
    for [mut before, after] in functions.into_values() {
        // The function's move is the one under which most of its lines meet their old selves.
        let number = |line: &Option<u32>| i64::from(line.unwrap_or(0));
        let sample = |lines: &BTreeMap<Option<u32>, _>| lines.keys().take(32).map(number).collect::<Vec<_>>();
        let moves =
            sample(&after).into_iter().flat_map(|new| sample(&before).into_iter().map(move |old| new - old));
        let former = |line: &Option<u32>, moved: i64| line.map(|line| (i64::from(line) - moved) as u32);
        let score = |moved: i64| {
            let pairs: Vec<_> = after
                .iter()
                .filter_map(|(line, (_, bytes))| Some(before.get(&former(line, moved))?.1 == *bytes))
                .collect();
            (pairs.iter().filter(|is_same| **is_same).count(), pairs.len(), Reverse(moved.abs()))
        };
        let moved = moves.max_by_key(|&moved| score(moved)).unwrap_or(0);
        for (line, (name, bytes)) in after {
            changes.push(Change {
                name,
                old_bytes: before.remove(&former(&line, moved)).map(|(_, bytes)| bytes),
                new_bytes: Some(bytes),
                quality,
            });
        }
        changes.extend(before.into_values().map(|(name, bytes)| Change {
            name,
            old_bytes: Some(bytes),
            new_bytes: None,
            quality,
        }));
    }
    changes
}
