//! Reads the timeline interval by interval, telling a level of zero from no reading.

use crate::{
    model::figure::Metric,
    report::schema::{Report, Timeline},
};

impl Timeline {
    pub(super) fn intervals(&self) -> usize {
        self.bytes.values().map(Vec::len).max().unwrap_or(0)
    }

    /// When an interval begins.
    pub(super) fn seconds_at(&self, interval: usize) -> f64 {
        self.start_seconds + self.interval_seconds * interval as f64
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
        // No process has nothing resident and no card in use is empty, so these were not yet read.
        let is_never_zero = metric == Metric::GpuDevice || metric >= Metric::HostRss;
        let unread = series.iter().take_while(|&&bytes| is_never_zero && bytes == 0).count();
        intervals.map(|interval| series.get(interval).copied().filter(|_| interval >= unread)).collect()
    }
}
