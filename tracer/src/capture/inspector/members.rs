//! Keeps track of which processes are the job's, and reads their resident memory and their cgroup.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::Inspector;
use crate::{
    capture::{
        clock::now_ns,
        discover::mapping::Mapping,
        program,
        sensors::{
            cgroup::Cgroup,
            processes::{started_ns, stat, sweep_resident},
        },
        target::Target,
    },
    model::{
        Pid,
        event::{ProcessChange, What},
        host::Vendor,
    },
};

const NEWBORN_NS: u64 = 100_000_000;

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
    pub(super) fn take_stock(&mut self, pid: Pid, mapped_ns: Option<u64>) {
        if let Some(program) = program::read(pid) {
            self.sink.process(pid, ProcessChange::Described(program));
        }
        self.scan(pid, mapped_ns);
        if self.is_host() {
            self.read_memory_limit(pid);
        }
    }

    /// Takes stock of a process that was found by its first call to a GPU library.
    pub(super) fn meet(&mut self, pid: Pid) {
        self.take_stock(pid, started_ns(pid));
        if !self.is_live(pid) {
            self.doubt_torch(pid, Vendor::default(), "a process ended before its libraries could be seen");
        }
    }

    /// Takes stock of a process that the kernel programs saw enter the cgroup.
    pub(super) fn receive(&mut self, pid: Pid) {
        self.take_stock(pid, None);
        self.drivers.list_soon();
        if Mapping::all_of(pid).is_empty() {
            self.doubt(pid, "a process entered the cgroup and ended before what it held could be seen");
        }
    }

    /// Takes in processes that were moved into the cgroup unannounced, or over a whole host those
    /// that a driver lists and no probe has met.
    pub(super) fn admit_newcomers(&mut self) {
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

    pub(super) fn read_cgroup(&mut self) {
        if let Some(memory) = self.memo.cgroup.as_ref().and_then(Cgroup::memory)
            && self.memo.cgroup_memory.replace(memory.clone()).as_ref() != Some(&memory)
        {
            self.sink.submit(What::Cgroup(memory));
        }
    }

    pub(super) fn read_memory_limit(&self, pid: Pid) {
        if let Some(bytes) = Cgroup::of(pid).and_then(|cgroup| cgroup.limit_bytes()) {
            self.sink.process(pid, ProcessChange::MemoryLimit { bytes });
        }
    }

    /// A launcher puts a job in its cgroup before the exec. If the kernel later kills the job, it
    /// may be gone before its limit can be read.
    pub(super) fn recall_memory_limit(&mut self, pid: Pid) {
        let Ok(cgroups) = std::fs::read(format!("/proc/{pid}/cgroup")) else { return };
        if cgroups != self.memo.last_limit.0 {
            let Some(cgroup) = Cgroup::of(pid) else { return };
            self.memo.last_limit = (cgroups, cgroup.limit_bytes());
        }
        if let Some(bytes) = self.memo.last_limit.1 {
            self.sink.process(pid, ProcessChange::MemoryLimit { bytes });
        }
    }

    pub(super) fn sweep(&mut self) {
        self.sweep_for_changes().into_iter().for_each(|pid| self.rescan(pid));
    }

    /// Returns the processes whose libraries must be looked at again.
    pub(super) fn sweep_for_changes(&mut self) -> Vec<Pid> {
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

    pub(super) fn forget(&mut self, pid: Pid) {
        self.torch.remove(pid);
        self.discovery.forget(pid);
        self.memo.code_bytes.remove(&pid);
        self.memo.environments.forget(pid);
    }
}
