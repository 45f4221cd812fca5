//! Moves one part's report onto the clock of a job that began earlier.

use super::schema::{Peaks, Report};

fn peak_times(peaks: &mut Peaks) -> impl Iterator<Item = &mut f64> {
    peaks.values_mut().filter_map(|figure| figure.at_seconds.as_mut())
}

impl Report {
    pub(super) fn delay(&mut self, seconds: f64) {
        let mut times = vec![&mut self.seconds, &mut self.timeline.start_seconds];
        let devices = self.devices.iter_mut().map(|device| (&mut device.peak, &mut device.make_up));
        for (peaks, make_up) in devices.chain([(&mut self.tree.peak, &mut self.tree.make_up)]) {
            times.extend(peak_times(peaks).chain(make_up.as_mut().map(|make_up| &mut make_up.at_seconds)));
        }
        times.extend(self.processes.iter_mut().flat_map(|process| peak_times(&mut process.peak)));
        times.extend(self.phases.iter_mut().flat_map(|phase| peak_times(&mut phase.peak)));
        for step in &mut self.steps {
            times.extend(peak_times(&mut step.peak).chain([&mut step.at_seconds]));
        }
        for failed in &mut self.failed_allocations {
            times.push(&mut failed.at_seconds);
            times.extend(failed.free_blocks.as_mut().map(|blocks| &mut blocks.at_seconds));
        }
        times.extend(self.oom_kills.iter_mut().map(|kill| &mut kill.at_seconds));
        for cache in &mut self.fragmentation {
            times.push(&mut cache.at_peak.at_seconds);
            let blocks = cache.free_blocks.iter_mut().chain(&mut cache.last_free_blocks);
            times.extend(blocks.map(|blocks| &mut blocks.at_seconds));
        }
        times.extend(self.holders_peak.as_mut().and_then(|peak| peak.figure.at_seconds.as_mut()));
        for holder in
            self.holders.iter_mut().chain(&mut self.holders_at_end).chain(&mut self.allocation_holders)
        {
            times.extend([&mut holder.since_seconds, &mut holder.newest_seconds]);
        }
        times.extend(self.timeline.ranges.iter_mut().map(|range| &mut range.at_seconds));
        times.extend(self.timeline.samples.iter_mut().map(|sample| &mut sample.at_seconds));
        times.into_iter().for_each(|time| *time += seconds);
        self.unix_seconds -= seconds;
    }
}
