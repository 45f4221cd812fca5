//! The processes of the job: those that live, and a bounded record of those that have ended.

use rustc_hash::FxHashMap;

use super::{
    devices::DeviceId,
    gauge::Span,
    gpu::GpuProcess,
    scope::{Gauges, Usage},
};
use crate::model::{Pid, event::Program, figure::Metric, host::Vendor};

/// Past twice this many ended processes, only this many are kept: the largest.
const ENDED_KEPT: usize = 10_000;
/// The same in the daemon, which has many ledgers and runs for months.
const FEW_ENDED_KEPT: usize = 32;

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub program: Program,
    /// Its place in the order of starting, which a pid does not give.
    pub serial: u64,
    pub started_ns: u64,
    pub ended_ns: Option<u64>,
    pub gauges: Gauges,
    /// The sum over its vendors.
    pub usage: Option<Box<Usage>>,
    /// Its own peaks on each device.
    pub shares: Vec<Share>,
    pub killed_for_memory_ns: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    /// The kernel's high-water mark when it was first read.
    pub first_high_water_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub device: DeviceId,
    pub allocations_peak_bytes: u64,
    pub charged_peak_bytes: u64,
}

pub struct LiveProcess {
    pub process: Process,
    pub host_pid: Option<Pid>,
    /// One for each vendor that it has to do with, which for most processes is none.
    pub gpus: Vec<GpuProcess>,
    /// The one that its PyTorch was built for.
    pub torch_vendor: Vendor,
}

#[derive(Default)]
pub struct Tree {
    pub live: FxHashMap<Pid, LiveProcess>,
    pub ended: Vec<Process>,
    /// Where in `ended` each pid's latest process is. Its last figure comes after its exit.
    ended_positions: FxHashMap<Pid, usize>,
    pub started: u64,
    pub most_at_once: usize,
    pub keeps_few: bool,
    /// For the gauges of processes yet to start.
    pub span: Span,
}

impl Tree {
    pub fn start(&mut self, pid: Pid, parent: Pid, name: String, host_pid: Option<Pid>, at_ns: u64) {
        let script = self.live.get(&parent).and_then(|parent| parent.process.program.script.clone());
        let memory_limit_bytes = self.live.get(&parent).and_then(|parent| parent.process.memory_limit_bytes);
        let process = Process {
            pid,
            parent,
            program: Program { name, script },
            serial: self.started,
            started_ns: at_ns,
            ended_ns: None,
            gauges: Gauges::within(self.span),
            usage: None,
            shares: Vec::new(),
            killed_for_memory_ns: None,
            memory_limit_bytes,
            first_high_water_bytes: None,
        };
        self.live.insert(
            pid,
            LiveProcess { process, host_pid, gpus: Vec::new(), torch_vendor: Vendor::default() },
        );
        self.started += 1;
        self.most_at_once = self.most_at_once.max(self.live.len());
    }

    pub fn bury(&mut self, process: Process) {
        let kept = if self.keeps_few { FEW_ENDED_KEPT } else { ENDED_KEPT };
        if self.ended.len() >= 2 * kept {
            self.ended.sort_by_cached_key(|process| {
                let size =
                    [Metric::GpuProcess, Metric::HostRss].map(|metric| process.gauges[metric].peak_bytes());
                std::cmp::Reverse((process.killed_for_memory_ns.is_some(), size))
            });
            self.ended.truncate(kept);
            self.ended_positions.clear();
        }
        self.ended_positions.insert(process.pid, self.ended.len());
        self.ended.push(process);
    }

    /// Gives back the room that was kept for more processes.
    pub fn shrink(&mut self) {
        self.live.shrink_to_fit();
        self.ended.shrink_to_fit();
    }

    /// The process that has this pid, or else the last one that had it.
    pub fn latest(&mut self, pid: Pid) -> Option<&mut Process> {
        match self.live.get_mut(&pid) {
            Some(live) => Some(&mut live.process),
            None => self.ended.get_mut(*self.ended_positions.get(&pid)?),
        }
    }

    /// When the last process with this pid ended, if none has it now.
    pub fn ended_ns(&self, pid: Pid) -> Option<u64> {
        self.ended.get(*self.ended_positions.get(&pid).filter(|_| !self.live.contains_key(&pid))?)?.ended_ns
    }

    pub fn has_ended(&self, pid: Pid) -> bool {
        self.ended_ns(pid).is_some()
    }

    /// Whether the pid was one of the job's at that time, rather than a later stranger's.
    pub fn had(&self, pid: Pid, at_ns: u64) -> bool {
        self.live.contains_key(&pid) || self.ended_ns(pid).is_some_and(|ended_ns| at_ns <= ended_ns)
    }

    /// The job's process that has this pid in the host's namespace.
    pub fn by_host_pid(&self, host_pid: Pid) -> Option<Pid> {
        self.live.values().find(|live| live.host_pid == Some(host_pid)).map(|live| live.process.pid)
    }
}

impl Process {
    /// Replaces one vendor's part of its usage.
    pub fn exchange(&mut self, old: &Usage, new: &Usage, at_ns: u64) {
        let usage = self.usage.get_or_insert_default();
        usage.exchange(old, new);
        self.gauges.follow(usage, at_ns);
    }
}
