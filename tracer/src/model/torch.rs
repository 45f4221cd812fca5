//! Readings of PyTorch's caching allocator.

use serde::{Deserialize, Serialize};

use super::{Ordinal, Pid};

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
    pub consistency: Consistency,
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
        /// Whether it had set up its devices before it was found.
        was_running: bool,
    },
    Unreadable {
        reason: String,
    },
}
