//! Training or inference steps: those of one process, cut at the end of one named range.

use std::collections::VecDeque;

use super::{
    phases::{Levels, Peaks},
    timeline::{Series, TREND_BUCKETS},
};
use crate::model::{Pid, figure::Metric};

/// PyTorch wraps every optimizer's step in a range whose name starts so.
const OPTIMIZER_STEP: &str = "Optimizer.step#";
/// The first and the latest steps are listed; the summary covers them all.
const FIRST_KEPT: usize = 1000;
const LATEST_KEPT: usize = 9000;

#[derive(Clone, Debug)]
pub struct Step {
    pub index: u64,
    pub pid: Pid,
    pub began_ns: u64,
    pub ended_ns: u64,
    pub peaks: Peaks,
    pub after: Levels,
    pub tensors: Option<u64>,
    pub is_new_peak: bool,
}

impl Step {
    /// What steps are judged by: tensors, or without PyTorch the driver's allocations.
    pub fn leading_metric(&self) -> Metric {
        if self.peak_of(Metric::TorchAllocated) > 0 { Metric::TorchAllocated } else { Metric::GpuAllocations }
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak_of(self.leading_metric())
    }

    fn peak_of(&self, metric: Metric) -> u64 {
        self.peaks[metric as usize].map_or(0, |peak| peak.bytes)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Steps {
    /// The range that ends a step: the one asked for, or else the first optimizer's.
    pub cut_on: Option<String>,
    /// Ranks step together, so the first to step stands for them all.
    leader: Option<Pid>,
    first: Vec<Step>,
    latest: VecDeque<Step>,
    /// All that were taken, and those inside the window.
    pub taken: u64,
    pub count: u64,
    pub highest: Option<Step>,
    pub lowest_peak_bytes: u64,
    pub sum_of_peaks_bytes: u128,
    /// What was held between steps, by step rather than by time.
    pub floor: Option<Series>,
}

impl Steps {
    /// `floor` takes a step's index as so many nanoseconds that each starts in its own bucket.
    pub const FLOOR_NS_A_STEP: u64 = 1 << 20;

    pub fn is_cut_by(&mut self, pid: Pid, name: &str) -> bool {
        if self.cut_on.is_none() && name.starts_with(OPTIMIZER_STEP) {
            self.cut_on = Some(name.to_owned());
        }
        self.cut_on.as_deref() == Some(name) && *self.leader.get_or_insert(pid) == pid
    }

    pub fn forget(&mut self, pid: Pid) {
        self.leader.take_if(|leader| *leader == pid);
    }

    pub fn add(
        &mut self,
        pid: Pid,
        (began_ns, ended_ns): (u64, u64),
        peaks: Peaks,
        after: Levels,
        tensors: Option<u64>,
        is_inside_window: bool,
    ) {
        self.taken += 1;
        if !is_inside_window {
            return;
        }
        let mut step = Step {
            index: self.taken - 1,
            pid,
            began_ns,
            ended_ns,
            peaks,
            after,
            tensors,
            is_new_peak: false,
        };
        let peak_bytes = step.peak_bytes();
        step.is_new_peak = self.highest.as_ref().is_none_or(|highest| peak_bytes > highest.peak_bytes());
        if step.is_new_peak {
            self.highest = Some(step.clone());
        }
        self.lowest_peak_bytes =
            if self.count == 0 { peak_bytes } else { self.lowest_peak_bytes.min(peak_bytes) };
        self.sum_of_peaks_bytes += u128::from(peak_bytes);
        let floor = self.floor.get_or_insert_with(|| Series::new(0, TREND_BUCKETS));
        floor.spike(after[step.leading_metric() as usize], self.count * Self::FLOOR_NS_A_STEP);
        self.count += 1;
        if self.first.len() < FIRST_KEPT {
            return self.first.push(step);
        }
        if self.latest.len() >= LATEST_KEPT {
            self.latest.pop_front();
        }
        self.latest.push_back(step);
    }

    pub fn listed(&self) -> impl DoubleEndedIterator<Item = &Step> {
        self.first.iter().chain(&self.latest)
    }
}
