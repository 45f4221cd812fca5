//! Resident memory: the kernel programs' totals, and procfs's samples.

use super::{
    Ledger,
    gauge::{Doubt, Gauge, Peak, Span},
    timeline::Track,
};
use crate::model::{
    event::{Resident, ResidentSample, SharingSample},
    figure::{Metric, Quality},
    host::Source,
};

#[derive(Clone, Debug, Default)]
pub struct HostMemory {
    /// The highest mark that a process had when it was attached to.
    pub earlier_high_water_bytes: u64,
    /// Forked workers made the sum of resident sets much more than the memory in use.
    pub rss_misleads: bool,
    /// Set on a kernel where threads, and not CPUs, hold counts back.
    pub held_back_bytes: Option<u64>,
}

pub fn follow_resident(gauge: &mut Gauge, resident: Resident) {
    gauge.bytes = Some(resident.bytes);
    gauge.saw(Peak::new(resident.peak_bytes, resident.peak_at_ns));
}

impl Ledger {
    pub(super) fn follow_tree_resident(&mut self, resident: Resident, at_ns: u64) {
        follow_resident(&mut self.totals.tree.gauges[Metric::HostRss], resident);
        let track = Track::Memory(Metric::HostRss);
        self.totals.timeline.spike(track, resident.peak_bytes, resident.peak_at_ns);
        self.totals.timeline.set(track, resident.bytes, at_ns);
    }

    pub(super) fn sweep_resident(&mut self, samples: &[ResidentSample], at_ns: u64) {
        let is_probed = self.is_active(Source::HostMemoryProbe);
        let (began_ns, is_attached) = (self.began_ns, self.is_attached());
        let error_bytes = self.resident_error_bytes(samples.len() as u64);
        let tree = &mut self.totals.tree.gauges[Metric::HostRss];
        let mut sum_bytes = 0;
        for sample in samples {
            let Some(live) = self.tree.live.get_mut(&sample.pid) else { continue };
            let process = &mut live.process;
            sum_bytes += sample.bytes;
            process.gauges[Metric::HostRss].set(sample.bytes, at_ns);
            let first_mark_bytes = *process.first_high_water_bytes.get_or_insert(sample.high_water_bytes);
            if is_attached && process.started_ns <= began_ns && sample.high_water_bytes == first_mark_bytes {
                let earlier_bytes = &mut self.host_memory.earlier_high_water_bytes;
                *earlier_bytes = first_mark_bytes.max(*earlier_bytes);
            } else if !is_probed && tree.span == Span::ALWAYS {
                let mark = Peak::new(sample.high_water_bytes, at_ns);
                process.gauges[Metric::HostRss].saw(mark);
                tree.saw(mark);
            }
        }
        if samples.is_empty() {
            tree.bytes = Some(0);
        } else if !is_probed {
            tree.set(sum_bytes, at_ns);
            self.totals.timeline.set(Track::Memory(Metric::HostRss), sum_bytes, at_ns);
        } else if sum_bytes <= tree.peak_bytes() + error_bytes {
            // procfs sums the per-CPU parts that the probe cannot see. A larger difference than
            // those can make means that the samples were not of one moment.
            tree.saw(Peak::new(sum_bytes, at_ns));
        }
    }

    pub(super) fn sweep_sharing(&mut self, samples: &[SharingSample], at_ns: u64) {
        for sample in samples {
            if let Some(live) = self.tree.live.get_mut(&sample.pid) {
                live.process.gauges[Metric::HostPss].set(sample.pss_bytes, at_ns);
                live.process.gauges[Metric::HostUss].set(sample.uss_bytes, at_ns);
            }
        }
        let sum = |bytes: fn(&SharingSample) -> u64| samples.iter().map(bytes).sum::<u64>();
        let (rss_bytes, pss_bytes) = (sum(|sample| sample.rss_bytes), sum(|sample| sample.pss_bytes));
        self.totals.timeline.set(Track::Memory(Metric::HostPss), pss_bytes, at_ns);
        let gauges = &mut self.totals.tree.gauges;
        gauges[Metric::HostPss].set(pss_bytes, at_ns);
        gauges[Metric::HostUss].set(sum(|sample| sample.uss_bytes), at_ns);
        let has_workers = samples.iter().any(|sample| sample.is_forked_worker);
        // A sweep far below the peak says nothing of how the peak was shared.
        let is_near_peak = rss_bytes >= gauges[Metric::HostRss].peak_bytes() / 2;
        self.host_memory.rss_misleads |= has_workers && is_near_peak && rss_bytes > pss_bytes + pss_bytes / 4;
    }

    pub(super) fn skip_sharing_sweep(&mut self, reason: String) {
        let doubt = Doubt::new(Quality::Partial, reason);
        self.totals.tree.gauges.doubt(&[Metric::HostPss, Metric::HostUss], &doubt);
    }
}
