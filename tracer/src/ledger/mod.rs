//! Adds up events. It reads no file and no clock, so the same events always give the same figures.

mod allocations;
mod contexts;
pub mod devices;
pub mod failures;
pub mod fragmentation;
pub mod gauge;
pub mod gpu;
pub mod holders;
pub mod host_memory;
pub mod make_up;
pub mod outsiders;
pub mod phases;
pub mod scope;
pub mod steps;
pub mod timeline;
pub mod tree;

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::model::{
    Pid,
    call::Call,
    event::{Charge, Event, Lateness, ProcessChange, Run, TracedCall, What},
    figure::{Metric, Quality},
    host::{Host, Source},
    stack::{Caller, SampleId, Stack, StackId},
    torch::{TorchCoverage, TorchReading},
};
use devices::Totals;
use failures::Failures;
use gauge::{Doubt, Peak};
use gpu::{GpuProcess, Sight};
use holders::Holders;
use host_memory::{HostMemory, follow_resident};
use outsiders::Outsiders;
use phases::Phases;
use scope::Gauges;
use timeline::Timeline;
use tree::{LiveProcess, Process, Tree};

/// Each reason may name a file, and a job can load any number of those.
const MAX_UNSUPPORTED: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct SourceState {
    pub has_worked: bool,
    /// The first one. It stays, since what was missed meanwhile stays missed.
    pub problem: Option<String>,
}

#[derive(Default)]
pub struct Ledger {
    pub run: Option<Run>,
    /// What is learned of the host while the job runs.
    pub versions: Host,
    pub began_ns: u64,
    pub now_ns: u64,
    pub exit_code: Option<u8>,
    pub sources: BTreeMap<Source, SourceState>,
    pub lost_events: u64,
    pub tree: Tree,
    pub totals: Totals,
    pub host_memory: HostMemory,
    pub failures: Failures,
    pub outsiders: Outsiders,
    pub phases: Phases,
    pub has_traced_tensors: bool,
    pub stacks: FxHashMap<StackId, Stack>,
    pub unwound: FxHashMap<SampleId, StackId>,
    /// Why some of what was asked for is missing.
    pub unsupported: BTreeSet<String>,
}

impl Ledger {
    pub fn apply(&mut self, event: Event) {
        // Sources are merged as they arrive, so an event may be stamped a little before the last.
        self.now_ns = self.now_ns.max(event.at_ns);
        let at_ns = event.at_ns;
        match event.what {
            What::Began(run) => self.begin(*run, at_ns),
            What::Ended { exit_code } => self.exit_code = exit_code,
            What::Source { source, problem } => {
                let state = self.sources.entry(source).or_default();
                state.has_worked |= problem.is_none();
                state.problem = state.problem.take().or(problem);
            }
            What::Lost { total } => self.lost_events = total,
            What::Process { pid, change } => self.change_process(pid, change, at_ns),
            What::Call(traced) => self.call(traced, at_ns),
            What::Tensor { pid, mut change } => {
                // Older versions of PyTorch do not name the threads of the backward pass.
                if change.caller == Caller::Native && self.phases.is_in_backward(pid) {
                    change.caller = Caller::Backward;
                }
                self.has_traced_tensors = true;
                self.with_gpu(pid, |gpu, _, totals| gpu.change_tensor(change, at_ns, totals))
            }
            What::OutOfMemory { pid, thread, refusal } => self.refuse_tensor(pid, thread, refusal, at_ns),
            What::FreeBlocks { pid, blocks } => self.read_free_blocks(pid, blocks, at_ns),
            What::Range { pid, thread, kind, name } => self.mark_range(pid, thread, kind, name),
            What::Stack { id, stack } => {
                self.stacks.insert(id, stack);
            }
            What::Unwound { sample, stack } => {
                self.unwound.insert(sample, stack);
            }
            What::Torch { began_ns, readings } => self.read_torch(&readings, began_ns, at_ns),
            What::Driver { version, cuda_version, devices } => {
                (self.versions.driver_version, self.versions.cuda_version) = (version, cuda_version);
                devices.into_iter().for_each(|device| self.totals.describe(device));
            }
            What::DeviceTotals(readings) => {
                self.totals.read(&readings, at_ns);
                self.sample_phases();
            }
            What::Charges { began_ns, charges } => self.charge(charges, began_ns, at_ns),
            What::TreeResident(resident) => self.follow_tree_resident(resident, at_ns),
            What::ResidentSweep(samples) => self.sweep_resident(&samples, at_ns),
            What::SharingSweep(samples) => self.sweep_sharing(&samples, at_ns),
            What::SharingSweepSkipped { reason } => self.skip_sharing_sweep(reason),
        }
        self.totals.settle(self.now_ns);
    }

    fn begin(&mut self, run: Run, at_ns: u64) {
        if run.detail.stacks {
            (self.totals.tensor_holders, self.totals.allocation_holders) =
                (Some(Holders::default()), Some(Holders::default()));
        }
        self.totals.timeline = Timeline::starting_at(at_ns);
        self.phases.steps.cut_on = run.detail.step_on.clone();
        (self.run, self.began_ns) = (Some(run), at_ns);
    }

    pub fn is_active(&self, source: Source) -> bool {
        self.sources.get(&source).is_some_and(|state| state.has_worked)
    }

    /// Whether a live process is known to hold GPU memory of its own.
    pub fn uses_gpu(&self, pid: Pid) -> bool {
        self.gpu(pid).is_some_and(GpuProcess::is_in_use)
    }

    /// Whether some process's figure from the driver no longer holds.
    pub fn wants_charges(&self) -> bool {
        self.totals.tree.usage.uncharged_processes > 0 || self.failures.awaits_charges()
    }

    fn gpu(&self, pid: Pid) -> Option<&GpuProcess> {
        self.tree.live.get(&pid)?.gpu.as_deref()
    }

    pub fn is_attached(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.is_attached)
    }

    pub fn resident_error_bytes(&self) -> u64 {
        self.run.as_ref().map_or(0, |run| run.resident_error_bytes)
    }

    /// The totals and every process in order of starting, as they would stand if all ended now.
    pub fn concluded(&self) -> (Totals, Vec<Process>) {
        let mut totals = self.totals.clone();
        let mut live: Vec<_> = self.tree.live.values().collect();
        live.sort_by_key(|live| live.process.serial);
        let mut processes = self.tree.ended.clone();
        for live in live {
            let mut process = live.process.clone();
            if let Some(gpu) = &live.gpu {
                gpu.conclude(&mut process, &mut totals);
            }
            processes.push(process);
        }
        processes.sort_by_key(|process| process.serial);
        (totals, processes)
    }

    /// Changes a live process's GPU state, and publishes it if `change` says that it may differ.
    fn with_gpu(&mut self, pid: Pid, change: impl FnOnce(&mut GpuProcess, &mut Gauges, &mut Totals) -> bool) {
        let sight = if self.is_active(Source::AllocatorProbes) { Sight::Whole } else { Sight::None };
        let Some(LiveProcess { process, gpu }) = self.tree.live.get_mut(&pid) else { return };
        let gpu = gpu.get_or_insert_with(|| Box::new(GpuProcess::new(sight)));
        if change(gpu, &mut process.gauges, &mut self.totals) {
            gpu.publish(&mut process.gauges, &mut self.totals, self.now_ns);
            self.phases.observe(pid, &process.gauges, self.now_ns);
        }
    }

    fn withdraw_gpu(&mut self, pid: Pid) {
        if let Some(live) = self.tree.live.get_mut(&pid)
            && let Some(gpu) = live.gpu.take()
        {
            self.phases.close(pid, self.now_ns);
            gpu.withdraw(&mut live.process, &mut self.totals, self.now_ns);
        }
    }

    fn end_process(&mut self, pid: Pid, at_ns: u64) {
        self.withdraw_gpu(pid);
        if let Some(LiveProcess { mut process, .. }) = self.tree.live.remove(&pid) {
            process.ended_ns = Some(at_ns);
            for metric in [Metric::HostRss, Metric::HostPss, Metric::HostUss] {
                process.gauges[metric].bytes = Some(0);
            }
            self.tree.bury(process);
        }
    }

    fn change_process(&mut self, pid: Pid, change: ProcessChange, at_ns: u64) {
        match change {
            ProcessChange::Started { parent, name } => {
                // A live process with this pid is one whose exit was lost.
                self.end_process(pid, at_ns);
                self.tree.start(pid, parent, name, at_ns);
                // Should it use the PyTorch that it inherits and never be read, that must show.
                if self.gpu(parent).is_some_and(GpuProcess::has_torch) {
                    let inherited = TorchCoverage::Followed {
                        sees_resets: false,
                        sees_errors: false,
                        was_running: false,
                    };
                    self.change_process(pid, ProcessChange::Torch(inherited), at_ns);
                }
            }
            ProcessChange::Executed(program) => {
                self.withdraw_gpu(pid);
                self.change_process(pid, ProcessChange::Described(program), at_ns);
            }
            ProcessChange::Described(program) => {
                if let Some(live) = self.tree.live.get_mut(&pid) {
                    live.process.program = program;
                }
            }
            ProcessChange::Exited => self.end_process(pid, at_ns),
            ProcessChange::Finalising => self.with_gpu(pid, |gpu, _, totals| {
                gpu.finalise(totals);
                false
            }),
            ProcessChange::KilledForMemory => {
                if let Some(process) = self.tree.latest(pid) {
                    process.killed_for_memory_ns.get_or_insert(at_ns);
                }
            }
            ProcessChange::MemoryLimit { bytes } => {
                if let Some(process) = self.tree.latest(pid) {
                    process.memory_limit_bytes = Some(bytes);
                }
            }
            ProcessChange::Unsupported { reason } => {
                if self.unsupported.len() < MAX_UNSUPPORTED {
                    self.unsupported.insert(reason);
                }
            }
            ProcessChange::ThreadExited(thread) => self.with_gpu(pid, |gpu, _, _| {
                gpu.forget_thread(thread);
                false
            }),
            ProcessChange::Resident(resident) => {
                if let Some(process) = self.tree.latest(pid) {
                    follow_resident(&mut process.gauges[Metric::HostRss], resident);
                }
            }
            ProcessChange::ProbedLate(lateness) => self.probed_late(pid, lateness),
            ProcessChange::ProbeFailed { reason } => {
                if self.tree.has_ended(pid) {
                    return self.doubt_ended(pid, &Doubt::new(Quality::Partial, reason));
                }
                self.with_gpu(pid, |gpu, _, _| {
                    gpu.probe_failed(reason);
                    true
                });
            }
            ProcessChange::VisibleDevices(uuids) => self.with_gpu(pid, |gpu, _, totals| {
                gpu.imply_devices(&uuids, totals);
                true
            }),
            ProcessChange::Torch(coverage) => self.with_gpu(pid, |gpu, _, _| {
                gpu.cover_torch(coverage);
                false
            }),
            ProcessChange::Versions { python, torch } => {
                self.versions.python_version = self.versions.python_version.take().or(python);
                self.versions.torch_version = self.versions.torch_version.take().or(torch);
            }
        }
    }

    fn probed_late(&mut self, pid: Pid, lateness: Lateness) {
        if self.tree.has_ended(pid) && lateness != Lateness::LoadedRuntime {
            let reason = "a process loaded CUDA and ended before the probes were in place";
            return self.doubt_ended(pid, &Doubt::new(Quality::Partial, reason));
        }
        self.with_gpu(pid, |gpu, _, _| {
            gpu.probed_late(lateness);
            false
        });
    }

    fn doubt_ended(&mut self, pid: Pid, doubt: &Doubt) {
        let scopes =
            self.totals.devices.iter_mut().map(|device| &mut device.scope).chain([&mut self.totals.tree]);
        for gauges in scopes
            .map(|scope| &mut scope.gauges)
            .chain(self.tree.latest(pid).map(|process| &mut process.gauges))
        {
            gauges.doubt(gpu::TRACED_METRICS, doubt);
        }
    }

    fn call(&mut self, traced: TracedCall, at_ns: u64) {
        self.with_gpu(traced.pid, |gpu, _, totals| gpu.apply(&traced, at_ns, totals));
        if let Call::Fail(failure) = traced.call {
            self.refuse_call(traced.pid, traced.thread, failure, traced.origin.caller, at_ns);
        }
    }

    fn read_torch(&mut self, readings: &[TorchReading], began_ns: u64, at_ns: u64) {
        const METRICS: [Metric; 2] = [Metric::TorchAllocated, Metric::TorchReserved];
        let offer = |gauges: &mut Gauges, sums: [u64; 2]| {
            for (metric, bytes) in METRICS.into_iter().zip(sums).filter(|(_, bytes)| *bytes > 0) {
                gauges[metric].saw(Peak::new(bytes, at_ns));
            }
        };
        // Only readings taken together make a total of one moment.
        let mut tree_sums = [0; 2];
        let mut device_sums = BTreeMap::new();
        for reading in readings {
            self.with_gpu(reading.pid, |gpu, own, totals| {
                let mut own_sums = [0; 2];
                for (device, counters) in gpu.read_torch(reading, began_ns, at_ns, totals) {
                    for sums in [&mut own_sums, &mut tree_sums, device_sums.entry(device).or_default()] {
                        sums[0] += counters.allocated.bytes;
                        sums[1] += counters.reserved.bytes;
                    }
                }
                offer(own, own_sums);
                true
            });
        }
        offer(&mut self.totals.tree.gauges, tree_sums);
        for (device, sums) in device_sums {
            offer(&mut self.totals.devices[device].scope.gauges, sums);
        }
    }

    fn charge(&mut self, charges: Vec<Charge>, began_ns: u64, at_ns: u64) {
        // A process that has just exited may be listed a moment longer, and is no outsider.
        let (own, others): (Vec<_>, Vec<_>) = charges
            .into_iter()
            .filter(|charge| !self.tree.has_ended(charge.pid))
            .partition(|charge| self.tree.live.contains_key(&charge.pid));
        self.outsiders.read(&others);

        let with_gpu = self.tree.live.iter().filter(|(_, live)| live.gpu.is_some());
        let mut readings: BTreeMap<Pid, Vec<_>> = with_gpu.map(|(pid, _)| (*pid, Vec::new())).collect();
        for charge in own {
            if let Some(device) = self.totals.by_index(charge.device) {
                readings
                    .entry(charge.pid)
                    .or_default()
                    .push((device, charge.bytes.map(|bytes| bytes as i64)));
            }
        }
        for (pid, readings) in readings {
            self.with_gpu(pid, |gpu, own, totals| {
                gpu.charge(readings, began_ns, at_ns, own, totals);
                true
            });
        }
        self.outsiders.latest = others;
        self.revisit_failures(began_ns);
    }
}
