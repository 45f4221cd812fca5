//! What is measured, and how far a measurement can be trusted.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The GPU metrics nest, from tensors out to the whole card. They are never added together.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// Live tensors, by PyTorch's own counters.
    TorchAllocated,
    /// Tensors and the allocator's cache, by PyTorch's own counters.
    TorchReserved,
    /// Device memory held through the driver's allocation calls.
    GpuAllocations,
    /// What the driver charges to the process, context included.
    GpuProcess,
    /// The whole card, neighbours included.
    GpuDevice,
    /// Managed memory, which may live on the device or the host.
    GpuManaged,
    /// Page-locked host memory.
    HostPinned,
    /// The sum of resident sets; a shared page counts once in each process.
    HostRss,
    /// Resident memory with each shared page divided among its sharers.
    HostPss,
    /// Resident pages private to one process.
    HostUss,
}

impl Metric {
    pub const ALL: [Self; 10] = [
        Self::TorchAllocated,
        Self::TorchReserved,
        Self::GpuAllocations,
        Self::GpuProcess,
        Self::GpuDevice,
        Self::GpuManaged,
        Self::HostPinned,
        Self::HostRss,
        Self::HostPss,
        Self::HostUss,
    ];

    /// The job's own GPU memory, from the inside out. Each holds those before it, and has the
    /// same position here as in [`Self::ALL`].
    pub const NESTED: [Self; 4] =
        [Self::TorchAllocated, Self::TorchReserved, Self::GpuAllocations, Self::GpuProcess];

    /// Those that can stand for all that a job took from a device, the most complete first.
    pub const OUTERMOST_FIRST: [Self; 3] = [Self::GpuProcess, Self::GpuAllocations, Self::TorchReserved];

    pub fn name(self) -> &'static str {
        match self {
            Self::TorchAllocated => "torch_allocated",
            Self::TorchReserved => "torch_reserved",
            Self::GpuAllocations => "gpu_allocations",
            Self::GpuProcess => "gpu_process",
            Self::GpuDevice => "gpu_device",
            Self::GpuManaged => "gpu_managed",
            Self::HostPinned => "host_pinned",
            Self::HostRss => "host_rss",
            Self::HostPss => "host_pss",
            Self::HostUss => "host_uss",
        }
    }

    /// Whether it has a value for each device.
    pub fn is_per_device(self) -> bool {
        self < Self::HostPinned
    }
}

/// From the most trustworthy to the least.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Quality {
    /// Every change was seen.
    Exact,
    /// Every change was seen, within `error_bytes`.
    Approximate,
    /// Polled, so a spike may be missing.
    Sampled,
    /// Something is known to be missing.
    Partial,
    /// There is no value.
    Unavailable,
}

impl Quality {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Approximate => "approximate",
            Self::Sampled => "sampled",
            Self::Partial => "partial",
            Self::Unavailable => "unavailable",
        }
    }
}

/// A peak.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Figure {
    /// Null when unavailable: unknown is never zero.
    pub bytes: Option<u64>,
    pub quality: Quality,
    /// When the peak was first seen, from the start of tracing; null when that is unknown.
    pub at_seconds: Option<f64>,
    /// The true peak lies between `bytes` and this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upper_bytes: Option<u64>,
    /// How far an approximate figure can be off, either way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error_bytes: Option<u64>,
    /// What is missing, or what else a reader must know.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Figure {
    pub fn unavailable(reason: impl Into<String>) -> Self {
        Self {
            bytes: None,
            quality: Quality::Unavailable,
            at_seconds: None,
            upper_bytes: None,
            error_bytes: None,
            reason: Some(reason.into()),
        }
    }
}

impl std::str::FromStr for Metric {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_lowercase().replace('-', "_");
        let known = Self::ALL.into_iter().find(|metric| metric.name() == name);
        known.ok_or_else(|| {
            format!("\"{}\" is no metric; they are {}", text.trim(), Self::ALL.map(Self::name).join(", "))
        })
    }
}
