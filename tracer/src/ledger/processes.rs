//! Applies what happens to a process: its start, exec and exit, and what is learned of it.

use super::{
    Ledger,
    gauge::{Doubt, Peak},
    gpu::{TORCH_METRICS, TRACED_METRICS},
    host_memory::follow_resident,
    tree::LiveProcess,
};
use crate::model::{
    Pid,
    event::{Lateness, ProcessChange},
    figure::{Metric, Quality},
    host::Vendor,
    torch::TorchCoverage,
};

/// Each reason may name a file, and a job can load any number of those.
const MAX_UNSUPPORTED: usize = 16;

impl Ledger {
    pub(super) fn change_process(&mut self, pid: Pid, change: ProcessChange, at_ns: u64) {
        match change {
            ProcessChange::Started { parent, name, host_pid } => {
                // A live process with this pid is one whose exit was lost.
                self.end_process(pid, at_ns);
                self.tree.start(pid, parent, name, host_pid, at_ns);
                // Should it use the PyTorch that it inherits and never be read, that must show.
                if let Some(vendor) =
                    self.gpus(parent).iter().find(|gpu| gpu.has_torch()).map(|gpu| gpu.vendor)
                {
                    let inherited = TorchCoverage::Followed {
                        sees_resets: false,
                        sees_errors: false,
                        was_running: false,
                    };
                    self.change_process(pid, ProcessChange::Torch(vendor, inherited), at_ns);
                }
            }
            ProcessChange::Executed(program) => {
                self.withdraw_gpus(pid);
                self.change_process(pid, ProcessChange::Described(program), at_ns);
            }
            ProcessChange::Exited => self.end_process(pid, at_ns),
            ProcessChange::Described(program) => {
                self.tree.latest(pid).into_iter().for_each(|process| process.program.clone_from(&program))
            }
            ProcessChange::Resident(resident) => {
                // The tree held at least as much as any one of its processes.
                self.totals.tree.gauges[Metric::HostRss]
                    .saw(Peak::new(resident.peak_bytes, resident.peak_at_ns));
                self.tree
                    .latest(pid)
                    .into_iter()
                    .for_each(|process| follow_resident(&mut process.gauges[Metric::HostRss], resident));
            }
            ProcessChange::KilledForMemory => {
                self.tree.latest(pid).into_iter().for_each(|process| {
                    process.killed_for_memory_ns = process.killed_for_memory_ns.or(Some(at_ns))
                });
            }
            ProcessChange::MemoryLimit { bytes } => {
                self.tree.latest(pid).into_iter().for_each(|process| process.memory_limit_bytes = Some(bytes))
            }
            ProcessChange::Finalising => {
                let gpus = self.tree.live.get_mut(&pid).into_iter().flat_map(|live| &mut live.gpus);
                gpus.for_each(|gpu| gpu.finalise(&mut self.totals));
            }
            ProcessChange::ThreadExited(thread) => {
                self.tree
                    .live
                    .get_mut(&pid)
                    .into_iter()
                    .flat_map(|live| &mut live.gpus)
                    .for_each(|gpu| gpu.forget_thread(thread));
            }
            ProcessChange::Unsupported { reason } => {
                if self.unsupported.len() < MAX_UNSUPPORTED {
                    self.unsupported.insert(reason);
                }
            }
            ProcessChange::ProbedLate(vendor, lateness) => self.probed_late(pid, vendor, lateness, at_ns),
            ProcessChange::ProbeFailed { reason, .. } if self.tree.has_ended(pid) => {
                self.doubt_ended(pid, TRACED_METRICS, &reason)
            }
            ProcessChange::ProbeFailed { vendor, reason } => self.with_gpu(pid, vendor, |gpu, _, _| {
                gpu.probe_failed(reason);
                true
            }),
            ProcessChange::VisibleDevices(vendor, uuids) => {
                self.with_gpu(pid, vendor, |gpu, _, totals| {
                    gpu.imply_devices(&uuids, totals);
                    true
                });
                self.place_failures();
            }
            ProcessChange::Torch(_, TorchCoverage::Unreadable { reason }) if self.tree.has_ended(pid) => {
                let may_have_held = self.tree.latest(pid).is_some_and(|process| {
                    !process.shares.is_empty() || process.gauges[Metric::GpuAllocations].doubt.is_some()
                });
                if may_have_held {
                    self.doubt_ended(pid, TORCH_METRICS, &reason);
                }
            }
            ProcessChange::Torch(vendor, coverage) => {
                self.tree.live.get_mut(&pid).into_iter().for_each(|live| live.torch_vendor = vendor);
                self.with_torch(pid, |gpu, _, _| {
                    gpu.cover_torch(coverage);
                    false
                });
            }
            ProcessChange::Versions { python, torch } => {
                self.versions.python_version = self.versions.python_version.take().or(python);
                self.versions.torch_version = self.versions.torch_version.take().or(torch);
            }
        }
    }

    fn withdraw_gpus(&mut self, pid: Pid) {
        let Some(live) = self.tree.live.get_mut(&pid).filter(|live| !live.gpus.is_empty()) else { return };
        self.phases.span = self.totals.span;
        self.phases.close(pid, self.now_ns);
        for gpu in std::mem::take(&mut live.gpus) {
            gpu.withdraw(&mut live.process, &mut self.totals, self.now_ns);
        }
        live.process.usage = None;
        self.failures.give_up_placing(pid);
        self.count_window_ranges();
    }

    fn end_process(&mut self, pid: Pid, at_ns: u64) {
        self.withdraw_gpus(pid);
        if let Some(LiveProcess { mut process, .. }) = self.tree.live.remove(&pid) {
            process.ended_ns = Some(at_ns);
            self.withdraw_sharing(&process, at_ns);
            for metric in [Metric::HostRss, Metric::HostPss, Metric::HostUss] {
                process.gauges[metric].bytes = Some(0);
            }
            self.tree.bury(process);
        }
    }

    fn probed_late(&mut self, pid: Pid, vendor: Vendor, lateness: Lateness, at_ns: u64) {
        if self.tree.has_ended(pid) && lateness != Lateness::LoadedRuntime {
            return self.doubt_ended(
                pid,
                TRACED_METRICS,
                "a process loaded a GPU library and ended before the probes were in place",
            );
        }
        self.with_gpu(pid, vendor, |gpu, _, _| {
            gpu.probed_late(lateness, at_ns);
            false
        });
    }

    /// What went unseen in a process that has ended may have been on any device.
    fn doubt_ended(&mut self, pid: Pid, metrics: &[Metric], reason: &str) {
        let doubt = Doubt::new(Quality::Partial, reason);
        let scopes =
            self.totals.devices.iter_mut().map(|device| &mut device.scope).chain([&mut self.totals.tree]);
        let own = self.tree.latest(pid).map(|process| &mut process.gauges);
        scopes.map(|scope| &mut scope.gauges).chain(own).for_each(|gauges| gauges.doubt(metrics, &doubt));
    }
}
