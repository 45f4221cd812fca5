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

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, Hash, JsonSchema, Ord, PartialEq, PartialOrd, Serialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
    Intel,
}

impl Vendor {
    pub const ALL: [Self; 3] = [Self::Nvidia, Self::Amd, Self::Intel];

    /// Where its driver's own figures come from.
    pub fn source(self) -> Source {
        match self {
            Self::Nvidia => Source::Nvml,
            Self::Amd => Source::AmdDriver,
            Self::Intel => Source::IntelDriver,
        }
    }
}

/// A physical device or a partition of one, as its driver describes it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Device {
    /// Names it in readings, among its vendor's devices.
    pub key: u32,
    pub uuid: String,
    /// The number that the vendor's own tools show; none for a partition.
    pub index: Option<u32>,
    pub name: Option<String>,
    /// As in `0000:3b:00.0`.
    pub bus_id: Option<String>,
    /// Its memory is the host's RAM, so its figures and the host's may overlap.
    pub shares_host_memory: bool,
    /// Jobs run on its partitions, which are listed as devices of their own.
    pub is_partitioned: bool,
    /// For a partition, the card that it is on, and its GPU and compute instance there.
    pub card_uuid: Option<String>,
    pub instance_ids: Option<[u32; 2]>,
}

/// The job's own cgroup, by the kernel's accounting.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct CgroupMemory {
    pub path: String,
    /// Since the cgroup was made, with the page cache, and with any other process in it.
    pub peak_bytes: Option<u64>,
    /// The tightest on it or any cgroup above it.
    pub limit_bytes: Option<u64>,
    /// Files' pages, which the kernel can take back, as last read.
    pub page_cache_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct DeviceMemory {
    pub total_bytes: u64,
    /// Kept by the driver for itself; not part of `used_bytes`. Zero where it does not say.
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
    /// AMD's files in sysfs and procfs. Absent on a host with no such device.
    AmdDriver,
    /// Intel's, likewise.
    IntelDriver,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::ProcessProbes => "process_probes",
            Self::HostMemoryProbe => "host_memory_probe",
            Self::AllocatorProbes => "allocator_probes",
            Self::Nvml => "nvml",
            Self::AmdDriver => "amd_driver",
            Self::IntelDriver => "intel_driver",
        }
    }
}
