//! The parts of the report that go by source line, by phase and by time.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Peaks, SizeCount, Utilisation};
use crate::model::{
    Pid,
    figure::{Figure, Metric},
    stack::Frame,
};

/// All the memory that was taken through one stack.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Holder {
    pub bytes: u64,
    /// Tensors or allocations; null for memory from before the attach.
    pub count: Option<u64>,
    /// The largest few.
    pub sizes: Vec<SizeCount>,
    pub origin: HolderOrigin,
    /// The Python stack, innermost first.
    pub stack: Vec<Frame>,
    pub stack_is_cut: bool,
    /// For driver allocations, innermost first.
    pub native_stack: Vec<Frame>,
    pub native_stack_is_cut: bool,
    /// Since when it has held something, and when it last took more.
    pub since_seconds: f64,
    pub newest_seconds: f64,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HolderOrigin {
    Python,
    /// The threads of the backward pass, which have no Python frames.
    Backward,
    /// Any other thread with no Python frames.
    Native,
    /// Its stack was past a limit, or was lost.
    Cut,
    BeforeAttach,
}

/// The peak that `holders` add up to.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct HoldersPeak {
    /// `torch_allocated`, or without PyTorch's tensors `gpu_allocations`.
    pub metric: Metric,
    pub figure: Figure,
}

/// Every range of one name. Its memory is that of the process that marked it, and its times are
/// the host's: the device may still be working when a range ends.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Phase {
    pub name: String,
    pub count: u64,
    pub seconds: f64,
    pub peak: Peaks,
    /// Bytes as the first range began, and as the last ended.
    pub before: BTreeMap<Metric, u64>,
    pub after: BTreeMap<Metric, u64>,
    /// After less before, summed over the ranges.
    pub change: BTreeMap<Metric, i64>,
    /// Null unless a range outlasted the second over which the driver may average.
    pub utilisation: Option<Utilisation>,
    pub device_memory: Option<DeviceMemory>,
}

/// In use on the process's devices, neighbours included, as polled.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct DeviceMemory {
    pub mean_bytes: u64,
    pub max_bytes: u64,
}

/// From the end of one optimizer step, or of the range named by `--step-on`, to the next.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Step {
    pub index: u64,
    pub pid: Pid,
    /// When it ended.
    pub at_seconds: f64,
    pub seconds: f64,
    pub peak: Peaks,
    /// Bytes held as it ended.
    pub after: BTreeMap<Metric, u64>,
    /// Live tensors as it ended; null after a late attach.
    pub tensors: Option<u64>,
    pub new_peak: bool,
}

/// Over every step, listed or not. The sizes are of the steps' peaks.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct StepSummary {
    pub cut_on: String,
    pub metric: Metric,
    pub count: u64,
    pub peak_bytes: u64,
    pub peak_step: u64,
    pub mean_bytes: u64,
    pub minimum_bytes: u64,
    pub final_bytes: u64,
    /// From the second step, since the first also makes the optimizer's state, to the last.
    pub growth_bytes: i64,
}

/// The tree's levels over time. Each value is the highest within its interval.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Timeline {
    pub start_seconds: f64,
    pub interval_seconds: f64,
    pub bytes: BTreeMap<Metric, Vec<u64>>,
    pub utilisation_percent: Vec<u64>,
    /// Single ranges in order of starting: all of them, or the longest.
    pub ranges: Vec<Range>,
    /// The driver's own readings of the device that the job used most.
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Range {
    /// Its position in `phases`.
    pub phase: usize,
    pub pid: Pid,
    /// Tells threads apart, and is not an id that any tool shows.
    pub thread: u32,
    pub at_seconds: f64,
    pub seconds: f64,
}

/// In a long run it stands for several readings, and has their highest figures.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Sample {
    pub at_seconds: f64,
    pub used_bytes: u64,
    pub utilisation_percent: u32,
}
