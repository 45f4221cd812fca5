//! Reads the timeline at the resolution that a format wants, telling a level of zero from no reading.

use crate::{
    model::figure::Metric,
    report::schema::{Report, Sample, Timeline},
};

impl Timeline {
    pub(super) fn intervals(&self) -> usize {
        self.bytes.values().map(Vec::len).max().unwrap_or(0)
    }

    /// How many come before the metric's first reading.
    pub(super) fn unread_intervals(&self, metric: Metric) -> usize {
        // No process has nothing resident and no card in use is empty, so these were not yet read.
        let is_never_zero = metric == Metric::GpuDevice || metric >= Metric::HostRss;
        self.bytes
            .get(&metric)
            .into_iter()
            .flatten()
            .take_while(|&&bytes| is_never_zero && bytes == 0)
            .count()
    }

    /// When an interval begins.
    pub(super) fn seconds_at(&self, interval: usize) -> f64 {
        self.start_seconds + self.interval_seconds * interval as f64
    }

    /// With intervals merged until there are at most `most`.
    pub(super) fn thinned(&self, most: usize) -> Self {
        let factor = self.intervals().div_ceil(most).max(1);
        let thin = |values: &Vec<u64>| {
            values.chunks(factor).filter_map(|chunk| chunk.iter().max().copied()).collect()
        };
        let mut ranges = self.ranges.clone();
        ranges.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        ranges.truncate(most);
        ranges.sort_by(|a, b| a.at_seconds.total_cmp(&b.at_seconds));
        let highest = |a: Sample, b: Sample| Sample {
            at_seconds: a.at_seconds,
            used_bytes: a.used_bytes.max(b.used_bytes),
            utilisation_percent: a.utilisation_percent.max(b.utilisation_percent),
        };
        let samples = self.samples.chunks(self.samples.len().div_ceil(most).max(1));
        Self {
            ranges,
            samples: samples.filter_map(|chunk| chunk.iter().copied().reduce(highest)).collect(),
            start_seconds: self.start_seconds,
            interval_seconds: self.interval_seconds * factor as f64,
            bytes: self.bytes.iter().map(|(&metric, values)| (metric, thin(values))).collect(),
            utilisation_percent: thin(&self.utilisation_percent),
        }
    }
}

impl Report {
    /// One for each interval; none where it is unknown.
    pub(super) fn levels(&self, metric: Metric) -> Vec<Option<u64>> {
        let intervals = 0..self.timeline.intervals();
        let Some(series) = self.timeline.bytes.get(&metric) else {
            // A metric that never left zero has no series.
            return vec![self.tree.peak[&metric].bytes.filter(|&bytes| bytes == 0); intervals.len()];
        };
        let unread = self.timeline.unread_intervals(metric);
        intervals.map(|interval| series.get(interval).copied().filter(|_| interval >= unread)).collect()
    }
}
