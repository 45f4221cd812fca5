//! Turns a gauge into a figure, with no better a quality than its sources allow.

use super::schema::{Levels, Peaks};
use crate::{
    ledger::{
        Ledger,
        gauge::{Doubt, Gauge},
        scope::Gauges,
    },
    model::{
        figure::{Figure, Metric, Quality},
        host::{Source, Vendor},
        units::{Unit, seconds},
    },
};

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Subject {
    Tree,
    Device,
    Process,
}

impl Subject {
    fn has(self, metric: Metric) -> bool {
        match self {
            Self::Tree => true,
            Self::Device => metric.is_per_device(),
            Self::Process => metric != Metric::GpuDevice,
        }
    }
}

pub struct Figures<'a>(pub &'a Ledger);

impl Figures<'_> {
    pub fn of(&self, subject: Subject, gauges: &Gauges) -> (Peaks, Levels) {
        let metrics = Metric::ALL.into_iter().filter(|&metric| subject.has(metric));
        let peaks: Peaks =
            metrics.map(|metric| (metric, self.peak(subject, metric, &gauges[metric]))).collect();
        let last = |(&metric, figure): (&Metric, &Figure)| {
            (metric, figure.bytes.map(|_| gauges[metric].bytes.unwrap_or(0)))
        };
        let levels = peaks.iter().map(last).collect();
        (peaks, levels)
    }

    pub fn seconds(&self, at_ns: u64) -> f64 {
        seconds(at_ns.saturating_sub(self.0.began_ns))
    }

    pub fn peak(&self, subject: Subject, metric: Metric, gauge: &Gauge) -> Figure {
        let quality = match self.best_quality(subject, metric, gauge) {
            Ok(quality) => quality,
            Err(reason) => return Figure::unavailable(reason),
        };
        let bytes = gauge.peak_bytes();
        let upper_bytes = Some(gauge.sum_of_peaks_bytes)
            .filter(|&upper_bytes| upper_bytes > bytes && gauge.has_polled_part);
        let several_allocators = upper_bytes.map(|_| {
            Doubt::new(Quality::Sampled, "the best total seen at one moment; the processes' and devices' own peaks add up to the upper bound")
        });
        let mut gravest = None;
        let doubts = [
            // Of equal doubts the first is shown, and a source's fault may be the cause of the others.
            self.source_doubt(metric),
            gauge.doubt.clone(),
            self.attach_doubt(subject, metric, bytes),
            several_allocators,
        ];
        doubts.iter().flatten().for_each(|doubt| doubt.offer_to(&mut gravest));
        let quality = gravest.as_ref().map_or(quality, |doubt| doubt.quality.max(quality));
        let reason = gravest.map(|doubt| doubt.reason.to_string());
        // The driver's word is missing and nothing was traced, so zero would be a guess.
        let is_unknown = metric == Metric::GpuProcess
            && bytes == 0
            && gauge.doubt.as_ref().is_some_and(|doubt| doubt.quality == Quality::Partial);
        if quality == Quality::Unavailable || is_unknown {
            return Figure::unavailable(reason.unwrap_or_default());
        }
        let processes = if subject == Subject::Tree { self.0.tree.most_at_once as u64 } else { 1 };
        Figure {
            bytes: Some(bytes),
            quality,
            at_seconds: gauge
                .peak
                .filter(|peak| peak.bytes > 0)
                .and_then(|peak| Some(self.seconds(peak.at_ns?))),
            upper_bytes,
            error_bytes: (quality == Quality::Approximate && metric == Metric::HostRss)
                .then(|| self.0.resident_error_bytes(processes)),
            reason,
        }
    }

    /// The quality when nothing went wrong, or why there is no figure.
    fn best_quality(&self, subject: Subject, metric: Metric, gauge: &Gauge) -> Result<Quality, String> {
        let ledger = self.0;
        if !ledger.window.asked.is_whole() && !ledger.window.has_opened {
            return Err(ledger.why_window_is_empty());
        }
        let from = |source, quality| match ledger.sources.get(&source) {
            Some(state) if state.has_worked => Ok(quality),
            state => Err(state
                .and_then(|state| state.problem.clone())
                .unwrap_or_else(|| "the driver gave no figures".to_owned())),
        };
        let from_a_driver = || {
            let outcomes = self.relevant_vendors().map(|vendor| from(vendor.source(), Quality::Sampled));
            outcomes
                .reduce(|first, next| first.or_else(|problem| next.map_err(|_| problem)))
                .unwrap_or(Ok(Quality::Sampled))
        };
        let if_read = |quality, otherwise: &str| match (gauge.peak, &gauge.doubt) {
            (Some(_), _) => Ok(quality),
            (None, Some(doubt)) => Err(doubt.reason.to_string()),
            (None, None) => Err(otherwise.to_owned()),
        };
        match metric {
            Metric::TorchAllocated | Metric::TorchReserved => {
                if_read(Quality::Exact, "PyTorch's CUDA allocator was not used")
            }
            Metric::GpuAllocations | Metric::GpuManaged | Metric::HostPinned => {
                from(Source::AllocatorProbes, Quality::Exact)
            }
            Metric::GpuProcess => from_a_driver(),
            Metric::GpuDevice => from_a_driver().and_then(|quality| match (gauge.bytes, subject) {
                (Some(_), _) => Ok(quality),
                (None, _) if let Some(doubt) = &gauge.doubt => Err(doubt.reason.to_string()),
                (None, Subject::Tree) => Err("the job used no device whose total is known".to_owned()),
                (None, _) => Err("the driver gives no total for this device".to_owned()),
            }),
            // The kernel keeps one peak for each poll's interval, and a window may cut through that.
            Metric::HostRss
                if ledger.is_active(Source::HostMemoryProbe) && ledger.window.asked.is_whole() =>
            {
                Ok(Quality::Approximate)
            }
            Metric::HostRss | Metric::HostPss | Metric::HostUss => {
                if_read(Quality::Sampled, "it ended before it could be sampled")
            }
        }
    }

    /// About a source that worked, but not throughout.
    fn source_doubt(&self, metric: Metric) -> Option<Doubt> {
        let ledger = self.0;
        let is_window_over = ledger
            .window
            .asked
            .to_ns
            .is_some_and(|to_ns| ledger.now_ns.saturating_sub(ledger.began_ns) > to_ns);
        if !ledger.has_ended && !is_window_over {
            return Some(Doubt::new(
                Quality::Partial,
                "the recording was cut short, so the rest of the run is missing",
            ));
        }
        if ledger.lost_events > 0 && metric != Metric::GpuDevice {
            return Some(Doubt::new(Quality::Partial, format!("{} events were lost", ledger.lost_events)));
        }
        let sources: Vec<Source> = match metric {
            Metric::GpuProcess | Metric::GpuDevice => self.relevant_vendors().map(Vendor::source).collect(),
            Metric::HostRss | Metric::HostPss | Metric::HostUss => return None,
            _ => vec![Source::AllocatorProbes],
        };
        let problem =
            |source| ledger.sources.get(source).filter(|state| state.has_worked)?.problem.as_deref();
        Some(Doubt::new(Quality::Partial, sources.iter().find_map(problem)?))
    }

    /// Those that the job is known to use, or if there is none, all.
    fn relevant_vendors(&self) -> impl Iterator<Item = Vendor> {
        let used = self.0.used_vendors;
        Vendor::ALL.into_iter().filter(move |&vendor| used[vendor as usize] || !used.contains(&true))
    }

    fn attach_doubt(&self, subject: Subject, metric: Metric, bytes: u64) -> Option<Doubt> {
        let earlier_bytes = self.0.host_memory.earlier_high_water_bytes;
        let was_higher = earlier_bytes > bytes + self.0.resident_error_bytes(1) + bytes / 100;
        (subject == Subject::Tree
            && metric == Metric::HostRss
            && was_higher
            && self.0.window.asked.is_whole())
        .then(|| {
            let reason = format!(
                "before the attach, one process alone had reached {}",
                Unit::Auto.format(earlier_bytes)
            );
            Doubt::new(Quality::Partial, reason)
        })
    }
}
