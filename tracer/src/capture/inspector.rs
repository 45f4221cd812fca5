//! The one thread that looks inside the traced processes: their libraries, counters and environment.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::{PollFd, PollFlags, poll};

use super::{
    clock::{Pacer, now_ns},
    discover::{Discovery, Loaded, loads::Loads, mapping::Mapping},
    notice::{Notice, Notices},
    probes::catalog::Layer,
    program,
    sensors::{
        cgroup::Cgroup,
        drivers::Drivers,
        host,
        processes::{TreeScanner, started_ns, stat, sweep_resident},
        torch::TorchSensor,
        visible_devices::Variables,
    },
    sink::Sink,
    stacks::{python::Interpreters, unwinding::Unwinding},
    target::Target,
};
use crate::model::{
    Pid,
    event::{Lateness, ProcessChange, What},
    host::{CgroupMemory, Vendor},
    torch::{Occasion, TorchCoverage},
};

/// With the kernel programs, procfs only corrects their count.
const PROBED_SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// A container's cgroup goes with its last process, so its peak cannot wait for the end.
const CGROUP_INTERVAL: Duration = Duration::from_secs(1);
const FREE_BLOCKS_INTERVAL: Duration = Duration::from_millis(500);
/// Over a whole host, resident memory is many processes' and matters less.
const HOST_SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long a file that no one maps keeps its probes, at the least, in case a job starts again.
const UNUSED_INTERVAL: Duration = Duration::from_secs(15);
/// Over a whole host every exec wakes this thread, so it rests this long after each round.
const HOST_REST: Duration = Duration::from_millis(10);
const NEWBORN_NS: u64 = 100_000_000;
/// A process that lives for less cannot have started a driver and allocated through it.
const DRIVER_START_NS: u64 = 100_000_000;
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

/// What has been done for each process, so that it is not done twice.
#[derive(Default)]
pub struct Memo {
    /// How much code each had mapped when it was last scanned.
    code_bytes: FxHashMap<Pid, u64>,
    environment_read: FxHashSet<(Pid, bool)>,
    cgroup: Option<Cgroup>,
    cgroup_memory: Option<CgroupMemory>,
    /// Environments read before the devices were known.
    unresolved: Vec<(Pid, Vendor, Variables)>,
}

impl Inspector {
    /// Takes stock of the processes that are already there.
    pub fn survey(&mut self) {
        let roots = self.target.roots();
        if let Some(scanner) = &mut self.scanner {
            roots.iter().for_each(|&root| scanner.start(root, &self.sink));
            scanner.scan(&self.sink);
        }
        self.memo.cgroup = match &self.target {
            Target::Cgroup(cgroup) => Some(cgroup.clone()),
            target => target.root().and_then(Cgroup::of),
        };
        roots.into_iter().for_each(|root| self.read_memory_limit(root));
        if self.target.is_running() {
            self.sink.live_pids().into_iter().for_each(|pid| self.take_stock(pid, None));
        }
    }

    /// `mapped_ns` is as for [`Self::scan`].
    fn take_stock(&mut self, pid: Pid, mapped_ns: Option<u64>) {
        if let Some(program) = program::read(pid) {
            self.sink.process(pid, ProcessChange::Described(program));
        }
        self.scan(pid, mapped_ns);
        if matches!(self.target, Target::Host) {
            self.read_memory_limit(pid);
        }
    }

    /// Takes stock of a process that the kernel programs saw enter the cgroup.
    fn receive(&mut self, pid: Pid) {
        self.take_stock(pid, None);
        self.drivers.list_soon();
        if Mapping::all_of(pid).is_empty() {
            self.doubt(pid, "a process entered the cgroup and ended before what it held could be seen");
        }
    }

    /// Word of the libraries that were loaded from `since_ns` on was lost, and a process that has
    /// ended cannot be asked.
    fn doubt_unheard(&self, since_ns: u64) {
        if now_ns() < since_ns + DRIVER_START_NS {
            return;
        }
        let unheard = self.sink.read(|ledger| {
            let mut unseen = ledger.tree.ended.iter().filter(|process| process.shares.is_empty());
            let had_time = unseen
                .rfind(|process| process.ended_ns > Some(process.started_ns.max(since_ns) + DRIVER_START_NS));
            had_time.map(|process| process.pid)
        });
        if let Some(pid) = unheard {
            self.doubt(pid, "gputrace fell behind, and a process ended before its libraries could be seen");
        }
    }

    fn doubt(&self, pid: Pid, reason: &str) {
        let (vendor, reason) = (Vendor::default(), reason.to_owned());
        self.sink.process(pid, ProcessChange::ProbeFailed { vendor, reason });
    }

    /// Takes in processes that were moved into the cgroup unannounced, or over a whole host those
    /// that a driver lists and no probe has met.
    fn admit_newcomers(&mut self) {
        let members: BTreeSet<Pid> = match &self.target {
            Target::Cgroup(cgroup) => cgroup.members().into_iter().collect(),
            Target::Host => self
                .sink
                .read(|ledger| ledger.outsiders.latest.iter().flatten().map(|charge| charge.pid).collect()),
            Target::Held(_) | Target::Running(_) => return,
        };
        if members.is_empty() {
            return;
        }
        let before: FxHashSet<Pid> = self.sink.live_pids().into_iter().collect();
        let newcomers: Vec<_> =
            members.into_iter().filter(|pid| !before.contains(pid) && stat(*pid).is_some()).collect();
        if newcomers.is_empty() {
            return;
        }
        match &mut self.scanner {
            Some(scanner) => newcomers.iter().for_each(|&pid| scanner.adopt(pid, &self.sink)),
            None => drop(self.discovery.adopt(&newcomers).inspect_err(|error| log::debug!("{error:#}"))),
        }
        for pid in self.sink.live_pids().into_iter().filter(|pid| !before.contains(pid)) {
            // One of a member's own new children has been followed from its start.
            if newcomers.contains(&pid)
                || started_ns(pid).is_some_and(|started_ns| started_ns + NEWBORN_NS < now_ns())
            {
                self.take_stock(pid, None);
            }
        }
        self.drivers.list_soon();
    }

    fn read_cgroup(&mut self) {
        if let Some(memory) = self.memo.cgroup.as_ref().and_then(Cgroup::memory)
            && self.memo.cgroup_memory.replace(memory.clone()).as_ref() != Some(&memory)
        {
            self.sink.submit(What::Cgroup(memory));
        }
    }

    /// The first readings of a running job. The driver's must be in by now.
    pub fn take_baseline(&mut self) {
        self.admit_newcomers();
        self.resolve_devices();
        self.torch.advance_all(&mut self.discovery, &self.sink);
        self.torch.poll(Occasion::Poll, &self.sink);
        self.torch.read_free_blocks(None, &self.sink);
        self.sweep();
    }

    pub fn run(mut self, interval: Duration) {
        let mut counters = Pacer::new(interval);
        let (mut members, mut accounts) = (Pacer::new(interval), Pacer::new(interval.max(CGROUP_INTERVAL)));
        let mut blocks = Pacer::new(interval.max(FREE_BLOCKS_INTERVAL));
        let is_host = matches!(self.target, Target::Host);
        let mut procfs = Pacer::new(match self.scanner {
            Some(_) => interval,
            None => interval.max(if is_host { HOST_SWEEP_INTERVAL } else { PROBED_SWEEP_INTERVAL }),
        });
        let mut is_behind = false;
        let mut unused = Pacer::new(UNUSED_INTERVAL);
        loop {
            self.vitals.inspected_ns.store(now_ns(), Relaxed);
            self.vitals.probed_files.store(self.discovery.probed_files() as u64, Relaxed);
            self.vitals.has_unprobed_file.store(self.discovery.has_unprobed_file(), Relaxed);
            let mut wait = counters.until_due().min(procfs.until_due());
            if self.torch.is_waiting_for_a_library() {
                wait = wait.min(LOADING_INTERVAL);
            }
            self.wait(wait);
            // A process that still runs such a file needs new probes.
            if self.discovery.remove_overwritten() {
                self.sink.live_pids().into_iter().for_each(|pid| self.rescan(pid));
            }
            let heard = self.loads.as_mut().map(Loads::take).unwrap_or_default();
            // This also brings in the notices of every exec that came before those loads.
            let (own, others): (Vec<_>, Vec<_>) = self.sink.read(|ledger| {
                heard
                    .mappings
                    .into_iter()
                    .partition(|(mapped_ns, mapping)| ledger.tree.had(mapping.pid, *mapped_ns))
            });
            // Reading every file that anyone runs would cost too much, so these go by their names. A
            // renamed one is found through the driver's lists.
            for (_, mapping) in others
                .into_iter()
                .filter(|(_, mapping)| is_host && Layer::named(&mapping.file.path).is_some())
            {
                self.discovery
                    .examine(mapping)
                    .into_iter()
                    .for_each(|loaded| drop(self.discovery.probe(&loaded)));
            }
            let (mut joined, mut moved_in) = (Vec::new(), Vec::new());
            let (mut initialising, mut refused, mut finish) = (Vec::new(), Vec::new(), None);
            for notice in self.notices.take() {
                match notice {
                    Notice::Exited(pid) => self.forget(pid),
                    Notice::Executed(pid) => {
                        // Its new program has been followed from the start.
                        moved_in.retain(|&other| other != pid);
                        self.forget(pid);
                    }
                    Notice::MovedIn(pid) => moved_in.push(pid),
                    Notice::DriverInitialising(pid, is_cuda) => initialising.push((pid, is_cuda)),
                    Notice::Joined(pid) => joined.push(pid),
                    Notice::OutOfMemory(pid) => refused.push(pid),
                    Notice::KilledForMemory(pid) => self.read_memory_limit(pid),
                    Notice::Finish(answer) => finish = Some(answer),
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
            joined.into_iter().for_each(|pid| self.take_stock(pid, started_ns(pid)));
            heard.full_since_ns.filter(|_| !is_host).into_iter().for_each(|ns| self.doubt_unheard(ns));
            if heard.has_gap {
                is_behind = true;
            }
            // On a busy host gaps are many, and every member would be scanned for each.
            if is_behind && (!is_host || procfs.until_due().is_zero()) {
                is_behind = false;
                self.sink.live_pids().into_iter().for_each(|pid| self.rescan(pid));
            }
            initialising.into_iter().for_each(|(pid, is_cuda)| self.driver_initialising(pid, is_cuda));
            self.resolve_devices();
            if self.torch.is_waiting_for_a_library() {
                self.torch.advance_all(&mut self.discovery, &self.sink);
            }
            if let Some(answer) = finish {
                self.torch.poll(Occasion::Poll, &self.sink);
                self.torch.read_free_blocks(None, &self.sink);
                self.torch.poll(Occasion::End, &self.sink);
                self.sweep();
                self.read_cgroup();
                let mut links = self.discovery.take_links();
                links.push(self.loads.take());
                let _ = answer.send(links);
                // The tracepoints must outlast the last reading of the kernel's totals.
                return std::mem::forget(self);
            }
            members.run_if_due(|| self.admit_newcomers());
            accounts.run_if_due(|| self.read_cgroup());
            counters.run_if_due(|| {
                self.torch.advance_all(&mut self.discovery, &self.sink);
                self.torch.poll(Occasion::Poll, &self.sink);
            });
            if is_host {
                let before_ns = now_ns().saturating_sub(UNUSED_INTERVAL.as_nanos() as u64);
                unused.run_if_due(|| {
                    self.discovery.remove_unused(before_ns, &self.sink.live_pids());
                    super::release_free_memory();
                });
            } else {
                blocks.run_if_due(|| self.torch.read_free_blocks(None, &self.sink));
            }
            let mut changed = Vec::new();
            procfs.run_if_due(|| changed = self.sweep_for_changes());
            changed.into_iter().for_each(|pid| self.rescan(pid));
            if is_host && is_quiet {
                let _ = poll(
                    &mut [PollFd::from_borrowed_fd(self.notices.bell(), PollFlags::IN)],
                    HOST_REST.try_into().ok().as_ref(),
                );
            }
        }
    }

    fn wait(&self, timeout: Duration) {
        let descriptors = self
            .loads
            .iter()
            .flat_map(Loads::descriptors)
            .chain([self.notices.bell()])
            .chain(self.discovery.write_bell());
        let mut descriptors: Vec<_> =
            descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)).collect();
        let _ = poll(&mut descriptors, timeout.try_into().ok().as_ref());
    }

    fn sweep(&mut self) {
        self.sweep_for_changes().into_iter().for_each(|pid| self.rescan(pid));
    }

    /// Returns the processes whose libraries must be looked at again.
    fn sweep_for_changes(&mut self) -> Vec<Pid> {
        let gone = self.scanner.as_mut().map(|scanner| scanner.scan(&self.sink)).unwrap_or_default();
        gone.into_iter().for_each(|pid| self.forget(pid));
        let code_bytes = sweep_resident(&self.sink);
        if self.loads.is_some() {
            return Vec::new();
        }
        let before = std::mem::replace(&mut self.memo.code_bytes, code_bytes);
        self.memo
            .code_bytes
            .iter()
            .filter(|(pid, bytes)| before.get(pid) != Some(bytes))
            .map(|(pid, _)| *pid)
            .collect()
    }

    fn forget(&mut self, pid: Pid) {
        self.torch.remove(pid);
        self.discovery.forget(pid);
        self.memo.code_bytes.remove(&pid);
        self.memo.environment_read.retain(|(read, _)| *read != pid);
        self.memo.unresolved.retain(|(waiting, ..)| *waiting != pid);
    }

    /// Its libraries may have been mapped at any time since it started. A launched job starts when
    /// tracing begins, though its process is forked earlier.
    fn rescan(&mut self, pid: Pid) {
        if let Some(started_ns) =
            self.sink.read(|ledger| Some(ledger.tree.live.get(&pid)?.process.started_ns.max(ledger.began_ns)))
        {
            self.scan(pid, Some(started_ns));
        }
    }

    /// `mapped_ns` is the earliest that its libraries can have come; none for before tracing.
    fn scan(&mut self, pid: Pid, mapped_ns: Option<u64>) {
        let mut mappings = Mapping::all_of(pid);
        // The driver goes first, since with it the runtime needs no probes.
        let mut is_driver = |mapping: &Mapping| {
            self.discovery
                .examine(mapping.clone())
                .is_ok_and(|loaded| loaded.library.layer.is_some_and(|layer| layer != Layer::Runtime))
        };
        mappings.sort_by_cached_key(|mapping| !is_driver(mapping));
        let has_driver = mappings.first().is_some_and(is_driver);
        mappings.into_iter().for_each(|mapping| self.consider(mapping, mapped_ns));
        // Without probes, nothing will say when it initialises the driver.
        if has_driver && (mapped_ns.is_none() || self.scanner.is_some()) {
            let libraries = self.discovery.libraries_of(pid);
            self.read_environment(pid, &libraries, |_| true);
        }
    }

    fn consider(&mut self, mapping: Mapping, mapped_ns: Option<u64>) {
        let pid = mapping.pid;
        // Only the name is left to go by when the file cannot be read.
        let named_layer = Layer::named(&mapping.file.path);
        let loaded = match self.discovery.examine(mapping) {
            Ok(loaded) => loaded,
            Err(reason) => {
                log::debug!("{reason}");
                let failure =
                    named_layer.map(|layer| ProcessChange::ProbeFailed { vendor: layer.vendor(), reason });
                return failure.into_iter().for_each(|failure| self.sink.process(pid, failure));
            }
        };
        if let Some(layer) = loaded.library.layer {
            match self.discovery.probe(&loaded) {
                Some(Ok(probed_ns)) if mapped_ns.is_none_or(|mapped_ns| mapped_ns < probed_ns) => {
                    let lateness = match (layer, mapped_ns) {
                        (Layer::Runtime, _) => Lateness::LoadedRuntime,
                        (_, None) => Lateness::Attached,
                        (_, Some(_)) => Lateness::LoadedDriver,
                    };
                    self.sink.process(pid, ProcessChange::ProbedLate(layer.vendor(), lateness));
                    // Their lists can show that it has taken nothing yet.
                    if layer.vendor() != Vendor::Nvidia {
                        self.drivers.list_soon();
                    }
                }
                Some(Err(reason)) => {
                    self.sink.process(pid, ProcessChange::ProbeFailed { vendor: layer.vendor(), reason })
                }
                _ => {}
            }
        }
        self.hook(&loaded);
        if loaded.library.is_python {
            if let Some(Err(error)) =
                self.interpreters.as_mut().map(|interpreters| interpreters.watch(&loaded))
                && self.is_live(pid)
            {
                self.sink.process(
                    pid,
                    ProcessChange::Unsupported { reason: format!("no Python stacks: {error:#}") },
                );
            }
            self.sink
                .process(pid, ProcessChange::Versions { python: host::python_version(&loaded), torch: None });
        }
        if loaded.library.torch_allocator.is_some() {
            if self.is_live(pid) {
                self.torch.add(&loaded, &mut self.discovery, &self.sink);
            } else {
                let reason =
                    "a process loaded PyTorch and ended before its counters could be read".to_owned();
                let coverage = TorchCoverage::Unreadable { reason };
                self.sink.process(pid, ProcessChange::Torch(loaded.torch_vendor(), coverage));
            }
        }
    }

    /// Puts in place what `--stacks` and `--phases` need of one library in one process.
    fn hook(&mut self, loaded: &Loaded) {
        let (pid, hooks) = (loaded.mapping.pid, &loaded.library.hooks);
        if let Some(unwinding) = &self.unwinding {
            unwinding.mapped(loaded.mapping.clone());
        }
        let mut problem = hooks.problem.map(str::to_owned);
        if !hooks.hot.is_empty()
            && let Err(error) = self.discovery.probe_process(loaded, &hooks.hot)
            && stat(pid).is_some()
        {
            problem = Some(format!(
                "--stacks and --phases miss what {} does: {error:#}",
                loaded.mapping.file.path.display()
            ));
        }
        problem.into_iter().for_each(|reason| self.sink.process(pid, ProcessChange::Unsupported { reason }));
    }

    fn is_live(&self, pid: Pid) -> bool {
        self.sink.read(|ledger| ledger.tree.live.contains_key(&pid))
    }

    fn read_memory_limit(&self, pid: Pid) {
        if let Some(bytes) = Cgroup::of(pid).and_then(|cgroup| cgroup.limit_bytes()) {
            self.sink.process(pid, ProcessChange::MemoryLimit { bytes });
        }
    }

    /// The driver takes a tenth of a second or more to initialise, which is our time to look.
    fn driver_initialising(&mut self, pid: Pid, is_cuda: bool) {
        if !self.memo.environment_read.insert((pid, is_cuda)) {
            return;
        }
        let libraries = self.discovery.libraries_of(pid);
        self.read_environment(pid, &libraries, |vendor| (vendor == Vendor::Nvidia) == is_cuda);
        libraries.iter().for_each(|loaded| self.hook(loaded));
        // A process forked after `import torch` has mapped nothing itself.
        for loaded in libraries.iter().filter(|loaded| loaded.library.torch_allocator.is_some()) {
            self.torch.add(loaded, &mut self.discovery, &self.sink);
        }
    }

    fn read_environment(&mut self, pid: Pid, libraries: &[Loaded], is_wanted: impl Fn(Vendor) -> bool) {
        let Some(variables) = Variables::read(pid, libraries) else { return };
        let is_loaded = |vendor: &Vendor| {
            libraries.iter().any(|loaded| loaded.library.layer.is_some_and(|layer| layer.vendor() == *vendor))
        };
        for vendor in Vendor::ALL.into_iter().filter(|&vendor| is_wanted(vendor)).filter(is_loaded) {
            self.memo.unresolved.retain(|(waiting, own, _)| (*waiting, *own) != (pid, vendor));
            self.memo.unresolved.push((pid, vendor, variables.clone()));
        }
        self.resolve_devices();
    }

    fn resolve_devices(&mut self) {
        self.memo.unresolved.retain(|(pid, vendor, variables)| {
            let Some(devices) = self.drivers.devices(*vendor) else { return true };
            self.sink
                .process(*pid, ProcessChange::VisibleDevices(*vendor, variables.resolve(*vendor, devices)));
            false
        });
    }
}
