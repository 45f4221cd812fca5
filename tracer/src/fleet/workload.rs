//! One workload: its ledger, its recent maxima and what it leaves behind.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use super::{
    Key,
    journal::Journal,
    snapshot::{PER_DEVICE, WorkloadView},
};
use crate::{
    ledger::Ledger,
    model::{
        Pid,
        call::Call,
        event::{DeviceTotal, Event, ProcessChange, Run, TracedCall, What},
        host::Vendor,
        workload::{Identity, Kind},
    },
    report::schema::{Cause, Report},
};

/// After a failure or a last exit, the readings that explain it take this long to come.
const AFTERMATH_NS: u64 = 1_500_000_000;
/// A job that fails in a loop gets a recording no more often than this.
const RECORDING_INTERVAL_NS: u64 = 60_000_000_000;

/// Something to keep on disk.
pub enum Keepsake {
    Summary(Arc<Identity>, Box<Report>),
    /// The minutes before memory ran out.
    Recording(Arc<Identity>, Vec<Event>),
}

/// For each metric of one device, the maxima that may yet be the window's, with their times:
/// falling, oldest first.
type Maxima = [VecDeque<(u64, u64)>; PER_DEVICE.len()];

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
            for (metric, maxima) in PER_DEVICE.iter().zip(self.maxima.get(&gpu.uuid).into_iter().flatten()) {
                let highest = maxima.iter().find(|(at_ns, _)| now_ns - at_ns < window_ns);
                gpu.levels
                    .entry(*metric)
                    .and_modify(|level| level.recent_bytes = highest.map_or(0, |(_, bytes)| *bytes));
            }
        }
    }
}

pub struct Workload {
    pub key: Key,
    pub identity: Arc<Identity>,
    pub ledger: Ledger,
    /// For each device.
    pub maxima: Vec<Maxima>,
    pub failures: BTreeMap<Cause, u64>,
    pub oom_kills: u64,
    /// None unless history is kept.
    journal: Option<Journal>,
    /// When the first failure came that has not been counted yet.
    failed_ns: Option<u64>,
    recorded_ns: Option<u64>,
    emptied_ns: Option<u64>,
}

impl Workload {
    pub fn begin(
        key: Key,
        identity: Identity,
        first: Pid,
        host: &Ledger,
        keeps_history: bool,
        at_ns: u64,
    ) -> Self {
        let template = host.run.clone().unwrap_or_default();
        let run = Run {
            root: identity.id.parse().ok().or(Some(first)).filter(|_| identity.kind == Kind::Process),
            began_unix_ns: template.began_unix_ns + at_ns.saturating_sub(host.began_ns),
            workload: Some(identity.clone()),
            ..template
        };
        let mut workload = Self {
            key,
            identity: Arc::new(identity),
            ledger: Ledger::default(),
            maxima: Vec::new(),
            failures: BTreeMap::new(),
            oom_kills: 0,
            journal: keeps_history.then(|| Journal::new(at_ns)),
            failed_ns: None,
            recorded_ns: None,
            emptied_ns: None,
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
            self.failed_ns.get_or_insert(at_ns);
        }
        let event = Event { at_ns, what };
        if let Some(journal) = &mut self.journal {
            journal.add(&event);
        }
        self.ledger.apply(event);
        self.emptied_ns = self.emptied_ns.or(Some(at_ns)).filter(|_| self.ledger.tree.live.is_empty());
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
            for (metric, maxima) in PER_DEVICE.into_iter().zip(maxima) {
                let bytes = device.scope.gauges[metric].take_recent(now_ns);
                maxima.retain(|&(at_ns, earlier_bytes)| earlier_bytes > bytes && now_ns - at_ns < window_ns);
                maxima.extend(Some((now_ns, bytes)).filter(|_| bytes > 0));
            }
        }
        if self.failed_ns.is_some_and(|failed_ns| now_ns.saturating_sub(failed_ns) >= AFTERMATH_NS) {
            self.review_failures(now_ns, keepsakes);
        }
        if let Some(journal) = &mut self.journal {
            journal.tick(now_ns);
        }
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
            report.seconds = self.emptied_ns.map_or(report.seconds, |at_ns| {
                crate::model::units::seconds(at_ns.saturating_sub(self.ledger.began_ns))
            });
            keepsakes.push(Keepsake::Summary(self.identity.clone(), Box::new(report)));
        }
    }

    fn review_failures(&mut self, now_ns: u64, keepsakes: &mut Vec<Keepsake>) {
        self.failed_ns = None;
        let report = Report::new(&self.ledger);
        let mut counts = BTreeMap::<Cause, u64>::new();
        for failed in report.failed_allocations.iter().filter(|failed| failed.out_of_memory) {
            *counts.entry(failed.cause).or_default() += failed.count;
        }
        // Entries past the ledger's limit are gone, and are taken to be like the latest.
        if let Some(latest) = report.failed_allocations.iter().rfind(|failed| failed.out_of_memory) {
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
        if let Some(journal) = self.journal.as_ref().filter(|_| is_new)
            && self.recorded_ns.is_none_or(|recorded_ns| now_ns - recorded_ns >= RECORDING_INTERVAL_NS)
        {
            self.recorded_ns = Some(now_ns);
            let ended = Event { at_ns: self.ledger.now_ns, what: What::Ended { exit_code: None } };
            keepsakes.push(Keepsake::Recording(
                self.identity.clone(),
                journal.events().into_iter().chain([ended]).collect(),
            ));
        }
    }
}
