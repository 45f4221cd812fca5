//! What a call to a GPU driver or runtime did, whichever function it was.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::Ordinal;

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MemoryKind {
    Device,
    /// Device memory from a stream-ordered pool, which may keep it after a free.
    Pooled,
    Managed,
    Pinned,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    Initialise,
    /// On the calling thread's current device.
    Allocate {
        kind: MemoryKind,
        address: u64,
        bytes: u64,
    },
    Free {
        address: u64,
    },
    /// Ordinary host memory was page-locked.
    Register {
        address: u64,
        bytes: u64,
    },
    Unregister {
        address: u64,
    },
    /// Physical memory with no address yet: on the device `ordinal`, or else on the host.
    Create {
        handle: u64,
        bytes: u64,
        ordinal: Option<Ordinal>,
    },
    Map {
        address: u64,
        bytes: u64,
        handle: u64,
    },
    Unmap {
        address: u64,
        bytes: u64,
    },
    /// One more reference to the memory mapped at `address`.
    Retain {
        address: u64,
        handle: u64,
    },
    Release {
        handle: u64,
    },
    /// A pool is told how much freed memory to keep.
    KeepInPool {
        keeps: bool,
    },
    /// A pool gives back some of what it kept.
    TrimPool,
    Context(ContextCall),
    /// The driver told the job which hardware an ordinal is.
    Identify {
        ordinal: Ordinal,
        uuid: String,
    },
    Fail(Failure),
    /// An allocator whose memory cannot be followed.
    Unmodelled {
        function: Cow<'static, str>,
    },
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ContextCall {
    RetainPrimary {
        context: u64,
        ordinal: Ordinal,
    },
    ReleasePrimary {
        ordinal: Ordinal,
    },
    ResetPrimary {
        ordinal: Ordinal,
    },
    /// Also makes it current.
    Create {
        context: u64,
        ordinal: Ordinal,
    },
    Destroy {
        context: u64,
    },
    Set {
        context: u64,
    },
    Push {
        context: u64,
    },
    Pop,
    /// The runtime's way to choose a device.
    SetDevice {
        ordinal: Ordinal,
    },
}

/// An allocation that was refused.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Failure {
    pub function: Cow<'static, str>,
    pub kind: MemoryKind,
    pub bytes: u64,
    pub error_code: i32,
    /// Where the call names its device.
    pub ordinal: Option<Ordinal>,
}

impl Failure {
    /// The same in the driver and the runtime.
    pub const OUT_OF_MEMORY: i32 = 2;
}
