//! Reads PyTorch's own counters from outside, with no probe on any tensor.

mod allocator;
mod free_blocks;
#[cfg(test)]
mod fuzz;
pub mod layout;
#[cfg(test)]
pub mod sample;

use std::collections::BTreeMap;

use super::processes::{has_not_exec_since_fork, stat};
use crate::{
    capture::{
        clock::now_ns,
        discover::{Discovery, Loaded},
        memory::{Memory, ProcessMemory},
        probes::{TorchWatches, attach::Uprobe},
        sink::Sink,
    },
    model::{
        Pid,
        event::{ProcessChange, What},
        host::Vendor,
        torch::{Occasion, TorchCoverage, TorchReading},
    },
};
use allocator::{Allocator, Backend};

/// An allocator in none of the known places is searched for on one poll in this many.
const SEARCH_EVERY: u64 = 5;

enum State {
    /// The library has yet to choose its allocator.
    Loading,
    /// A forked process with counters in use, which may be only a stale copy of its parent's.
    Inherited,
    Followed(Allocator),
    Unreadable,
}

struct Process {
    vendor: Vendor,
    /// The address of the library's pointer to its allocator.
    pointer: u64,
    sees_resets: bool,
    state: State,
    /// The vector and the offset that the kernel programs were last told of.
    watched: (u64, u64),
}

pub struct TorchSensor {
    processes: BTreeMap<Pid, Process>,
    watches: Option<TorchWatches>,
    polls: u64,
}

impl TorchSensor {
    pub fn new(watches: Option<TorchWatches>) -> Self {
        Self { processes: BTreeMap::new(), watches, polls: 0 }
    }

    pub fn knows(&self, pid: Pid) -> bool {
        self.processes.contains_key(&pid)
    }

    pub fn is_waiting_for_a_library(&self) -> bool {
        self.processes.values().any(|process| matches!(process.state, State::Loading))
    }

    /// Starts following a process that has loaded PyTorch's CUDA library.
    pub fn add(&mut self, library: &Loaded, discovery: &mut Discovery, sink: &Sink) {
        let pid = library.mapping.pid;
        let Some(pointer) = library.library.torch_allocator.and_then(|linked| library.address(linked)) else {
            return;
        };
        if self.knows(pid) {
            return;
        }
        let vendor = library.torch_vendor();
        let sees_resets = matches!(discovery.probe(library), Some(Ok(_)));
        sink.process(
            pid,
            ProcessChange::Versions { python: None, torch: super::host::torch_version(library) },
        );
        sink.process(
            pid,
            ProcessChange::Torch(
                vendor,
                TorchCoverage::Followed { sees_resets: false, sees_errors: false, was_running: false },
            ),
        );
        self.processes
            .insert(pid, Process { vendor, pointer, sees_resets, state: State::Loading, watched: (0, 0) });
        self.advance(pid, discovery, sink);
    }

    pub fn remove(&mut self, pid: Pid) {
        self.processes.remove(&pid);
    }

    /// Makes sure that the process's devices have been looked for since it first used them.
    pub fn find_counters(&mut self, pid: Pid) {
        if let Some(Process { state: State::Followed(allocator), .. }) = self.processes.get_mut(&pid) {
            allocator.read(&ProcessMemory(pid), true);
        }
    }

    /// Lists the free blocks of every device of one process, or of all.
    pub fn read_free_blocks(&mut self, only: Option<Pid>, sink: &Sink) {
        for (&pid, process) in
            self.processes.iter_mut().filter(|(pid, _)| only.is_none_or(|only| only == **pid))
        {
            let State::Followed(allocator) = &mut process.state else { continue };
            for blocks in allocator.free_blocks(&ProcessMemory(pid)) {
                sink.submit(What::FreeBlocks { pid, blocks });
            }
        }
    }

    /// Moves a process on to being followed, once its allocator is chosen and is its own.
    pub fn advance(&mut self, pid: Pid, discovery: &mut Discovery, sink: &Sink) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let memory = ProcessMemory(pid);
        let has_own_gpu = || sink.read(|ledger| ledger.uses_gpu(pid));
        match &process.state {
            // PyTorch refuses to replace an allocator that has been used.
            State::Followed(allocator) if allocator.is_found() => return,
            State::Followed(allocator)
                if memory.read(process.pointer).is_none_or(|object: u64| object == allocator.object) =>
            {
                return;
            }
            State::Inherited if !has_own_gpu() => return,
            State::Unreadable => return,
            _ => {}
        }
        let mut allocator = match Backend::at(&memory, process.pointer) {
            Backend::Native(allocator) => allocator,
            Backend::Unset if memory.read::<u8>(process.pointer).is_some() || !is_forbidden() => return,
            Backend::Unset => {
                return process.give_up(
                    pid,
                    "reading PyTorch's counters needs root, or the right to ptrace the job",
                    sink,
                );
            }
            Backend::Pooled => {
                process.state = State::Unreadable;
                return sink.process(pid, ProcessChange::Torch(process.vendor, TorchCoverage::Pooled));
            }
            Backend::Other(reason) => return process.give_up(pid, reason, sink),
        };
        let was_running =
            allocator.read(&memory, true).is_some_and(|(devices, is_whole)| !devices.is_empty() || !is_whole);
        if was_running && stat(pid).is_none_or(|stat| has_not_exec_since_fork(&stat)) && !has_own_gpu() {
            process.state = State::Inherited;
            return;
        }
        let is_watched =
            self.watches.as_mut().is_some_and(|watches| watches.insert(pid, allocator.watch()).is_ok());
        let mut sees_errors = false;
        for loaded in if is_watched { discovery.libraries_of(pid) } else { Vec::new() } {
            let hooks = &loaded.library.hooks;
            // Without them the end goes unseen, which the figures will say.
            let _ = discovery
                .probe_process(&loaded, &hooks.exits)
                .inspect_err(|error| log::debug!("exits of {pid}: {error:#}"));
            sees_errors |=
                hooks.has(Uprobe::TorchOutOfMemory) && matches!(discovery.probe(&loaded), Some(Ok(_)));
        }
        let sees_resets = process.sees_resets && is_watched;
        sink.process(
            pid,
            ProcessChange::Torch(
                process.vendor,
                TorchCoverage::Followed { sees_resets, sees_errors, was_running },
            ),
        );
        process.state = State::Followed(allocator);
    }

    pub fn advance_all(&mut self, discovery: &mut Discovery, sink: &Sink) {
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.advance(pid, discovery, sink);
        }
    }

    /// Reads every process at once, so that their sum is of one moment.
    pub fn poll(&mut self, occasion: Occasion, sink: &Sink) {
        let may_search = occasion == Occasion::End || self.polls.is_multiple_of(SEARCH_EVERY);
        self.polls += 1;
        let began_ns = now_ns();
        let mut readings = Vec::new();
        for (&pid, process) in &mut self.processes {
            let State::Followed(allocator) = &mut process.state else { continue };
            let Some((devices, is_whole)) = allocator.read(&ProcessMemory(pid), may_search) else { continue };
            readings.push(TorchReading { pid, occasion, is_whole, devices });
            let watch = allocator.watch();
            if let Some(watches) = &mut self.watches
                && std::mem::replace(&mut process.watched, (watch.vectors[0], watch.in_use_offset))
                    != process.watched
            {
                watches.replace(pid, watch);
            }
        }
        if !readings.is_empty() {
            sink.submit(What::Torch { began_ns, readings });
        }
    }
}

impl Process {
    fn give_up(&mut self, pid: Pid, reason: &str, sink: &Sink) {
        self.state = State::Unreadable;
        sink.process(
            pid,
            ProcessChange::Torch(self.vendor, TorchCoverage::Unreadable { reason: reason.to_owned() }),
        );
    }
}

/// Whether the read that has just failed was refused, rather than of memory not yet mapped.
fn is_forbidden() -> bool {
    std::io::Error::last_os_error().kind() == std::io::ErrorKind::PermissionDenied
}
