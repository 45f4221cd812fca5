//! Sorts one host's events into workloads, each with a ledger like that of a single run.
//!
//! Like the ledger it reads no file and no clock; it is handed what identifies a process.

mod journal;
pub mod snapshot;
#[cfg(test)]
mod tests;
mod workload;

use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    ledger::Ledger,
    model::{
        Pid,
        call::Call,
        event::{DeviceTotal, Event, ProcessChange, Run, TracedCall, What},
        host::Vendor,
        stack::Caller,
        workload::{Identity, Kind},
    },
};
pub use journal::Excerpt;
pub use workload::Keepsake;
use workload::{Finished, Workload};

/// Past this many at once, further workloads share one, so that the series stay bounded.
const MAX_LIVE: usize = 1024;
const MAX_FINISHED: usize = 1024;
/// In one tick, since each report takes some 60 KiB. Further workloads finish at the next.
const MAX_KEEPSAKES: usize = 64;
/// For all journals together. Past it, the largest give up their older events.
const MAX_JOURNALS_BYTES: usize = 8 << 20;
/// A process's last figures come within this long of its exit.
const LAST_FIGURES_NS: u64 = 1_000_000_000;

#[derive(Clone, Copy)]
pub struct Settings {
    /// The span of each recent maximum.
    pub window_ns: u64,
    /// How long a finished workload stays in snapshots.
    pub linger_ns: u64,
    /// A driver that has given no reading for this long has hung.
    pub silence_ns: u64,
    /// Whether to make summaries, and recordings of the time before memory ran out.
    pub keeps_history: bool,
    /// Tells a process's workload from its pid and name.
    pub locate: fn(Pid, &str) -> Identity,
    /// Fills in the names of a workload that is new.
    pub describe: fn(Identity) -> Identity,
    /// When a process was created, which may be long before it is found. None once it has gone.
    pub started_ns: fn(Pid) -> Option<u64>,
    /// The same by the kernel's own count, which is the same at every reading.
    pub started_ticks: fn(Pid) -> Option<u64>,
}

/// One vendor's latest readings of its devices.
struct Poll {
    at_ns: u64,
    readings: Vec<DeviceTotal>,
}

#[derive(Clone, Eq, Hash, PartialEq)]
struct Key {
    kind: Kind,
    id: String,
    /// One user cannot join another's workload by naming a cgroup after it.
    uid: Option<u32>,
    /// Where the id is a pid, this tells its process from the next to be given that pid.
    birth: Option<u64>,
}

pub struct Fleet {
    settings: Settings,
    workloads: BTreeMap<u64, Workload>,
    serials: FxHashMap<Key, u64>,
    /// Each process's workload. An entry outlives its process until the workload finishes or the
    /// next tick, since its last figures come after its exit.
    members: FxHashMap<Pid, u64>,
    next_serial: u64,
    /// What every new ledger must be told of the host: its sources, its devices and their faults.
    preamble: Vec<What>,
    finished: VecDeque<Finished>,
    polls: BTreeMap<Vendor, Poll>,
    /// The live processes with a GPU library that could not be probed.
    unprobed: FxHashSet<Pid>,
}

impl Fleet {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            workloads: BTreeMap::new(),
            serials: FxHashMap::default(),
            members: FxHashMap::default(),
            next_serial: 0,
            preamble: Vec::new(),
            finished: VecDeque::new(),
            polls: BTreeMap::new(),
            unprobed: FxHashSet::default(),
        }
    }

    /// `host` is the ledger of every traced process together, before it has had this event.
    pub fn route(&mut self, event: &Event, host: &Ledger) {
        let at_ns = event.at_ns;
        self.watch_sources(event, host);
        match &event.what {
            What::Process { pid, change: ProcessChange::Started { parent, name, .. } } => {
                if host.tree.live.contains_key(pid) {
                    self.give(*pid, What::Process { pid: *pid, change: ProcessChange::Exited }, at_ns);
                }
                let inherited =
                    self.members.get(parent).copied().filter(|_| host.tree.live.contains_key(parent));
                let serial = inherited.unwrap_or_else(|| self.workload_of(*pid, name, host, at_ns));
                self.members.insert(*pid, serial);
                self.give(*pid, event.what.clone(), at_ns);
            }
            What::Call(TracedCall { pid, vendor, origin, call, .. }) => {
                if matches!(call, Call::Fail(failure) if failure.is_device_full()) {
                    self.introduce_neighbours(*pid, *vendor, host, at_ns);
                }
                self.give_with_stack(*pid, origin.caller, event, host)
            }
            What::OutOfMemory { pid, refusal, .. } => {
                if let Some(live) = host.tree.live.get(pid) {
                    self.introduce_neighbours(*pid, live.torch_vendor, host, at_ns);
                }
                self.give_with_stack(*pid, refusal.caller, event, host)
            }
            What::Process { pid, .. } | What::FreeBlocks { pid, .. } => {
                self.give(*pid, event.what.clone(), at_ns)
            }
            What::Torch { began_ns, readings } => {
                self.share(
                    readings,
                    |reading| reading.pid,
                    |readings| What::Torch { began_ns: *began_ns, readings },
                    at_ns,
                );
            }
            What::ResidentSweep(samples) => {
                self.share(samples, |sample| sample.pid, What::ResidentSweep, at_ns)
            }
            What::Charges { vendor, began_ns, charges } => {
                let mut own = self.split(charges, |charge| charge.pid);
                for (serial, workload) in &mut self.workloads {
                    if workload.ledger.failures.awaits_charges() {
                        workload.meet_neighbours(*vendor, charges.clone(), at_ns);
                    }
                    let charges = own.remove(serial).unwrap_or_default();
                    workload.apply(What::Charges { vendor: *vendor, began_ns: *began_ns, charges }, at_ns);
                }
            }
            What::DeviceTotals { vendor, totals } => {
                self.workloads.values_mut().for_each(|workload| workload.read_devices(*vendor, totals, at_ns))
            }
            What::Lost { total } => {
                let more = total.saturating_sub(host.lost_events);
                self.workloads.values_mut().for_each(|workload| {
                    workload.apply(What::Lost { total: workload.ledger.lost_events + more }, at_ns)
                });
            }
            What::ChargesMissing { .. } => self.give_all(event),
            What::Source { .. } | What::Driver { .. } | What::DeviceFault { .. }
                if !self.preamble.contains(&event.what) =>
            {
                // A fault that has passed is no reason to doubt a workload that starts after it.
                if !matches!(&event.what, What::Source { source, problem: Some(_) } if host.is_active(*source))
                {
                    self.preamble.push(event.what.clone());
                }
                self.give_all(event);
            }
            _ => {}
        }
    }

    /// Notes what shows whether a source works now, which a ledger does not keep.
    fn watch_sources(&mut self, event: &Event, host: &Ledger) {
        match &event.what {
            What::DeviceTotals { vendor, totals } => {
                self.polls.insert(*vendor, Poll { at_ns: event.at_ns, readings: totals.clone() });
            }
            What::Process { pid, change: ProcessChange::ProbeFailed { .. } } => {
                self.unprobed.extend(Some(pid).filter(|pid| host.tree.live.contains_key(pid)));
            }
            What::Process {
                pid,
                change: ProcessChange::Started { .. } | ProcessChange::Executed(_) | ProcessChange::Exited,
            } => {
                self.unprobed.remove(pid);
            }
            _ => {}
        }
    }

    /// Moves the windows on, and retires what has finished. Returns what is to be kept on disk.
    pub fn tick(&mut self, host: &Ledger, now_ns: u64) -> Vec<Keepsake> {
        let mut keepsakes = Vec::new();
        for workload in self.workloads.values_mut() {
            workload.tick(now_ns, self.settings.window_ns, &mut keepsakes);
        }
        let mut over = self.workloads.extract_if(.., |_, workload| workload.is_over(now_ns));
        while keepsakes.len() < MAX_KEEPSAKES
            && let Some((_, workload)) = over.next()
        {
            self.serials.remove(&workload.key);
            self.finished.push_back(workload.finish(now_ns, &mut keepsakes));
        }
        drop(over);
        let Settings { linger_ns, window_ns, .. } = self.settings;
        let excess = self.finished.len().saturating_sub(MAX_FINISHED);
        self.finished.drain(..excess);
        self.finished.retain(|finished| now_ns - finished.at_ns < linger_ns);
        self.finished.iter_mut().for_each(|finished| finished.tick(now_ns, window_ns));
        self.members.retain(|pid, serial| {
            self.workloads.contains_key(serial) && host.tree.had(*pid, now_ns.saturating_sub(LAST_FIGURES_NS))
        });
        self.bound_journals(now_ns);
        // A burst of workloads must not leave its room behind.
        self.members.shrink_to(2 * self.members.len());
        self.serials.shrink_to(2 * self.serials.len());
        self.finished.shrink_to(2 * self.finished.len());
        keepsakes
    }

    fn bound_journals(&mut self, now_ns: u64) {
        let sizes = self.workloads.iter().map(|(serial, workload)| (workload.journal_bytes(), *serial));
        let mut largest: BinaryHeap<_> = sizes.collect();
        let mut sum_bytes: usize = largest.iter().map(|(bytes, _)| bytes).sum();
        // Two rotations leave a journal empty, so this ends.
        while sum_bytes > MAX_JOURNALS_BYTES
            && let Some((bytes, serial)) = largest.pop()
            && let Some(workload) = self.workloads.get_mut(&serial)
        {
            workload.rotate_journal(now_ns);
            sum_bytes = sum_bytes - bytes + workload.journal_bytes();
            largest.push((workload.journal_bytes(), serial));
        }
    }

    /// Ends every workload where it stands, as tracing stops.
    pub fn close(&mut self) -> Vec<Keepsake> {
        let mut keepsakes = Vec::new();
        std::mem::take(&mut self.workloads).into_values().for_each(|mut workload| {
            // The rest of a job that still runs is missing from its summary.
            workload.ledger.has_ended = workload.ledger.tree.live.is_empty();
            workload.summarise(&mut keepsakes);
        });
        self.serials.clear();
        keepsakes
    }

    fn workload_of(&mut self, pid: Pid, name: &str, host: &Ledger, at_ns: u64) -> u64 {
        let mut identity = (self.settings.locate)(pid, name);
        let mut key = self.key_of(&identity, at_ns);
        if self.workloads.len() >= MAX_LIVE && !self.serials.contains_key(&key) {
            identity = Identity::new(Kind::Other, "other");
            key = self.key_of(&identity, at_ns);
        }
        if let Some(&serial) = self.serials.get(&key) {
            return serial;
        }
        let root = identity.root();
        let identity = self.claim_labels((self.settings.describe)(identity));
        self.next_serial += 1;
        self.serials.insert(key.clone(), self.next_serial);
        let run = Run { root, ..self.run_of(&identity, pid, host, at_ns) };
        let mut workload = Workload::begin(key, identity, run, self.settings.keeps_history, at_ns);
        self.preamble.iter().for_each(|what| workload.apply(what.clone(), at_ns));
        for vendor in Vendor::ALL {
            workload.apply(What::DeviceTotals { vendor, totals: host.totals.latest_readings(vendor) }, at_ns);
        }
        self.workloads.insert(self.next_serial, workload);
        self.next_serial
    }

    fn key_of(&self, identity: &Identity, at_ns: u64) -> Key {
        // Nothing else can belong with a process that has gone, so any number of its own will do.
        let birth = identity.root().map(|root| (self.settings.started_ticks)(root).unwrap_or(at_ns));
        Key { kind: identity.kind, id: identity.id.clone(), uid: identity.uid, birth }
    }

    /// Two series must not have the same labels. A finished workload gives up its own; a live one keeps them.
    fn claim_labels(&mut self, wanted: Identity) -> Identity {
        let (mut identity, mut namesakes) = (wanted.clone(), 1);
        while self.workloads.values().any(|workload| *workload.identity == identity) {
            namesakes += 1;
            identity.id = format!("{}-{namesakes}", wanted.id);
        }
        self.finished.retain(|finished| *finished.view.identity != identity);
        identity
    }

    fn run_of(&self, identity: &Identity, first: Pid, host: &Ledger, at_ns: u64) -> Run {
        let hosts_run = host.run.clone().unwrap_or_default();
        Run {
            began_unix_ns: hosts_run.began_unix_ns + at_ns.saturating_sub(host.began_ns),
            workload: Some(identity.clone()),
            is_attached: (self.settings.started_ns)(first)
                .is_some_and(|started_ns| started_ns < host.began_ns),
            ..hosts_run
        }
    }

    fn give_all(&mut self, event: &Event) {
        self.workloads.values_mut().for_each(|workload| workload.apply(event.what.clone(), event.at_ns));
    }

    fn give(&mut self, pid: Pid, what: What, at_ns: u64) {
        if let Some(workload) = self.members.get(&pid).and_then(|serial| self.workloads.get_mut(serial)) {
            workload.apply(what, at_ns);
        }
    }

    /// Neighbours matter only to a failure, and telling everyone of everyone would be quadratic.
    fn introduce_neighbours(&mut self, pid: Pid, vendor: Vendor, host: &Ledger, at_ns: u64) {
        if let Some(workload) = self.members.get(&pid).and_then(|serial| self.workloads.get_mut(serial))
            && !workload.knows_neighbours(vendor, at_ns)
        {
            workload.meet_neighbours(vendor, host.carried_charges(vendor), at_ns);
        }
    }

    fn give_with_stack(&mut self, pid: Pid, caller: Caller, event: &Event, host: &Ledger) {
        if let Caller::Python(id) = caller
            && let Some(stack) = host.stacks.get(&id)
        {
            self.give(pid, What::Stack { id, stack: stack.clone() }, event.at_ns);
        }
        self.give(pid, event.what.clone(), event.at_ns);
    }

    fn split<T: Clone>(&self, items: &[T], pid: fn(&T) -> Pid) -> FxHashMap<u64, Vec<T>> {
        let mut shares = FxHashMap::<u64, Vec<T>>::default();
        for item in items {
            self.members
                .get(&pid(item))
                .into_iter()
                .for_each(|serial| shares.entry(*serial).or_default().push(item.clone()));
        }
        shares
    }

    fn share<T: Clone>(
        &mut self,
        items: &[T],
        pid: fn(&T) -> Pid,
        event: impl Fn(Vec<T>) -> What,
        at_ns: u64,
    ) {
        for (serial, share) in self.split(items, pid) {
            if let Some(workload) = self.workloads.get_mut(&serial) {
                workload.apply(event(share), at_ns);
            }
        }
    }
}
