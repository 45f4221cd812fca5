//! Records of the ring buffer. Each starts with a [`Header`].

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

#[derive(Clone, Copy, Debug, Immutable, IntoBytes, KnownLayout, PartialEq, Eq, TryFromBytes)]
#[repr(u32)]
pub enum Kind {
    /// [`Started`], for a process that was running already.
    Adopted,
    /// [`Started`], for a process that has just made its first probed call.
    Joined,
    /// [`Started`], for a process that has just entered the traced cgroup.
    MovedIn,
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
    /// [`Call`] or [`BriefCall`].
    Call,
    /// A header alone: a thread has entered a library that starts lazily, for the first time.
    FirstCall,
    /// [`TorchDevice`].
    TorchDevice,
    /// [`TorchCopied`].
    TorchCopied,
    /// [`Tensor`].
    Tensor,
    /// [`Tensor`], with no address.
    OutOfMemory,
    /// [`RangeBegan`].
    RangeBegan,
    /// [`RangeEnded`].
    RangeEnded,
    /// A header alone.
    InterpreterFinalising,
    /// A header alone.
    KilledForMemory,
    /// Any record of [`crate::python`].
    Python,
    /// Any record of [`crate::native`].
    NativeStack,
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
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
    pub parent_pid: u32,
    /// Its own pid in the host's namespace, by which some drivers list it.
    pub host_pid: u32,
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

pub const CALL_ARGUMENTS: usize = 6;
pub const CALL_DETAIL_WORDS: usize = 5;

/// A call to a driver or runtime function.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Call {
    pub header: Header,
    pub entered_ns: u64,
    pub row: u32,
    /// The return value; zero for a call reported at entry.
    pub status: i32,
    /// What the cookie asked to be fetched.
    pub result: u64,
    pub arguments: [u64; CALL_ARGUMENTS],
    pub detail: [u64; CALL_DETAIL_WORDS],
    /// The key of the thread's Python stack; zero if it has none or it was not wanted.
    pub python_stack: u64,
}

/// The start of a [`Call`] whose other fields are zero or of no use. Half the size means half the
/// cache lines to take back from the reader, and twice the calls in the ring.
#[repr(C)]
pub struct BriefCall {
    pub header: Header,
    pub entered_ns: u64,
    pub row: u32,
    pub status: i32,
    pub result: u64,
    pub arguments: [u64; 3],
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
    /// A driver call, a refusal or the edge of a range.
    Moment,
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

/// One of PyTorch's own reports of an allocation, a free or a refusal.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Tensor {
    pub header: Header,
    pub address: u64,
    /// Negative for a free.
    pub bytes: i64,
    /// The device's totals afterwards.
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    /// As in [`Call`].
    pub python_stack: u64,
    pub ordinal: u32,
    /// Non-zero on a thread that PyTorch has named as one of autograd's.
    pub is_autograd_thread: u32,
}

/// How a job marks a range. It is the cookie of the probes on both edges.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes, KnownLayout, PartialEq, Eq, TryFromBytes)]
#[repr(u64)]
pub enum RangeKind {
    /// The name is a C string in the first argument.
    Nvtx,
    /// The first argument points at attributes, which may name it.
    NvtxAttributes,
    /// The name is a wide string, and is not read.
    NvtxWide,
    /// The name is a `std::string` in the first argument after the hidden result.
    RecordFunction,
    /// It has no name.
    Backward,
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RangeBegan {
    pub header: Header,
    /// A [`RangeKind`].
    pub kind: u64,
    /// Ended by a zero.
    pub name: [u8; 128],
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RangeEnded {
    pub header: Header,
    /// A [`RangeKind`].
    pub kind: u64,
}
