//! Levels over time, in bounded memory. Thinning keeps each bucket's maximum, so no spike is lost.

use super::samples::DeviceSamples;
use crate::model::figure::Metric;

/// Values over time, in a bounded number of buckets whose width doubles as the run goes on.
#[derive(Clone, Debug)]
pub struct Series {
    most_buckets: u64,
    pub began_ns: u64,
    pub bucket_ns: u64,
    pub maxima: Vec<u64>,
    /// The present value, which fills the buckets in which nothing changes.
    level: u64,
}

impl Series {
    /// About a millisecond; a power of two, so that finding a bucket is a shift.
    const FIRST_BUCKET_NS: u64 = 1 << 20;

    pub fn new(began_ns: u64, most_buckets: u64) -> Self {
        Self { most_buckets, began_ns, bucket_ns: Self::FIRST_BUCKET_NS, maxima: Vec::new(), level: 0 }
    }

    pub fn set(&mut self, level: u64, at_ns: u64) {
        self.spike(level, at_ns);
        self.level = level;
    }

    /// Notes a value that was reached and not held.
    pub fn spike(&mut self, value: u64, at_ns: u64) {
        let elapsed_ns = at_ns.saturating_sub(self.began_ns);
        while elapsed_ns >> self.shift() >= self.most_buckets {
            self.maxima = self.maxima.chunks(2).map(|pair| pair[0].max(*pair.get(1).unwrap_or(&0))).collect();
            self.bucket_ns *= 2;
        }
        let position = (elapsed_ns >> self.shift()) as usize;
        if position >= self.maxima.len() {
            self.maxima.resize(position + 1, self.level);
        }
        self.maxima[position] = self.maxima[position].max(value);
    }

    fn shift(&self) -> u32 {
        self.bucket_ns.trailing_zeros()
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Track {
    Memory(Metric),
    /// Percent, averaged over the devices that the job uses.
    Utilisation,
}

const FINE_BUCKETS: u64 = 16_384;
const COARSE_BUCKETS: u64 = 128;
/// Enough to see whether something keeps growing.
pub const TREND_BUCKETS: u64 = 64;

/// The tree's levels.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    began_ns: u64,
    ended_ns: Option<u64>,
    /// It keeps few buckets, and no samples.
    pub is_coarse: bool,
    pub samples: DeviceSamples,
    /// One for each metric and then utilisation; none until it has had a value other than zero.
    tracks: [Option<Series>; Metric::ALL.len() + 1],
}

impl Timeline {
    pub fn starting_at(began_ns: u64) -> Self {
        Self { began_ns, ..Self::default() }
    }

    /// Of what comes before `began_ns`, only the last level counts.
    pub fn between(began_ns: u64, ended_ns: Option<u64>) -> Self {
        Self { ended_ns, ..Self::starting_at(began_ns) }
    }

    /// The stretch that it covers, if the run has reached `now_ns`.
    pub fn extent(&self, now_ns: u64) -> (u64, u64) {
        (self.began_ns, now_ns.min(self.ended_ns.unwrap_or(u64::MAX)))
    }

    pub fn set(&mut self, track: Track, level: u64, at_ns: u64) {
        let (is_early, is_late) =
            (at_ns < self.began_ns, self.ended_ns.is_some_and(|ended_ns| at_ns > ended_ns));
        if let Some(series) = self.series(track, level).filter(|series| series.level != level && !is_late) {
            if is_early {
                series.level = level;
            } else {
                series.set(level, at_ns);
            }
        }
    }

    pub fn spike(&mut self, track: Track, value: u64, at_ns: u64) {
        if (self.began_ns..=self.ended_ns.unwrap_or(u64::MAX)).contains(&at_ns)
            && let Some(series) = self.series(track, value)
        {
            series.spike(value, at_ns);
        }
    }

    /// A track up to `now_ns`. Every track then has the same buckets.
    pub fn until(&self, track: Track, now_ns: u64) -> Option<Series> {
        let mut series = self.tracks[Self::position(track)].clone()?;
        series.spike(0, now_ns);
        Some(series)
    }

    fn series(&mut self, track: Track, value: u64) -> Option<&mut Series> {
        let series = &mut self.tracks[Self::position(track)];
        if value > 0 && series.is_none() {
            *series =
                Some(Series::new(self.began_ns, if self.is_coarse { COARSE_BUCKETS } else { FINE_BUCKETS }));
        }
        series.as_mut()
    }

    fn position(track: Track) -> usize {
        match track {
            Track::Memory(metric) => metric as usize,
            Track::Utilisation => Metric::ALL.len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brief_spike_keeps_its_height_through_a_day_of_thinning() {
        const HOUR_NS: u64 = 3_600_000_000_000;
        let mut series = Series::new(0, 64);
        series.set(10, 0);
        series.set(99, HOUR_NS);
        series.set(20, HOUR_NS + 1_000_000);
        series.spike(0, 24 * HOUR_NS);
        assert!(series.maxima.len() <= 64);
        let spike = (HOUR_NS / series.bucket_ns) as usize;
        assert_eq!(series.maxima[spike], 99);
        assert!(series.maxima[..spike].iter().all(|&level| level == 10));
        assert!(series.maxima[spike + 1..].iter().all(|&level| level == 20));
    }
}
