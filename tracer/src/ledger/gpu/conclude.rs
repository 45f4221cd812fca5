//! What can be said of a process's GPU figures only once it has ended, or when a report is made.

use super::{GpuProcess, Sight, placement::PLACED_METRICS};
use crate::{
    ledger::{
        devices::{Totals, UNKNOWN_DEVICE},
        fragmentation::AllocatorSummary,
        gauge::{Doubt, Span},
        scope::Gauges,
        tree::Process,
    },
    model::{
        figure::{Metric, Quality},
        torch::TorchCoverage,
    },
};

/// The metrics that come from the allocator probes.
pub const TRACED_METRICS: &[Metric] = &[Metric::GpuAllocations, Metric::GpuManaged, Metric::HostPinned];
pub const TORCH_METRICS: &[Metric] = &[Metric::TorchAllocated, Metric::TorchReserved];

const POOLED_RESERVE: &str = "with backend:cudaMallocAsync the cache is the driver's pool, whose size cannot be read from \
    outside; it is part of gpu_process";

impl GpuProcess {
    /// Adds PyTorch's own peaks, and every reason for doubt, to the gauges that they bear on.
    pub fn conclude(&self, process: &mut Process, totals: &mut Totals) {
        self.note_final_holdings(totals);
        process.shares.extend(self.published_by_device.iter().map(|(_, share)| *share));
        let own = &mut process.gauges;
        for allocator in
            self.torch.allocators.iter().filter(|allocator| !self.excluded.contains(&allocator.device))
        {
            let is_traced = !allocator.was_traced_late
                && allocator.traced_peak_bytes >= allocator.allocated_peak.map(|peak| peak.bytes);
            AllocatorSummary::keep(&mut totals.allocators, process.pid, allocator.device, &allocator.history);
            totals.has_unplaced_memory |= allocator.device == UNKNOWN_DEVICE;
            for (metric, peak) in [
                (Metric::TorchAllocated, allocator.allocated_peak),
                (Metric::TorchReserved, allocator.reserved_peak),
            ] {
                // PyTorch's own peak covers the whole run, and says nothing of a window.
                let Some(peak) = peak.filter(|_| totals.span == Span::ALWAYS) else {
                    let doubt = Doubt::new(
                        Quality::Sampled,
                        "within a window only readings count; with --phases or --stacks every tensor does",
                    );
                    for gauge in
                        totals.enclosing(own, allocator.device, metric).into_iter().filter(|_| !is_traced)
                    {
                        doubt.offer_to(&mut gauge.doubt);
                    }
                    continue;
                };
                for gauge in totals.enclosing(own, allocator.device, metric) {
                    // PyTorch's own record of a peak is the first sight of it.
                    if gauge.peak_bytes() == peak.bytes && gauge.sum_of_peaks_bytes == 0 && !is_traced {
                        gauge.peak = None;
                    }
                    gauge.has_polled_part |= !is_traced;
                    gauge.saw(peak);
                    gauge.sum_of_peaks_bytes += peak.bytes;
                }
            }
        }
        let has_unplaced_account = self.accounts.iter().any(|account| {
            account.device == UNKNOWN_DEVICE && (account.unplaced_peak.is_some() || account.managed_bytes > 0)
        });
        totals.has_unplaced_memory |= has_unplaced_account;
        if totals.has_unplaced_memory {
            let doubt = Doubt::new(
                Quality::Partial,
                "some of the job's memory is on a device that could not be told",
            );
            totals.devices.iter_mut().for_each(|device| device.scope.gauges.doubt(PLACED_METRICS, &doubt));
        }
        let doubts = [
            (TRACED_METRICS, self.doubt.clone()),
            (TRACED_METRICS, self.sight_doubt()),
            (PLACED_METRICS, self.selection_doubt()),
            (&[Metric::GpuProcess][..], self.charge_doubt(own)),
            (TORCH_METRICS, self.torch_doubt(own)),
            (
                &[Metric::TorchReserved][..],
                self.is_pooled().then(|| Doubt::new(Quality::Unavailable, POOLED_RESERVE)),
            ),
        ];
        for (metrics, doubt) in doubts {
            let Some(doubt) = doubt else { continue };
            own.doubt(metrics, &doubt);
            totals.tree.gauges.doubt(metrics, &doubt);
            // What went unseen may have been on any device.
            for (id, device) in totals.devices.iter_mut().enumerate() {
                let is_used = self.published_by_device.iter().any(|(_, share)| share.device == id);
                if is_used || (metrics == TRACED_METRICS && self.published_by_device.is_empty()) {
                    device.scope.gauges.doubt(metrics, &doubt);
                }
            }
        }
    }

    pub fn is_missing_allocations(&self) -> bool {
        self.sight == Sight::Late || self.doubt.as_ref().is_some_and(Doubt::is_partial)
    }

    fn is_pooled(&self) -> bool {
        self.torch.coverage == Some(TorchCoverage::Pooled)
            && self.published_by_device.iter().any(|(_, share)| share.charged_peak_bytes > 0)
    }

    fn sight_doubt(&self) -> Option<Doubt> {
        matches!(self.sight, Sight::MaybeLate | Sight::LikelyLate | Sight::Late).then(|| {
            let reason = if self.accounts.iter().any(super::Account::is_untraced) {
                "the probes came after the job had loaded its GPU library; of earlier allocations only PyTorch's are counted"
            } else {
                "the probes came after the job had loaded its GPU library; earlier allocations are missing"
            };
            Doubt::new(Quality::Partial, reason)
        })
    }

    fn charge_doubt(&self, own: &Gauges) -> Option<Doubt> {
        let is_missing_context = match self.charges.likely_peak_bytes {
            Some(likely_bytes) => likely_bytes > own[Metric::GpuProcess].peak_bytes(),
            None => own[Metric::GpuAllocations].peak_bytes() > 0,
        };
        if self.charges.has_disagreed && !self.charges.was_refused {
            return Some(Doubt::new(
                Quality::Sampled,
                "the driver reported less than the job's traced allocations, which are shown instead",
            ));
        }
        let reason = if self.charges.was_refused {
            "the driver lists a process of the job but will not say how much it holds"
        } else if is_missing_context {
            "a process peaked before the driver had listed it, so its context is missing"
        } else {
            return None;
        };
        Some(Doubt::new(Quality::Partial, reason))
    }

    fn torch_doubt(&self, own: &Gauges) -> Option<Doubt> {
        let torch = &self.torch;
        let has_gpu_memory = own[Metric::GpuProcess].peak_bytes() > 0;
        let (quality, reason) = match torch.coverage.as_ref()? {
            TorchCoverage::Unreadable { reason } if has_gpu_memory || self.doubt.is_some() => {
                (Quality::Partial, reason.as_str())
            }
            TorchCoverage::Unreadable { .. } => return None,
            TorchCoverage::Pooled if self.sight == Sight::Whole => (
                Quality::Approximate,
                "with backend:cudaMallocAsync this counts stream-ordered allocations, other libraries' too",
            ),
            TorchCoverage::Pooled => (
                Quality::Partial,
                "with backend:cudaMallocAsync only tensors made while the probes were in place are counted",
            ),
            TorchCoverage::Followed { .. } if torch.allocators.is_empty() => {
                if !has_gpu_memory || torch.was_read {
                    return None;
                }
                (
                    Quality::Partial,
                    "PyTorch's counters were not found: it never used the GPU, it ended first, or this version lays them out in an unknown way",
                )
            }
            TorchCoverage::Followed { sees_resets: false, .. } => {
                (Quality::Sampled, "resets of PyTorch's peaks were not probed, so one could hide a peak")
            }
            TorchCoverage::Followed { .. } if torch.missed_probe || !torch.saw_end => {
                (Quality::Sampled, "PyTorch's counters could not be read at a reset or at the end")
            }
            TorchCoverage::Followed { was_running: true, .. } => {
                (Quality::Exact, "reaches back before the attach, to the job's last reset of its peaks")
            }
            TorchCoverage::Followed { .. } => return None,
        };
        Some(Doubt::new(quality, reason))
    }
}
