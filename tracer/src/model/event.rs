//! Everything that gputrace learns, as one stream. A report depends on nothing else.

use serde::{Deserialize, Serialize};

use super::{
    Pid, ThreadKey,
    call::Call,
    host::{CgroupMemory, Device, DeviceMemory, Host, Source, Vendor},
    stack::{Origin, SampleId, Stack, StackId},
    torch::{FreeBlocks, TensorChange, TorchCoverage, TorchReading},
};

/// Times are nanoseconds on one monotonic clock.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Event {
    pub at_ns: u64,
    pub what: What,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum What {
    Began(Box<Run>),
    Ended {
        exit_code: Option<u8>,
    },
    /// A source began to work, or with a `problem` stopped or never did.
    Source {
        source: Source,
        problem: Option<String>,
    },
    /// How many events have been lost so far.
    Lost {
        total: u64,
    },
    Process {
        pid: Pid,
        change: ProcessChange,
    },
    Call(TracedCall),
    Tensor {
        pid: Pid,
        change: TensorChange,
    },
    /// PyTorch is about to raise its out-of-memory error. `refusal.bytes` is what was asked for.
    OutOfMemory {
        pid: Pid,
        thread: ThreadKey,
        refusal: TensorChange,
    },
    FreeBlocks {
        pid: Pid,
        blocks: FreeBlocks,
    },
    /// With a name a range begins, and without one the thread's latest of that kind ends.
    Range {
        pid: Pid,
        thread: ThreadKey,
        kind: RangeKind,
        name: Option<String>,
    },
    Stack {
        id: StackId,
        stack: Stack,
    },
    /// The native stack that a sample turned out to be.
    Unwound {
        sample: SampleId,
        stack: StackId,
    },
    /// Readings taken together, from `began_ns` on.
    Torch {
        began_ns: u64,
        readings: Vec<TorchReading>,
    },
    Driver {
        vendor: Vendor,
        version: Option<String>,
        cuda_version: Option<String>,
        devices: Vec<Device>,
    },
    DeviceTotals {
        vendor: Vendor,
        totals: Vec<DeviceTotal>,
    },
    /// One of a device's own figures is missing, or is not to be trusted.
    DeviceFault {
        vendor: Vendor,
        /// [`Device::key`].
        device: u32,
        fault: DeviceFault,
        reason: String,
    },
    /// The process lists of every device of one vendor, asked for from `began_ns` on.
    Charges {
        vendor: Vendor,
        began_ns: u64,
        charges: Vec<Charge>,
    },
    /// What everyone else on the host holds. A workload's `Charges` are of its own processes alone.
    Neighbours {
        vendor: Vendor,
        charges: Vec<Charge>,
    },
    /// Some of what the vendor's driver lists may be the job's, and could not be used.
    ChargesMissing {
        vendor: Vendor,
        reason: String,
    },
    Cgroup(CgroupMemory),
    /// The kernel programs' sum over the tree.
    TreeResident(Resident),
    /// The most that the tree's threads can have held back from that sum, on a kernel where they do.
    ResidentHeldBack {
        bytes: u64,
    },
    /// procfs's figures for every process.
    ResidentSweep(Vec<ResidentSample>),
    /// Page-table walks of every process.
    SharingSweep(Vec<SharingSample>),
    SharingSweepSkipped {
        reason: String,
    },
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Run {
    /// For a run that the daemon found by itself.
    pub workload: Option<super::workload::Identity>,
    pub host: Host,
    /// None for a cgroup.
    pub root: Option<Pid>,
    /// Indices and UUIDs of the only devices to count; empty for all.
    pub devices: Vec<String>,
    /// The wall clock at this event.
    pub began_unix_ns: u64,
    /// As the job's launcher numbers it.
    pub rank: Option<u32>,
    /// The job was running already.
    pub is_attached: bool,
    /// How far the kernel's own count of one process's resident memory can be off.
    pub resident_error_bytes: u64,
    pub detail: Detail,
}

/// What was asked for beyond the peaks. Any of it needs a probe on each tensor.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Detail {
    pub stacks: bool,
    pub phases: bool,
    /// The range whose end ends a step, in place of the optimizer's.
    pub step_on: Option<String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct TracedCall {
    pub pid: Pid,
    pub thread: ThreadKey,
    pub vendor: Vendor,
    pub entered_ns: u64,
    pub origin: Origin,
    pub call: Call,
}

/// How a job marked a range. Ranges of one kind nest on one thread.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RangeKind {
    Nvtx,
    RecordFunction,
    Backward,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessChange {
    Started {
        parent: Pid,
        name: String,
        host_pid: Option<Pid>,
    },
    /// A new program replaced the old one, and with it all the old one's memory.
    Executed(Program),
    /// What a process that was found running is running.
    Described(Program),
    Exited,
    /// Its Python has run the job's last line, and is about to free everything.
    Finalising,
    /// The kernel's out-of-memory killer chose it.
    KilledForMemory,
    /// The tightest limit on the host memory of its cgroup.
    MemoryLimit {
        bytes: u64,
    },
    /// Something that was asked for cannot be had from it.
    Unsupported {
        reason: String,
    },
    ThreadExited(ThreadKey),
    /// The kernel programs' figure for one of its address spaces.
    Resident(Resident),
    ProbedLate(Vendor, Lateness),
    /// It has a GPU library that could not be probed.
    ProbeFailed {
        vendor: Vendor,
        reason: String,
    },
    /// The UUID of each ordinal, as its environment implies.
    VisibleDevices(Vendor, Vec<String>),
    /// The vendor is the one that its PyTorch was built for.
    Torch(Vendor, TorchCoverage),
    Versions {
        python: Option<String>,
        torch: Option<String>,
    },
}

/// How a process came to have a GPU library before that library was probed.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Lateness {
    /// It had the driver when tracing began.
    Attached,
    /// It loaded a copy of the driver that had not been found beforehand.
    LoadedDriver,
    /// It loaded the runtime, and no driver was probed.
    LoadedRuntime,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Program {
    pub name: String,
    /// The script or module that an interpreter runs. No other argument is kept.
    pub script: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Resident {
    pub bytes: u64,
    pub peak_bytes: u64,
    pub peak_at_ns: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct ResidentSample {
    pub pid: Pid,
    pub bytes: u64,
    /// The kernel's high-water mark, which has no time.
    pub high_water_bytes: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct SharingSample {
    pub pid: Pid,
    pub rss_bytes: u64,
    pub pss_bytes: u64,
    pub uss_bytes: u64,
    /// Forked from another process of the tree, with no exec since.
    pub is_forked_worker: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct DeviceTotal {
    /// [`Device::key`].
    pub device: u32,
    pub memory: Option<DeviceMemory>,
    pub utilisation_percent: Option<u32>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceFault {
    Memory,
    Utilisation,
}

/// What the driver charges to one process on one device, whether it is in the tree or not.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Charge {
    /// [`Device::key`].
    pub device: u32,
    /// Zero for a process that cannot be named in gputrace's PID namespace.
    pub pid: Pid,
    pub name: Option<String>,
    /// None where the driver lists the process but will not say.
    pub bytes: Option<u64>,
}
