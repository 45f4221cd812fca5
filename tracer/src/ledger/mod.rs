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
mod processes;
pub mod samples;
pub mod scope;
pub mod steps;
#[cfg(test)]
mod tests;
pub mod timeline;
pub mod tree;
mod unwound;
pub mod window;

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::model::{
    Pid,
    call::Call,
    event::{Charge, DeviceFault, Event, Run, TracedCall, What},
    figure::{Metric, Quality},
    host::{CgroupMemory, Host, Source, Vendor},
    stack::{Caller, Stack, StackId},
    torch::TorchReading,
};
use devices::Totals;
use failures::Failures;
use gauge::{Doubt, Peak};
use gpu::{GpuProcess, Sight};
use holders::Holders;
use host_memory::HostMemory;
use outsiders::Outsiders;
use phases::Phases;
use scope::Gauges;
use timeline::Timeline;
use tree::{LiveProcess, Process, Tree};

/// How long a driver may go on listing a process that has exited.
const LINGER_NS: u64 = 30_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct SourceState {
    pub has_worked: bool,
    /// By its latest word.
    pub is_working: bool,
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
    /// False for a recording that was cut short.
    pub has_ended: bool,
    pub exit_code: Option<u8>,
    pub window: window::WindowState,
    pub sources: BTreeMap<Source, SourceState>,
    pub lost_events: u64,
    /// Whether the job has had anything to do with each vendor.
    pub used_vendors: [bool; Vendor::ALL.len()],
    pub cgroup: Option<CgroupMemory>,
    pub tree: Tree,
    pub totals: Totals,
    pub host_memory: HostMemory,
    pub failures: Failures,
    pub outsiders: Outsiders,
    pub phases: Phases,
    pub has_traced_tensors: bool,
    pub stacks: FxHashMap<StackId, Stack>,
    pub unwound: unwound::Unwound,
    /// Why some of what was asked for is missing.
    pub unsupported: BTreeSet<String>,
}

impl Ledger {
    pub fn apply(&mut self, event: Event) {
        self.move_window(event.at_ns);
        // Sources are merged as they arrive, so an event may be stamped a little before the last.
        self.now_ns = self.now_ns.max(event.at_ns);
        let at_ns = event.at_ns;
        match event.what {
            What::Began(_) if self.run.is_some() => {}
            What::Began(run) => self.begin(*run, at_ns),
            What::Ended { exit_code } => (self.has_ended, self.exit_code) = (true, exit_code),
            What::Source { source, problem } => {
                let state = self.sources.entry(source).or_default();
                state.is_working = problem.is_none();
                state.has_worked |= problem.is_none();
                state.problem = state.problem.take().or(problem);
            }
            What::Lost { total } => self.lost_events = total,
            What::Process { pid, change } => self.change_process(pid, change, at_ns),
            What::Call(traced) => self.call(traced, at_ns),
            What::Tensor { pid, mut change } => {
                change.caller = self.tensor_caller(pid, change.caller);
                self.has_traced_tensors = true;
                self.with_torch(pid, |gpu, _, totals| gpu.change_tensor(change, at_ns, totals))
            }
            What::OutOfMemory { pid, thread, refusal } => self.refuse_tensor(pid, thread, refusal, at_ns),
            What::FreeBlocks { pid, blocks } => self.read_free_blocks(pid, blocks, at_ns),
            What::Range { pid, thread, kind, name } => self.mark_range(pid, thread, kind, name),
            What::Stack { id, stack } => {
                self.stacks.insert(id, stack);
            }
            What::Unwound { sample, stack } => {
                self.unwound.insert(sample, stack, self.totals.allocation_holders.as_mut());
            }
            What::Torch { began_ns, readings } => self.read_torch(&readings, began_ns, at_ns),
            What::Driver { vendor, version, cuda_version, devices } => {
                let known = &mut self.versions;
                known.driver_version =
                    if vendor == Vendor::Nvidia { version } else { known.driver_version.take().or(version) };
                known.cuda_version = known.cuda_version.take().or(cuda_version);
                devices.into_iter().for_each(|device| self.totals.describe(vendor, device));
            }
            What::DeviceTotals { vendor, totals } => {
                self.totals.read(vendor, &totals, at_ns);
                self.sample_phases();
            }
            What::DeviceFault { vendor, device, fault: DeviceFault::Memory, reason } => {
                self.totals.doubt_total(vendor, device, reason);
            }
            What::DeviceFault { fault: DeviceFault::Utilisation, reason, .. } => {
                self.unsupported.insert(format!("utilisation is missing: {reason}"));
            }
            What::Charges { vendor, began_ns, charges } => self.charge(vendor, charges, began_ns, at_ns),
            What::Neighbours { vendor, charges } => self.outsiders.latest[vendor as usize] = charges,
            What::ChargesMissing { vendor, reason } => self.miss_charges(vendor, reason),
            What::Cgroup(cgroup) => self.cgroup = Some(cgroup),
            What::TreeResident(resident) => self.follow_tree_resident(resident, at_ns),
            What::ResidentHeldBack { bytes } => self.host_memory.held_back_bytes = Some(bytes),
            What::ResidentSweep(samples) => self.sweep_resident(&samples, at_ns),
            What::SharingSweep(samples) => self.sweep_sharing(&samples, at_ns),
            What::SharingSweepSkipped { reason } => self.skip_sharing_sweep(reason),
        }
        self.totals.settle(self.now_ns);
    }

    /// Older versions of PyTorch do not name the threads of the backward pass.
    fn tensor_caller(&self, pid: Pid, caller: Caller) -> Caller {
        if caller == Caller::Native && self.phases.is_in_backward(pid) { Caller::Backward } else { caller }
    }

    fn begin(&mut self, run: Run, at_ns: u64) {
        if run.detail.stacks {
            (self.totals.tensor_holders, self.totals.allocation_holders) =
                (Some(Holders::default()), Some(Holders::default()));
        }
        let after = |elapsed_ns| at_ns.saturating_add(elapsed_ns);
        self.totals.timeline = Timeline::between(
            after(self.window.asked.from_ns.unwrap_or(0)),
            self.window.asked.to_ns.map(after),
        );
        // A host has many workloads, and no one zooms into them.
        self.totals.timeline.is_coarse = run.workload.is_some();
        self.tree.keeps_few |= run.workload.is_some();
        self.totals.select(run.devices.clone());
        self.phases.steps.cut_on = run.detail.step_on.clone();
        (self.run, self.began_ns) = (Some(run), at_ns);
    }

    pub fn why_window_is_empty(&self) -> String {
        let Some(phase) = &self.window.asked.phase else {
            return format!(
                "the run lasted {:.1} s, and so ended before --from",
                crate::model::units::seconds(self.now_ns.saturating_sub(self.began_ns))
            );
        };
        let names: Vec<_> = self.phases.named.iter().take(20).map(|phase| phase.name.as_str()).collect();
        match names[..] {
            [] => format!("no range named \"{phase}\" was seen, nor any other; trace the job with --phases"),
            _ => {
                format!("no range named \"{phase}\" was seen in the window; the run has {}", names.join(", "))
            }
        }
    }

    pub fn is_active(&self, source: Source) -> bool {
        self.sources.get(&source).is_some_and(|state| state.has_worked)
    }

    /// Whether a live process is known to hold GPU memory of its own.
    pub fn uses_gpu(&self, pid: Pid) -> bool {
        self.gpus(pid).iter().any(GpuProcess::is_in_use)
    }

    /// Whether some process's figure from the driver no longer holds, or may lack a context.
    pub fn wants_charges(&self) -> bool {
        self.totals.tree.usage.uncharged_processes > 0
            || self.tree.live.values().flat_map(|live| &live.gpus).any(GpuProcess::wants_charges)
    }

    fn gpus(&self, pid: Pid) -> &[GpuProcess] {
        self.tree.live.get(&pid).map_or(&[], |live| &live.gpus)
    }

    /// Whether the allocations so far may be too low.
    pub fn is_missing_allocations(&self) -> bool {
        let has_doubt =
            self.totals.tree.gauges[Metric::GpuAllocations].doubt.as_ref().is_some_and(Doubt::is_partial);
        self.lost_events > 0
            || has_doubt
            || self.tree.live.values().flat_map(|live| &live.gpus).any(GpuProcess::is_missing_allocations)
    }

    pub fn is_attached(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.is_attached)
    }

    /// The bound for the resident memory of that many processes.
    pub fn resident_error_bytes(&self, processes: u64) -> u64 {
        let by_cpus_bytes = self.run.as_ref().map_or(0, |run| processes * run.resident_error_bytes);
        self.host_memory.held_back_bytes.unwrap_or(by_cpus_bytes)
    }

    /// The totals and every process in order of starting, as they would stand if all ended now.
    pub fn concluded(&self) -> (Totals, Vec<Process>) {
        let (totals, mut processes) = self.concluded_live();
        processes.extend(self.tree.ended.iter().cloned());
        processes.sort_by_key(|process| process.serial);
        (totals, processes)
    }

    /// The same, without the processes that have ended.
    pub fn concluded_live(&self) -> (Totals, Vec<Process>) {
        let mut totals = self.totals.clone();
        let mut live: Vec<_> = self.tree.live.values().collect();
        live.sort_by_key(|live| live.process.serial);
        let mut processes = Vec::new();
        for live in live {
            let mut process = live.process.clone();
            for gpu in &live.gpus {
                gpu.conclude(&mut process, &mut totals);
            }
            processes.push(process);
        }
        (totals, processes)
    }

    /// Changes a live process's GPU state, and publishes it if `change` says that it may differ.
    fn with_gpu(
        &mut self,
        pid: Pid,
        vendor: Vendor,
        change: impl FnOnce(&mut GpuProcess, &mut Gauges, &mut Totals) -> bool,
    ) {
        let Some(LiveProcess { process, gpus, .. }) = self.tree.live.get_mut(&pid) else { return };
        let position = gpus.iter().position(|gpu| gpu.vendor == vendor).unwrap_or_else(|| {
            let is_probed = self.sources.get(&Source::AllocatorProbes).is_some_and(|state| state.has_worked);
            gpus.push(GpuProcess::new(vendor, if is_probed { Sight::Whole } else { Sight::None }));
            gpus.len() - 1
        });
        let gpu = &mut gpus[position];
        if change(gpu, &mut process.gauges, &mut self.totals) {
            gpu.publish(process, &mut self.totals, self.now_ns);
            self.phases.observe(pid, &process.gauges, self.now_ns);
        }
    }

    /// The same, for the vendor that its PyTorch uses.
    fn with_torch(
        &mut self,
        pid: Pid,
        change: impl FnOnce(&mut GpuProcess, &mut Gauges, &mut Totals) -> bool,
    ) {
        if let Some(vendor) = self.tree.live.get(&pid).map(|live| live.torch_vendor) {
            self.with_gpu(pid, vendor, change);
        }
    }

    fn call(&mut self, traced: TracedCall, at_ns: u64) {
        self.used_vendors[traced.vendor as usize] = true;
        self.with_gpu(traced.pid, traced.vendor, |gpu, _, totals| gpu.apply(&traced, at_ns, totals));
        if matches!(traced.call, Call::Identify { .. } | Call::Locate { .. }) {
            self.place_failures();
        }
        self.correct_revisions(&traced);
        self.refuse_call(traced, at_ns);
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
            self.with_torch(reading.pid, |gpu, own, totals| {
                let mut own_sums = [0; 2];
                for (device, counters) in gpu.read_torch(reading, began_ns, at_ns, own, totals) {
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

    fn miss_charges(&mut self, vendor: Vendor, reason: String) {
        let doubt = Doubt::new(Quality::Partial, reason);
        let devices = (self.totals.devices.iter_mut())
            .filter(|device| device.listing.as_ref().is_some_and(|(maker, _)| *maker == vendor));
        let processes = self.tree.live.values_mut().map(|live| &mut live.process.gauges);
        for gauges in
            devices.map(|it| &mut it.scope.gauges).chain(processes).chain([&mut self.totals.tree.gauges])
        {
            gauges.doubt(&[Metric::GpuProcess], &doubt);
        }
    }

    /// A process that has just exited may be listed a moment longer, and is no outsider.
    pub fn is_own(&self, pid: Pid, at_ns: u64) -> bool {
        self.tree.had(pid, at_ns.saturating_sub(LINGER_NS))
    }

    fn charge(&mut self, vendor: Vendor, charges: Vec<Charge>, began_ns: u64, at_ns: u64) {
        let (own, others): (Vec<_>, Vec<_>) =
            charges.into_iter().partition(|charge| self.is_own(charge.pid, at_ns));
        if self.run.as_ref().is_none_or(|run| run.workload.is_none()) {
            self.outsiders.read(vendor, others);
        }

        let known =
            self.tree.live.iter().filter(|(_, live)| live.gpus.iter().any(|gpu| gpu.vendor == vendor));
        let mut readings: BTreeMap<Pid, Vec<_>> = known.map(|(pid, _)| (*pid, Vec::new())).collect();
        for charge in own {
            if let Some(device) = self.totals.by_key(vendor, charge.device) {
                self.used_vendors[vendor as usize] = true;
                readings
                    .entry(charge.pid)
                    .or_default()
                    .push((device, charge.bytes.map(|bytes| bytes.min(1 << 48) as i64)));
            }
        }
        for (pid, readings) in readings {
            self.with_gpu(pid, vendor, |gpu, own, totals| {
                gpu.charge(readings, began_ns, at_ns, own, totals);
                true
            });
        }
        self.place_failures();
        self.revise_failures(began_ns, at_ns);
    }
}
