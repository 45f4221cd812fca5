//! The gauges of one thing that has peaks: the tree, a device or a process.

use std::ops::{Index, IndexMut};

use super::{
    gauge::{Doubt, Gauge, Peak, Span},
    make_up::MakeUp,
};
use crate::model::figure::Metric;

macro_rules! usage {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// What one process holds on the GPU side now, in terms that can be summed over processes.
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct Usage {
            $($(#[$doc])* pub $field: i64,)*
        }

        impl Usage {
            /// Replaces one contribution to a sum with another.
            pub fn exchange(&mut self, old: &Self, new: &Self) {
                $(self.$field += new.$field - old.$field;)*
            }
        }
    };
}

usage! {
    tensors_bytes,
    /// The most that tensors are known to have held since the other figures last changed.
    tensors_high_bytes,
    reserved_bytes,
    allocations_bytes,
    /// The larger of `allocations_bytes` and `reserved_bytes`.
    footprint_bytes,
    /// The driver's last figure, carried forward by the traced changes.
    charged_bytes,
    managed_bytes,
    pinned_bytes,
    /// How many of PyTorch's per-device allocators are counted.
    torch_allocators,
    /// How many of those report every tensor.
    traced_allocators,
    /// How many of those have not been read since the driver's total last changed.
    stale_allocators,
    /// How many processes hold memory that the probes did not see them take.
    blind_processes,
    /// How many processes have a figure from the driver.
    charged_processes,
    /// How many have changed in a way that only the driver can size.
    uncharged_processes,
}

#[derive(Clone, Debug, Default)]
pub struct Gauges([Gauge; Metric::ALL.len()]);

impl Index<Metric> for Gauges {
    type Output = Gauge;

    fn index(&self, metric: Metric) -> &Gauge {
        &self.0[metric as usize]
    }
}

impl IndexMut<Metric> for Gauges {
    fn index_mut(&mut self, metric: Metric) -> &mut Gauge {
        &mut self.0[metric as usize]
    }
}

impl Gauges {
    pub fn within(span: Span) -> Self {
        let mut gauges = Self::default();
        gauges.set_span(span);
        gauges
    }

    pub fn set_span(&mut self, span: Span) {
        self.0.iter_mut().for_each(|gauge| gauge.span = span);
    }

    /// Counts the present levels as reached, at the opening of a window.
    pub fn note_levels(&mut self, at_ns: u64) {
        for (metric, gauge) in Metric::ALL.into_iter().zip(&mut self.0) {
            // PyTorch's read zero in a job without it, which must not become a figure.
            if let Some(bytes) = gauge.bytes.filter(|&bytes| bytes > 0 || metric > Metric::TorchReserved) {
                gauge.saw(Peak::new(bytes, at_ns));
            }
        }
    }

    pub fn doubt(&mut self, metrics: &[Metric], doubt: &Doubt) {
        for &metric in metrics {
            doubt.offer_to(&mut self[metric].doubt);
        }
    }

    /// Takes the levels from `usage`. Unless every tensor is reported, PyTorch's are only the
    /// latest readings, which need not be of one moment, and so set no peak.
    pub fn follow(&mut self, usage: &Usage, at_ns: u64) {
        let level = |bytes: i64| bytes.max(0) as u64;
        self[Metric::GpuAllocations].set(level(usage.allocations_bytes), at_ns);
        self[Metric::GpuProcess].set(level(usage.charged_bytes), at_ns);
        self[Metric::GpuManaged].set(level(usage.managed_bytes), at_ns);
        self[Metric::HostPinned].set(level(usage.pinned_bytes), at_ns);
        self[Metric::TorchAllocated].bytes = Some(level(usage.tensors_bytes));
        self[Metric::TorchReserved].bytes = Some(level(usage.reserved_bytes));
        if usage.torch_allocators > 0 && usage.traced_allocators == usage.torch_allocators {
            self[Metric::TorchAllocated].set(level(usage.tensors_bytes), at_ns);
            if usage.stale_allocators == 0 {
                self[Metric::TorchReserved].set(level(usage.reserved_bytes), at_ns);
            }
        }
    }
}

/// The tree, or the tree's share of one device.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub usage: Usage,
    pub gauges: Gauges,
    pub make_up: Option<MakeUp>,
    /// How many times its allocations have gone down.
    pub falls: u64,
    has_changed: bool,
}

impl Scope {
    pub fn exchange(&mut self, old: &Usage, new: &Usage) {
        if old != new {
            self.falls += u64::from(
                new.allocations_bytes < old.allocations_bytes || new.managed_bytes < old.managed_bytes,
            );
            self.usage.exchange(old, new);
            self.has_changed = true;
        }
    }

    /// Counts the sums as a level that was reached. Called once every change of one moment is in.
    /// Says whether there was any.
    pub fn settle(&mut self, at_ns: u64) -> bool {
        let has_changed = std::mem::take(&mut self.has_changed);
        if has_changed {
            self.gauges.follow(&self.usage, at_ns);
            // The card held at least what the job did, even between two polls.
            if let Some(peak @ Peak { bytes: 1.., .. }) = self.gauges[Metric::GpuProcess].peak {
                self.gauges[Metric::GpuDevice].saw(peak);
            }
            if self.gauges[Metric::GpuProcess].span.is_open() {
                MakeUp::offer(&mut self.make_up, &self.usage, at_ns);
            }
        }
        has_changed
    }

    pub fn note_levels(&mut self, at_ns: u64) {
        self.gauges.note_levels(at_ns);
        self.has_changed = true;
    }

    pub fn was_used(&self) -> bool {
        self.usage.charged_bytes > 0
            || [Metric::GpuProcess, Metric::GpuAllocations, Metric::GpuManaged, Metric::TorchReserved]
                .iter()
                .any(|&metric| self.gauges[metric].peak_bytes() > 0)
    }
}
