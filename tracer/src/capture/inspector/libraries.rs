//! Acts on each library that a process has loaded: probes it, follows it, or says what was missed.

use super::Inspector;
use crate::{
    capture::{
        clock::now_ns,
        discover::{Loaded, mapping::Mapping},
        probes::catalog::Layer,
        sensors::{host, processes::stat},
    },
    model::{
        Pid,
        event::{Lateness, ProcessChange},
        figure::Metric,
        host::Vendor,
        torch::TorchCoverage,
    },
};

/// A process that lives for less cannot have started a driver and allocated through it.
const DRIVER_START_NS: u64 = 100_000_000;

impl Inspector {
    pub(super) fn rescan_all(&mut self) {
        self.sink.live_pids().into_iter().for_each(|pid| self.rescan(pid));
    }

    /// Over a whole host, a GPU library is probed before its process has joined. Reading every file
    /// that anyone runs would cost too much, so these go by their names, and a renamed one is found
    /// through the driver's lists.
    pub(super) fn consider_stranger(&mut self, mapping: Mapping) {
        if self.is_host()
            && Layer::named(&mapping.file.path).is_some()
            && let Ok(loaded) = self.discovery.examine(mapping)
        {
            self.discovery.probe(&loaded);
        }
    }

    /// Its libraries may have been mapped at any time since it started. A launched job starts when
    /// tracing begins, though its process is forked earlier.
    pub(super) fn rescan(&mut self, pid: Pid) {
        if let Some(started_ns) =
            self.sink.read(|ledger| Some(ledger.tree.live.get(&pid)?.process.started_ns.max(ledger.began_ns)))
        {
            self.scan(pid, Some(started_ns));
        }
    }

    /// `mapped_ns` is the earliest that its libraries can have come; none for before tracing.
    pub(super) fn scan(&mut self, pid: Pid, mapped_ns: Option<u64>) {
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
            self.memo.environments.read(pid, &libraries, |_| true);
            self.resolve_devices();
        }
    }

    pub(super) fn consider(&mut self, mapping: Mapping, mapped_ns: Option<u64>) {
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
                let reason = "a process loaded PyTorch and ended before its counters could be read";
                self.doubt_torch(pid, loaded.torch_vendor(), reason);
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

    pub(super) fn is_live(&self, pid: Pid) -> bool {
        self.sink.read(|ledger| ledger.tree.live.contains_key(&pid))
    }

    /// The driver takes a tenth of a second or more to initialise, which is our time to look.
    pub(super) fn driver_initialising(&mut self, pid: Pid, is_cuda: bool) {
        if !self.memo.environments.note_initialising(pid, is_cuda) {
            return;
        }
        let libraries = self.discovery.libraries_of(pid);
        self.memo.environments.read(pid, &libraries, |vendor| (vendor == Vendor::Nvidia) == is_cuda);
        self.resolve_devices();
        libraries.iter().for_each(|loaded| self.hook(loaded));
        // A process forked after `import torch` has mapped nothing itself.
        for loaded in libraries.iter().filter(|loaded| loaded.library.torch_allocator.is_some()) {
            self.torch.add(loaded, &mut self.discovery, &self.sink);
        }
    }

    /// Word of the libraries that were loaded from `since_ns` on was lost, and a process that has
    /// ended cannot be asked.
    pub(super) fn doubt_unheard(&self, since_ns: u64) {
        const REASON: &str = "gputrace fell behind, and a process ended before its libraries could be seen";
        if now_ns() < since_ns + DRIVER_START_NS {
            return;
        }
        let unheard: Vec<_> = self.sink.read(|ledger| {
            let suspects = ledger.tree.ended.iter().filter(|process| {
                process.ended_ns > Some(process.started_ns.max(since_ns) + DRIVER_START_NS)
                    && process.gauges[Metric::TorchAllocated].peak.is_none()
            });
            suspects.map(|process| (process.pid, !process.shares.is_empty())).collect()
        });
        for (pid, was_probed) in unheard {
            if was_probed {
                self.doubt_torch(pid, Vendor::default(), REASON);
            } else {
                self.doubt(pid, REASON);
            }
        }
    }

    /// Nothing is known of what the process held, through a driver or through PyTorch.
    pub(super) fn doubt(&self, pid: Pid, reason: &str) {
        let vendor = Vendor::default();
        self.sink.process(pid, ProcessChange::ProbeFailed { vendor, reason: reason.to_owned() });
        self.doubt_torch(pid, vendor, reason);
    }

    pub(super) fn doubt_torch(&self, pid: Pid, vendor: Vendor, reason: &str) {
        let coverage = TorchCoverage::Unreadable { reason: reason.to_owned() };
        self.sink.process(pid, ProcessChange::Torch(vendor, coverage));
    }
}
