//! Records of the ring buffer. Each starts with a [`Header`].

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

#[derive(Clone, Copy, Debug, Immutable, IntoBytes, KnownLayout, PartialEq, Eq, TryFromBytes)]
#[repr(u32)]
pub enum Kind {
    /// [`Started`], for a process that was running already.
    Adopted,
    /// [`Started`].
    Forked,
    /// [`Executed`].
    Executed,
    /// A header alone.
    Exited,
    /// A header alone; only for threads that made a probed call.
    ThreadExited,
    /// [`AddressSpaceFreed`].
    AddressSpaceFreed,
    /// [`Call`].
    Call,
    /// [`TorchDevice`].
    TorchDevice,
    /// [`TorchCopied`].
    TorchCopied,
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// A [`Kind`].
    pub kind: u32,
    /// In the loader's namespace.
    pub pid: u32,
    /// `CLOCK_MONOTONIC`.
    pub at_ns: u64,
    /// In the host's namespace: good only for telling threads apart.
    pub thread: u64,
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Started {
    pub header: Header,
    pub parent_pid: u64,
    pub name: [u8; 16],
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Executed {
    pub header: Header,
    pub name: [u8; 16],
    pub arguments_len: u64,
    /// The start of the command line, each argument ended by a zero.
    pub arguments: [u8; 256],
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct AddressSpaceFreed {
    pub header: Header,
    pub peak_pages: i64,
    pub peak_at_ns: u64,
}

pub const CALL_ARGUMENTS: usize = 5;

/// A call to a driver or runtime function.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Call {
    pub header: Header,
    pub entered_ns: u64,
    pub arguments: [u64; CALL_ARGUMENTS],
    /// What the cookie asked to be fetched.
    pub fetched: [u64; 2],
    pub row: u32,
    /// The return value; zero for a call reported at entry.
    pub status: i32,
}

/// Enough of a device allocator to hold its statistics in every known layout, with room to move.
pub const TORCH_WINDOW_BYTES: usize = 1280;

/// Devices of one process whose counters are copied.
pub const TORCH_DEVICES: u64 = 32;

/// The first bytes of one of PyTorch's device allocators.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TorchDevice {
    pub header: Header,
    pub ordinal: u64,
    pub window: [u8; TORCH_WINDOW_BYTES],
}

/// Why PyTorch's counters were copied.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes, KnownLayout, PartialEq, Eq, TryFromBytes)]
#[repr(u32)]
pub enum TorchTrigger {
    DriverCall,
    PeakReset,
    Exit,
    /// An exec that may yet fail.
    Exec,
    FatalSignal,
}

/// Closes the [`TorchDevice`] records that this thread has just written.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TorchCopied {
    pub header: Header,
    /// A [`TorchTrigger`].
    pub trigger: u32,
    /// Non-zero if the allocators were found and each one in use was copied.
    pub is_whole: u32,
}
