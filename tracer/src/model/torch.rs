//! Readings of PyTorch's caching allocator.

use serde::{Deserialize, Serialize};

use super::{Ordinal, Pid, stack::Caller};

/// One of PyTorch's counters. The peak reaches back to the job's last reset of it.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Counter {
    pub bytes: u64,
    pub peak_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct DeviceCounters {
    pub ordinal: Ordinal,
    pub allocated: Counter,
    pub reserved: Counter,
    /// The parts of those in the pool for blocks of up to 1 MiB.
    pub small_allocated_bytes: u64,
    pub small_reserved_bytes: u64,
    /// How often the cache was emptied to try an allocation again.
    pub retries: u64,
    pub consistency: Consistency,
}

/// PyTorch's own report of one allocation or free.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct TensorChange {
    pub ordinal: Ordinal,
    pub address: u64,
    /// Negative for a free.
    pub bytes: i64,
    /// The device's totals afterwards.
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    pub caller: Caller,
}

/// The cache of one device, block by block, at a moment when the allocator stood still.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FreeBlocks {
    pub counters: DeviceCounters,
    /// Each size and how many blocks have it, largest first.
    pub sizes: Vec<(u64, u64)>,
    /// Free bytes in private pools, whose blocks are not listed.
    pub private_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Consistency {
    /// The allocator was idle.
    #[default]
    Settled,
    /// The counters agree with each other, but the allocator was in the middle of a call.
    Busy,
    /// Caught between two updates: only the peaks can be used.
    Torn,
}

/// Why the counters were read.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Occasion {
    Poll,
    /// Just before a driver call took effect, or before the job reset its peaks.
    Probe,
    /// The process is about to be killed or to exec, though either may yet not happen.
    LikelyEnd,
    /// The process is exiting, or tracing is; nothing later counts.
    End,
}

/// The devices that one process has used, read together.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct TorchReading {
    pub pid: Pid,
    pub occasion: Occasion,
    /// False if a device could not be read.
    pub is_whole: bool,
    pub devices: Vec<DeviceCounters>,
}

/// How closely one process's PyTorch is followed.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TorchCoverage {
    Followed {
        /// Whether peak resets are probed.
        sees_resets: bool,
        /// Whether its out-of-memory errors are.
        sees_errors: bool,
        /// Whether it had set up its devices before it was found.
        was_running: bool,
    },
    /// It takes each tensor from the driver's pool, and keeps no peaks of its own.
    Pooled,
    Unreadable {
        reason: String,
    },
}
