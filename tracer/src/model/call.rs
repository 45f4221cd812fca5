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
    /// Device memory whose size is worked out from a description, without the driver's padding.
    Array,
    Managed,
    Pinned,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    Initialise,
    Allocate {
        kind: MemoryKind,
        address: u64,
        bytes: u64,
        via: Via,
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
    /// Physical memory with no address yet.
    Create {
        handle: u64,
        bytes: u64,
        via: Via,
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
    /// The memory now also lives for as long as a file descriptor does.
    Export {
        handle: u64,
    },
    /// A pool is told how much freed memory to keep.
    KeepInPool {
        pool: u64,
        threshold_bytes: u64,
    },
    /// The pool that a device's streams allocate from.
    NamePool {
        pool: u64,
        ordinal: Ordinal,
    },
    /// The pool that they allocate from unless they are given another.
    NameDefaultPool {
        pool: u64,
        ordinal: Ordinal,
    },
    /// A pool of managed memory, and where that prefers to be.
    NameManagedPool {
        pool: u64,
        via: Via,
    },
    /// A pool gives back some of what it kept.
    TrimPool,
    /// It gives back all of that. What was allocated from it lives on.
    DestroyPool {
        pool: u64,
    },
    Context(ContextCall),
    /// The driver told the job which hardware an ordinal is.
    Identify {
        ordinal: Ordinal,
        uuid: String,
    },
    /// The same, for a device that is named by a handle.
    Locate {
        device: u64,
        bus_id: String,
    },
    Fail(Failure),
    /// A function that may or may not free some of the live allocations.
    MayFree {
        function: Cow<'static, str>,
    },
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
    /// A green context is a view of its device's primary context, and holds a reference to that.
    CreateGreen {
        green: u64,
        ordinal: Ordinal,
    },
    DestroyGreen {
        green: u64,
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
    /// The runtime's way to destroy the current device's context.
    ResetCurrent,
    /// A stream, pool or context that stands for another place from now on.
    Alias {
        handle: u64,
        via: Via,
    },
    Forget {
        handle: u64,
    },
    /// Stream-ordered allocations only add to a graph while one is being captured.
    BeginCapture,
    EndCapture,
}

/// An allocation that was refused.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Failure {
    pub function: Cow<'static, str>,
    pub kind: MemoryKind,
    pub bytes: u64,
    pub error_code: i32,
    pub is_out_of_memory: bool,
    pub via: Via,
}

impl Failure {
    /// Whether a device ran out of memory, rather than the host, or the call being wrong.
    pub fn is_device_full(&self) -> bool {
        self.is_out_of_memory && self.kind != MemoryKind::Pinned
    }
}

/// How a call says where its memory goes.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Via {
    /// The calling thread's current device.
    Thread,
    Ordinal(Ordinal),
    Host,
    Stream(u64),
    /// A pool, or a device of Level Zero's.
    Handle(u64),
}
