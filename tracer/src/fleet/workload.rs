//! One workload: its ledger, its recent maxima and what it leaves behind.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use super::{
    Key,
    journal::{Excerpt, Journal},
    snapshot::WorkloadView,
};
use crate::{
    ledger::Ledger,
    model::{
        call::Call,
        event::{Charge, DeviceTotal, Event, ProcessChange, Run, TracedCall, What},
        figure::Metric,
        host::Vendor,
        units::seconds,
        workload::Identity,
    },
    report::schema::{Cause, Report},
};

/// After a failure or a last exit, the readings that explain it take this long to come.
const AFTERMATH_NS: u64 = 1_500_000_000;
/// A job that fails in a loop gets a recording no more often than this.
const RECORDING_INTERVAL_NS: u64 = 60_000_000_000;
/// And it is told of its neighbours no more often than this.
const NEIGHBOURS_INTERVAL_NS: u64 = 10_000_000;

/// Something to keep on disk.
pub enum Keepsake {
    Summary(Arc<Identity>, Box<Report>),
    /// The minutes before memory ran out.
    Recording(Arc<Identity>, Excerpt),
}

/// For each metric of one device, the maxima that may yet be the window's, with their times:
/// falling, oldest first.
type Maxima = [VecDeque<(u64, u64)>; Metric::NESTED.len()];

/// What is still shown of a workload that has ended.
pub struct Finished {
    pub at_ns: u64,
    pub view: WorkloadView,
    /// By the device's UUID.
    maxima: BTreeMap<Option<String>, Maxima>,
}

impl Finished {
    pub fn tick(&mut self, now_ns: u64, window_ns: u64) {
        for gpu in &mut self.view.gpus {
            for (metric, maxima) in
                Metric::NESTED.iter().zip(self.maxima.get(&gpu.uuid).into_iter().flatten())
            {
                let highest = maxima.iter().find(|(at_ns, _)| now_ns - at_ns < window_ns);
                gpu.levels
                    .entry(*metric)
                    .and_modify(|level| level.recent_bytes = highest.map_or(0, |(_, bytes)| *bytes));
            }
        }
    }
}

pub struct Workload {
    pub(super) key: Key,
    pub identity: Arc<Identity>,
    pub ledger: Ledger,
    /// For each device.
    pub maxima: Vec<Maxima>,
    pub failures: BTreeMap<Cause, u64>,
    pub oom_kills: u64,
    /// None unless history is kept.
    journal: Option<Journal>,
    /// When the first failure came that has not been counted yet, and the latest.
    failed_ns: Option<(u64, u64)>,
    /// The journal as it was before that first failure would have left it.
    rescued: Option<Excerpt>,
    recorded_ns: Option<u64>,
    emptied_ns: Option<u64>,
    /// Until when what it was last told of each vendor's other users will do.
    neighbours_until_ns: [u64; Vendor::ALL.len()],
}

impl Workload {
    pub(super) fn begin(key: Key, identity: Identity, run: Run, keeps_history: bool, at_ns: u64) -> Self {
        let mut workload = Self {
            key,
            identity: Arc::new(identity),
            ledger: Ledger::default(),
            maxima: Vec::new(),
            failures: BTreeMap::new(),
            oom_kills: 0,
            journal: keeps_history.then(|| Journal::new(at_ns)),
            failed_ns: None,
            rescued: None,
            recorded_ns: None,
            emptied_ns: None,
            neighbours_until_ns: Default::default(),
        };
        // It is read as it stands, and is never a recording that was cut short.
        workload.ledger.has_ended = true;
        workload.apply(What::Began(Box::new(run)), at_ns);
        workload
    }

    pub fn apply(&mut self, what: What, at_ns: u64) {
        let is_kill = matches!(what, What::Process { change: ProcessChange::KilledForMemory, .. });
        let is_refusal = matches!(&what, What::Call(TracedCall { call: Call::Fail(failure), .. }) if failure.is_out_of_memory);
        if is_kill || is_refusal || matches!(what, What::OutOfMemory { .. }) {
            self.failed_ns.get_or_insert((at_ns, at_ns)).1 = at_ns;
        }
        let event = Event { at_ns, what };
        if let Some(journal) = &mut self.journal {
            journal.add(&event);
        }
        self.ledger.apply(event);
        self.rotate_journal_if_due(at_ns);
        match (self.ledger.tree.live.is_empty(), self.emptied_ns) {
            (true, None) if self.ledger.tree.started > 0 => {
                self.emptied_ns = Some(at_ns);
                self.shrink();
            }
            (true, _) => {}
            (false, _) => self.emptied_ns = None,
        }
    }

    /// Where workloads come and go quickly, most of them are only waiting out their aftermath.
    fn shrink(&mut self) {
        self.ledger.tree.shrink();
        self.ledger.totals.devices.shrink_to_fit();
        self.journal.iter_mut().for_each(Journal::shrink);
    }

    pub fn journal_bytes(&self) -> usize {
        self.journal.as_ref().map_or(0, Journal::bytes)
    }

    fn rotate_journal_if_due(&mut self, now_ns: u64) {
        if self.journal.as_ref().is_some_and(|journal| journal.is_due_to_rotate(now_ns)) {
            self.rotate_journal(now_ns);
        }
    }

    pub fn rotate_journal(&mut self, now_ns: u64) {
        let Some(journal) = &mut self.journal else { return };
        if self.failed_ns.is_some_and(|(first_ns, _)| journal.is_about_to_lose(first_ns)) {
            self.rescued.get_or_insert_with(|| journal.excerpt(self.ledger.now_ns));
        }
        journal.rotate(now_ns);
    }

    pub fn knows_neighbours(&self, vendor: Vendor, at_ns: u64) -> bool {
        at_ns < self.neighbours_until_ns[vendor as usize]
    }

    /// `charges` are of the whole host.
    pub fn meet_neighbours(&mut self, vendor: Vendor, mut charges: Vec<Charge>, at_ns: u64) {
        charges.retain(|charge| !self.ledger.is_own(charge.pid, at_ns));
        self.neighbours_until_ns[vendor as usize] = at_ns + NEIGHBOURS_INTERVAL_NS;
        self.apply(What::Neighbours { vendor, charges }, at_ns);
    }

    /// Takes the readings of the devices that it uses.
    pub fn read_devices(&mut self, vendor: Vendor, readings: &[DeviceTotal], at_ns: u64) {
        let totals = &self.ledger.totals;
        let used = totals
            .devices
            .iter()
            .filter(|device| device.scope.was_used())
            .filter_map(|device| device.listing.as_ref());
        let own = used
            .filter(|(maker, _)| *maker == vendor)
            .filter_map(|(_, listed)| readings.iter().find(|reading| reading.device == listed.key));
        let own: Vec<_> = own.cloned().collect();
        if !own.is_empty() && self.emptied_ns.is_none() {
            self.apply(What::DeviceTotals { vendor, totals: own }, at_ns);
        }
    }

    pub fn tick(&mut self, now_ns: u64, window_ns: u64, keepsakes: &mut Vec<Keepsake>) {
        let devices = &mut self.ledger.totals.devices;
        self.maxima.resize_with(devices.len(), Default::default);
        for (device, maxima) in devices.iter_mut().zip(&mut self.maxima) {
            for (metric, maxima) in Metric::NESTED.into_iter().zip(maxima) {
                let bytes = device.scope.gauges[metric].take_recent(now_ns);
                maxima.retain(|&(at_ns, earlier_bytes)| earlier_bytes > bytes && now_ns - at_ns < window_ns);
                maxima.extend(Some((now_ns, bytes)).filter(|_| bytes > 0));
            }
        }
        let unplaced_ns = self.ledger.failures.first_unplaced_ns(now_ns);
        let settled_ns = unplaced_ns.unwrap_or(now_ns).saturating_sub(AFTERMATH_NS);
        if self.failed_ns.is_some_and(|(first_ns, _)| first_ns <= settled_ns) {
            self.review_failures(settled_ns, keepsakes);
        }
        self.rotate_journal_if_due(now_ns);
    }

    pub fn is_over(&self, now_ns: u64) -> bool {
        self.emptied_ns.is_some_and(|emptied_ns| now_ns.saturating_sub(emptied_ns) >= AFTERMATH_NS)
    }

    pub fn finish(mut self, now_ns: u64, keepsakes: &mut Vec<Keepsake>) -> Finished {
        self.summarise(keepsakes);
        let view = WorkloadView { is_finished: true, processes: Vec::new(), ..self.view() };
        let uuids = self.ledger.totals.devices.into_iter().map(|device| device.uuid);
        let maxima = uuids.zip(self.maxima).filter(|(uuid, _)| view.gpus.iter().any(|gpu| gpu.uuid == *uuid));
        Finished { at_ns: now_ns, maxima: maxima.collect(), view }
    }

    pub fn summarise(&mut self, keepsakes: &mut Vec<Keepsake>) {
        if self.failed_ns.is_some() {
            // The last failure is the one that it died of.
            self.recorded_ns = None;
            self.review_failures(self.ledger.now_ns, keepsakes);
        }
        // Not every process that opens a GPU library goes on to use a GPU.
        if self.journal.is_some() && (self.ledger.totals.tree.was_used() || !self.failures.is_empty()) {
            let mut report = Report::new(&self.ledger);
            report.seconds = self.emptied_ns.map_or(report.seconds, |at_ns| self.seconds_at(at_ns));
            keepsakes.push(Keepsake::Summary(self.identity.clone(), Box::new(report)));
        }
    }

    fn seconds_at(&self, at_ns: u64) -> f64 {
        seconds(at_ns.saturating_sub(self.ledger.began_ns))
    }

    /// Counts those up to `settled_ns`. The cause of a later one may yet change, and a count cannot.
    fn review_failures(&mut self, settled_ns: u64, keepsakes: &mut Vec<Keepsake>) {
        let later_ns = self.failed_ns.map(|(_, latest_ns)| latest_ns).filter(|&at_ns| at_ns > settled_ns);
        self.failed_ns = later_ns.map(|at_ns| (at_ns, at_ns));
        let (report, settled_seconds) = (Report::new(&self.ledger), self.seconds_at(settled_ns));
        let refusals = report.failed_allocations.iter();
        let mut refusals =
            refusals.filter(|failed| failed.out_of_memory && failed.at_seconds <= settled_seconds);
        let mut counts = BTreeMap::<Cause, u64>::new();
        for failed in refusals.clone() {
            *counts.entry(failed.cause).or_default() += failed.count;
        }
        // Entries past the ledger's limit are gone, and are taken to be like the latest.
        if let Some(latest) = refusals.next_back() {
            *counts.entry(latest.cause).or_default() += report.coverage.omitted_failed_allocations;
        }
        let kills = report.oom_kills.len() as u64;
        // PyTorch recovers from most refusals, and those are not listed.
        let mut is_new = kills > self.oom_kills;
        self.oom_kills = self.oom_kills.max(kills);
        for (cause, count) in counts {
            let known = self.failures.entry(cause).or_default();
            is_new |= count > *known;
            *known = count.max(*known);
        }
        let rescued = self.rescued.take();
        if let Some(journal) = self.journal.as_ref().filter(|_| is_new)
            && self.recorded_ns.is_none_or(|recorded_ns| settled_ns >= recorded_ns + RECORDING_INTERVAL_NS)
        {
            self.recorded_ns = Some(settled_ns);
            let excerpt = rescued.unwrap_or_else(|| journal.excerpt(self.ledger.now_ns));
            keepsakes.push(Keepsake::Recording(self.identity.clone(), excerpt));
        }
    }
}
