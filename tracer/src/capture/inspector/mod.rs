//! The one thread that looks inside the traced processes: their libraries, counters and environment.

mod environments;
mod libraries;
mod members;

use std::{
    os::fd::BorrowedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, poll};

use super::{
    clock::{Pacer, now_ns},
    discover::{Discovery, loads::Loads},
    notice::{Notice, Notices},
    probes::attach::Links,
    sensors::{cgroup::Cgroup, drivers::Drivers, processes::TreeScanner, torch::TorchSensor},
    sink::Sink,
    stacks::{python::Interpreters, unwinding::Unwinding},
    target::Target,
};
use crate::model::{Pid, host::CgroupMemory, torch::Occasion};
use environments::Environments;

/// With the kernel programs, procfs only corrects their count.
const PROBED_SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// A container's cgroup goes with its last process, so its peak cannot wait for the end.
const CGROUP_INTERVAL: Duration = Duration::from_secs(1);
const FREE_BLOCKS_INTERVAL: Duration = Duration::from_millis(500);
/// Over a whole host, resident memory is many processes' and matters less.
const HOST_SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long a file that no one maps keeps its probes, at the least, in case a job starts again.
const UNUSED_INTERVAL: Duration = Duration::from_secs(15);
/// Every exec on the host wakes this thread, so after news of nothing that matters it rests.
const HOST_REST: Duration = Duration::from_millis(10);
/// Shorter, since the next library may be the job's own driver.
const JOB_REST: Duration = Duration::from_millis(5);
/// How soon to look again at a PyTorch that is still loading.
const LOADING_INTERVAL: Duration = Duration::from_millis(20);

pub struct Inspector {
    pub sink: Arc<Sink>,
    pub discovery: Discovery,
    pub torch: TorchSensor,
    pub notices: Notices,
    pub interpreters: Option<Interpreters>,
    /// None unless stacks were asked for.
    pub unwinding: Option<Unwinding>,
    pub drivers: Drivers,
    pub target: Target,
    /// None where the kernel will not announce libraries; then they are looked for.
    pub loads: Option<Loads>,
    /// None where the kernel programs follow the tree.
    pub scanner: Option<TreeScanner>,
    pub memo: Memo,
    pub vitals: Arc<Vitals>,
}

/// What other threads may know of this one without asking it.
#[derive(Default)]
pub struct Vitals {
    pub inspected_ns: AtomicU64,
    pub probed_files: AtomicU64,
    pub has_unprobed_file: AtomicBool,
}

/// What one round leaves for the next.
#[derive(Default)]
pub struct Memo {
    /// How much code each had mapped when it was last scanned.
    code_bytes: FxHashMap<Pid, u64>,
    environments: Environments,
    cgroup: Option<Cgroup>,
    cgroup_memory: Option<CgroupMemory>,
    /// The cgroups of the last process to exec, as procfs lists them, and their limit in bytes.
    last_limit: (Vec<u8>, Option<u64>),
    /// Word of some library was lost, and the processes have not been scanned since.
    is_behind: bool,
    /// Where the probes go when tracing ends, once that has been asked for.
    finish: Option<mpsc::Sender<Links>>,
}

impl Inspector {
    /// The first readings of a running job. The driver's must be in by now.
    pub fn take_baseline(&mut self) {
        self.admit_newcomers();
        self.resolve_devices();
        self.read_counters();
        self.torch.read_free_blocks(None, &self.sink);
        self.sweep();
    }

    pub fn run(mut self, interval: Duration) {
        let (mut counters, mut members) = (Pacer::for_figures(interval), Pacer::for_figures(interval));
        let mut accounts = Pacer::for_figures(interval.max(CGROUP_INTERVAL));
        let mut blocks = Pacer::for_details(interval.max(FREE_BLOCKS_INTERVAL));
        let mut procfs = match self.scanner {
            Some(_) => Pacer::for_figures(interval),
            None if self.is_host() => Pacer::for_figures(interval.max(HOST_SWEEP_INTERVAL)),
            None if self.loads.is_none() => Pacer::for_figures(interval.max(PROBED_SWEEP_INTERVAL)),
            None => Pacer::for_details(interval.max(PROBED_SWEEP_INTERVAL)),
        };
        let mut unused = Pacer::for_figures(UNUSED_INTERVAL);
        loop {
            self.show_vitals();
            let mut timeout = counters.until_due().min(procfs.until_due());
            if self.torch.is_waiting_for_a_library() {
                timeout = timeout.min(LOADING_INTERVAL);
            }
            self.wait(self.loads.iter().flat_map(Loads::descriptors), timeout);
            // On a busy host gaps are many, and every member would be scanned for each.
            let rest = self.attend(!self.is_host() || procfs.until_due().is_zero());
            if let Some(answer) = self.memo.finish.take() {
                return self.finish(&answer);
            }
            members.run_if_due(|| self.admit_newcomers());
            accounts.run_if_due(|| self.read_cgroup());
            counters.run_if_due(|| self.read_counters());
            if self.is_host() {
                unused.run_if_due(|| self.remove_unused());
            } else {
                blocks.run_if_due(|| self.torch.read_free_blocks(None, &self.sink));
            }
            let mut changed = Vec::new();
            procfs.run_if_due(|| changed = self.sweep_for_changes());
            changed.into_iter().for_each(|pid| self.rescan(pid));
            rest.into_iter().for_each(|rest| self.wait([], rest));
        }
    }

    /// Acts on the libraries and notices that have come, and says how long to rest afterwards.
    fn attend(&mut self, may_catch_up: bool) -> Option<Duration> {
        // A process that still runs such a file needs new probes.
        if self.discovery.remove_overwritten() {
            self.rescan_all();
        }
        let heard = self.loads.as_mut().map(Loads::take).unwrap_or_default();
        // This also brings in the notices of every exec that came before those loads.
        let (own, others): (Vec<_>, Vec<_>) = self.sink.read(|ledger| {
            heard
                .mappings
                .into_iter()
                .partition(|(mapped_ns, mapping)| ledger.tree.had(mapping.pid, *mapped_ns))
        });
        let were_strangers = own.is_empty() && !others.is_empty();
        others.into_iter().for_each(|(_, mapping)| self.consider_stranger(mapping));

        let (mut joined, mut moved_in) = (Vec::new(), Vec::new());
        let (mut initialising, mut refused) = (Vec::new(), Vec::new());
        for notice in self.notices.take() {
            match notice {
                Notice::Exited(pid) => self.forget(pid),
                Notice::Executed(pid) => {
                    // Its new program has been followed from the start.
                    moved_in.retain(|&other| other != pid);
                    self.forget(pid);
                    self.recall_memory_limit(pid);
                }
                Notice::MovedIn(pid) => moved_in.push(pid),
                Notice::DriverInitialising(pid, is_cuda) => initialising.push((pid, is_cuda)),
                Notice::Joined(pid) => joined.push(pid),
                Notice::OutOfMemory(pid) => refused.push(pid),
                Notice::KilledForMemory(pid) => self.read_memory_limit(pid),
                Notice::Finish(answer) => self.memo.finish = Some(answer),
            }
        }
        moved_in.into_iter().for_each(|pid| self.receive(pid));
        // First, since the job is about to free what its error lets go of.
        refused.dedup();
        for pid in refused {
            self.torch.find_counters(pid);
            self.torch.read_free_blocks(Some(pid), &self.sink);
        }
        for (mapped_ns, mapping) in own {
            self.consider(mapping, Some(mapped_ns));
        }
        let is_quiet = joined.is_empty() && initialising.is_empty();
        joined.into_iter().for_each(|pid| self.meet(pid));

        self.memo.is_behind |= heard.has_gap;
        if may_catch_up && std::mem::take(&mut self.memo.is_behind) {
            self.rescan_all();
        }
        // After the scan, which a process may not have lived to see.
        if let Some(since_ns) = heard.full_since_ns.filter(|_| !self.is_host()) {
            self.doubt_unheard(since_ns);
        }
        initialising.into_iter().for_each(|(pid, is_cuda)| self.driver_initialising(pid, is_cuda));
        self.resolve_devices();
        if self.torch.is_waiting_for_a_library() {
            self.torch.advance_all(&mut self.discovery, &self.sink);
        }
        if self.is_host() { is_quiet.then_some(HOST_REST) } else { were_strangers.then_some(JOB_REST) }
    }

    fn finish(mut self, answer: &mpsc::Sender<Links>) {
        // The job may have loaded a library and ended between the last look and the notice.
        self.attend(true);
        self.torch.poll(Occasion::Poll, &self.sink);
        self.torch.read_free_blocks(None, &self.sink);
        self.torch.poll(Occasion::End, &self.sink);
        self.sweep();
        self.read_cgroup();
        let mut links = self.discovery.take_links();
        links.push(self.loads.take());
        let _ = answer.send(links);
        // The tracepoints must outlast the last reading of the kernel's totals.
        std::mem::forget(self);
    }

    /// Also returns for an urgent notice or a write to a probed file.
    fn wait<'a>(&'a self, others: impl IntoIterator<Item = BorrowedFd<'a>>, timeout: Duration) {
        let descriptors = others.into_iter().chain([self.notices.bell()]).chain(self.discovery.write_bell());
        let mut descriptors: Vec<_> =
            descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)).collect();
        let _ = poll(&mut descriptors, timeout.try_into().ok().as_ref());
    }

    fn show_vitals(&self) {
        self.vitals.inspected_ns.store(now_ns(), Relaxed);
        self.vitals.probed_files.store(self.discovery.probed_files() as u64, Relaxed);
        self.vitals.has_unprobed_file.store(self.discovery.has_unprobed_file(), Relaxed);
    }

    fn read_counters(&mut self) {
        self.torch.advance_all(&mut self.discovery, &self.sink);
        self.torch.poll(Occasion::Poll, &self.sink);
    }

    fn remove_unused(&mut self) {
        let before_ns = now_ns().saturating_sub(UNUSED_INTERVAL.as_nanos() as u64);
        self.discovery.remove_unused(before_ns, &self.sink.live_pids());
        super::release_free_memory();
    }

    fn resolve_devices(&mut self) {
        self.memo.environments.resolve(&self.drivers, &self.sink);
    }

    fn is_host(&self) -> bool {
        matches!(self.target, Target::Host)
    }
}
