//! Sorts one host's events into workloads, each with a ledger like that of a single run.
//!
//! Like the ledger it reads no file and no clock; it is handed what identifies a process.

mod journal;
pub mod snapshot;
mod workload;

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use crate::{
    ledger::Ledger,
    model::{
        Pid,
        event::{Event, ProcessChange, TracedCall, What},
        host::Vendor,
        stack::Caller,
        workload::{Identity, Kind},
    },
};
pub use workload::Keepsake;
use workload::{Finished, Workload};

/// Past this many at once, further workloads share one, so that the series stay bounded.
const MAX_LIVE: usize = 1024;
const MAX_FINISHED: usize = 1024;

#[derive(Clone, Copy)]
pub struct Settings {
    /// The span of each recent maximum.
    pub window_ns: u64,
    /// How long a finished workload stays in snapshots.
    pub linger_ns: u64,
    /// Whether to make summaries, and recordings of the time before memory ran out.
    pub keeps_history: bool,
    /// Tells a process's workload from its pid and name.
    pub locate: fn(Pid, &str) -> Identity,
    /// Fills in the names of a workload that is new.
    pub describe: fn(Identity) -> Identity,
}

/// One user cannot join another's workload by naming a cgroup after it.
type Key = (Kind, String, Option<u32>);

pub struct Fleet {
    settings: Settings,
    workloads: BTreeMap<u64, Workload>,
    serials: FxHashMap<Key, u64>,
    /// Each process's workload. An entry outlives its process until the workload finishes or the
    /// next tick, since its last figures come after its exit.
    members: FxHashMap<Pid, u64>,
    next_serial: u64,
    /// What every new ledger must be told of the host: its sources and its devices.
    preamble: Vec<What>,
    finished: VecDeque<Finished>,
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
        }
    }

    /// `host` is the ledger of every traced process together, before it has had this event.
    pub fn route(&mut self, event: &Event, host: &Ledger) {
        let at_ns = event.at_ns;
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
            What::Call(TracedCall { pid, origin, .. }) => {
                self.give_with_stack(*pid, origin.caller, event, host)
            }
            What::OutOfMemory { pid, refusal, .. } => self.give_with_stack(*pid, refusal.caller, event, host),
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
                    // Neighbours matter only to a failure, and telling everyone of everyone would be quadratic.
                    let charges = if workload.ledger.failures.awaits_charges() {
                        charges.clone()
                    } else {
                        own.remove(serial).unwrap_or_default()
                    };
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
            What::Source { .. } | What::Driver { .. } if !self.preamble.contains(&event.what) => {
                // A fault that has passed is no reason to doubt a workload that starts after it.
                if !matches!(&event.what, What::Source { source, problem: Some(_) } if host.is_active(*source))
                {
                    self.preamble.push(event.what.clone());
                }
                self.workloads.values_mut().for_each(|workload| workload.apply(event.what.clone(), at_ns));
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
        let over: Vec<_> = self.workloads.extract_if(.., |_, workload| workload.is_over(now_ns)).collect();
        for (_, workload) in over {
            self.serials.remove(&workload.key);
            self.finished.push_back(workload.finish(now_ns, &mut keepsakes));
        }
        let Settings { linger_ns, window_ns, .. } = self.settings;
        let excess = self.finished.len().saturating_sub(MAX_FINISHED);
        self.finished.drain(..excess);
        self.finished.retain(|finished| now_ns - finished.at_ns < linger_ns);
        self.finished.iter_mut().for_each(|finished| finished.tick(now_ns, window_ns));
        self.members.retain(|pid, serial| {
            self.workloads.contains_key(serial) && host.tree.had(*pid, now_ns.saturating_sub(1_000_000_000))
        });
        keepsakes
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
        let key_of = |identity: &Identity| (identity.kind, identity.id.clone(), identity.uid);
        let mut identity = (self.settings.locate)(pid, name);
        if self.workloads.len() >= MAX_LIVE && !self.serials.contains_key(&key_of(&identity)) {
            identity = Identity::new(Kind::Other, "other");
        }
        let key = key_of(&identity);
        if let Some(&serial) = self.serials.get(&key) {
            return serial;
        }
        let identity = (self.settings.describe)(identity);
        // Two series must not have the same labels.
        self.finished.retain(|finished| *finished.view.identity != identity);
        self.next_serial += 1;
        self.serials.insert(key.clone(), self.next_serial);
        let mut workload = Workload::begin(key, identity, pid, host, self.settings.keeps_history, at_ns);
        self.preamble.iter().for_each(|what| workload.apply(what.clone(), at_ns));
        for vendor in Vendor::ALL {
            workload.apply(What::DeviceTotals { vendor, totals: host.totals.latest_readings(vendor) }, at_ns);
        }
        self.workloads.insert(self.next_serial, workload);
        self.next_serial
    }

    fn give(&mut self, pid: Pid, what: What, at_ns: u64) {
        if let Some(workload) = self.members.get(&pid).and_then(|serial| self.workloads.get_mut(serial)) {
            workload.apply(what, at_ns);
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
