//! Facts about the machine and its devices.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub architecture: String,
    pub cpu_model: Option<String>,
    pub cpus: u32,
    /// RAM as tracing began. Used is the total less what the kernel could make available.
    pub ram_total_bytes: Option<u64>,
    pub ram_used_bytes: Option<u64>,
    pub ram_free_bytes: Option<u64>,
    /// The tightest limit on the job's cgroup.
    pub memory_limit_bytes: Option<u64>,
    pub driver_version: Option<String>,
    /// The newest CUDA that the driver supports.
    pub cuda_version: Option<String>,
    /// Of the first traced process that ran Python.
    pub python_version: Option<String>,
    /// Of the first traced process that loaded PyTorch.
    pub torch_version: Option<String>,
}

/// A physical device, as its driver describes it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Device {
    pub uuid: String,
    /// The number that the vendor's own tools show.
    pub index: u32,
    pub name: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct DeviceMemory {
    pub total_bytes: u64,
    /// Kept by the driver for itself; not part of `used_bytes`.
    pub reserved_bytes: u64,
    pub used_bytes: u64,
    pub free_bytes: u64,
}

/// Where figures come from.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// Kernel tracepoints on fork, exec and exit.
    ProcessProbes,
    /// The kernel tracepoint on resident memory.
    HostMemoryProbe,
    /// Probes on the GPU libraries' allocation calls.
    AllocatorProbes,
    /// NVIDIA's management library.
    Nvml,
}
