//! The parts of the report that say why: findings, failures and fragmentation.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Pid, figure::Quality, stack::Frame};

/// Something that the job's owner should know. A healthy job has none.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    /// What happened, with its evidence.
    pub text: String,
    pub next_step: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    OutOfMemory,
    KilledForMemory,
    Fragmentation,
    Growth,
    Imbalance,
    StrayContext,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct FailedAllocation {
    pub pid: Pid,
    pub bytes: u64,
    /// Identical refusals by the driver share an entry. Each of PyTorch's errors has its own.
    pub count: u64,
    /// Of the first one.
    pub at_seconds: f64,
    /// The driver's function, or `torch.OutOfMemoryError`.
    pub call: String,
    /// The vendor's own.
    pub error_code: i32,
    pub out_of_memory: bool,
    /// The device's UUID, where it is known.
    pub device: Option<String>,
    pub cause: Cause,
    /// The Python stack, innermost first.
    pub stack: Vec<Frame>,
    pub stack_is_cut: bool,
    /// PyTorch's error came on a thread of the backward pass, which has no Python frames.
    #[serde(default)]
    pub in_backward: bool,
    /// Null unless a device ran out of memory.
    pub held: Option<Held>,
    pub largest_free_block_bytes: Option<u64>,
    /// Read a moment later, and given only if the job had freed nothing by then.
    pub free_blocks: Option<FreeBlocks>,
}

/// The first that fits.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The job's own memory fraction.
    Limit,
    /// It would have fitted but for processes outside the job.
    Neighbour,
    /// Cached and free bytes together sufficed.
    Fragmentation,
    /// The device is too small for what the job holds and asks.
    Capacity,
    Unknown,
}

impl Cause {
    pub const ALL: [Self; 5] =
        [Self::Limit, Self::Neighbour, Self::Fragmentation, Self::Capacity, Self::Unknown];

    pub fn name(self) -> &'static str {
        match self {
            Self::Limit => "limit",
            Self::Neighbour => "neighbour",
            Self::Fragmentation => "fragmentation",
            Self::Capacity => "capacity",
            Self::Unknown => "unknown",
        }
    }
}

/// What was on the device as an allocation failed. The first four are the failing process's own;
/// one that cannot be told apart is null, and is counted in the next.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Held {
    pub tensors_bytes: Option<u64>,
    pub cache_bytes: Option<u64>,
    pub other_libraries_bytes: Option<u64>,
    pub context_and_rest_bytes: Option<u64>,
    /// Largest first.
    pub other_processes: Vec<OtherProcess>,
    pub free_bytes: Option<u64>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct OtherProcess {
    pub pid: Pid,
    pub name: Option<String>,
    pub bytes: u64,
    pub in_job: bool,
}

/// A process that the kernel killed for want of host memory.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct OomKill {
    pub pid: Pid,
    pub name: String,
    pub at_seconds: f64,
    /// The tree's `host_rss`.
    pub host_peak_bytes: Option<u64>,
    /// Of its cgroup; null if only the host's RAM limits it.
    pub limit_bytes: Option<u64>,
}

/// The cache of one process on one device.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Fragmentation {
    pub pid: Pid,
    pub device: Option<String>,
    /// It was seen to grow through the virtual-memory allocator.
    pub expandable_segments: bool,
    /// How often PyTorch emptied its cache to try an allocation again.
    pub retries: u64,
    /// The fullest moment that was read.
    pub at_peak: Pools,
    /// From the fullest moment at which the allocator stood still for long enough.
    pub free_blocks: Option<FreeBlocks>,
    pub last_free_blocks: Option<FreeBlocks>,
}

/// PyTorch's counters at one moment. Blocks of up to 1 MiB come from the small pool.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Pools {
    pub at_seconds: f64,
    pub quality: Quality,
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    /// Null where the moment fell between two readings, so that only the total is known.
    pub small_allocated_bytes: Option<u64>,
    pub small_reserved_bytes: u64,
    pub large_allocated_bytes: Option<u64>,
    pub large_reserved_bytes: u64,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct FreeBlocks {
    pub at_seconds: f64,
    pub quality: Quality,
    /// PyTorch's counters at that moment.
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    pub largest_bytes: u64,
    /// Largest first.
    pub sizes: Vec<SizeCount>,
    /// Free in private pools, such as CUDA graphs', whose blocks are left out of `sizes`.
    pub private_pool_bytes: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct SizeCount {
    pub bytes: u64,
    pub count: u64,
}
