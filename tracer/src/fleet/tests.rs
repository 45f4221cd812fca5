//! Feeds a fleet made-up events, for what takes minutes or many jobs to happen on a host.

use super::*;
use crate::{
    model::{
        call::{Call, Failure, MemoryKind, Via},
        event::{Charge, DeviceFault},
        figure::{Metric, Quality},
        host::{Device, DeviceMemory, Source},
        stack::{Frame, Origin, Stack},
    },
    report::schema::{Cause, Report},
};

const SECOND_NS: u64 = 1_000_000_000;
const GIB: u64 = 1 << 30;
const VENDOR: Vendor = Vendor::Nvidia;

/// Two devices, of which the first has 16 GiB. Each process is a workload, and started after tracing did.
struct Host {
    fleet: Fleet,
    ledger: Ledger,
    now_ns: u64,
}

impl Host {
    fn new() -> Self {
        let settings = Settings {
            window_ns: SECOND_NS,
            linger_ns: SECOND_NS,
            silence_ns: 60 * SECOND_NS,
            keeps_history: true,
            locate: |pid, _| Identity::new(Kind::Process, pid.to_string()),
            describe: |identity| identity,
            started_ns: |_| Some(u64::MAX),
            started_ticks: |_| Some(1),
        };
        let mut host = Self { fleet: Fleet::new(settings), ledger: Ledger::default(), now_ns: SECOND_NS };
        let devices =
            [0, 1].map(|key| Device { key, uuid: format!("GPU-{key}"), ..Device::default() }).into();
        host.submit(What::Began(Box::new(Run { is_attached: true, ..Run::default() })));
        host.submit(What::Driver { vendor: VENDOR, version: None, cuda_version: None, devices });
        for source in [Source::AllocatorProbes, Source::Nvml] {
            host.submit(What::Source { source, problem: None });
        }
        host.poll();
        host
    }

    fn submit(&mut self, what: What) {
        self.now_ns += 1;
        let event = Event { at_ns: self.now_ns, what };
        self.fleet.route(&event, &self.ledger);
        self.ledger.apply(event);
    }

    fn poll(&mut self) {
        let memory =
            DeviceMemory { total_bytes: 16 * GIB, reserved_bytes: 0, used_bytes: GIB, free_bytes: 15 * GIB };
        let totals = vec![DeviceTotal { device: 0, memory: Some(memory), utilisation_percent: Some(5) }];
        self.submit(What::DeviceTotals { vendor: VENDOR, totals });
    }

    /// Each pid, and what the driver charges it.
    fn list(&mut self, holdings: &[(Pid, u64)]) {
        let charge = |&(pid, bytes): &(Pid, u64)| Charge { device: 0, pid, name: None, bytes: Some(bytes) };
        let charges = holdings.iter().map(charge).collect();
        self.submit(What::Charges { vendor: VENDOR, began_ns: self.now_ns + 1, charges });
    }

    fn call(&mut self, pid: Pid, call: Call) {
        let (origin, entered_ns) = (Origin::default(), self.now_ns);
        self.submit(What::Call(TracedCall { pid, thread: 1, vendor: VENDOR, entered_ns, origin, call }));
    }

    /// Nothing says yet which devices it sees.
    fn initialise(&mut self, pid: Pid) {
        let change = ProcessChange::Started { parent: 0, name: "job".into(), host_pid: None };
        self.submit(What::Process { pid, change });
        self.call(pid, Call::Initialise);
    }

    /// It holds 1 GiB.
    fn start(&mut self, pid: Pid) {
        self.initialise(pid);
        self.call(pid, Call::Identify { ordinal: 0, uuid: "GPU-0".into() });
        self.call(
            pid,
            Call::Allocate { kind: MemoryKind::Device, address: GIB, bytes: GIB, via: Via::Ordinal(0) },
        );
    }

    fn refuse(&mut self, pid: Pid, bytes: u64) {
        let (function, kind, via) = ("allocate".into(), MemoryKind::Device, Via::Ordinal(0));
        self.call(
            pid,
            Call::Fail(Failure { function, kind, bytes, error_code: 2, is_out_of_memory: true, via }),
        );
    }

    /// Adds at least this much to its journal, as text that cannot be compressed to under half.
    fn fill_journal(&mut self, pid: Pid, kib: usize) {
        let mut noise = self.now_ns;
        for _ in 0..kib {
            let words = (0..128).map(|_| {
                noise = noise.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                format!("{:016x}", noise ^ (noise >> 32))
            });
            let stack = Stack { frames: vec![Frame::label(&String::from_iter(words))], is_cut: false };
            self.fleet.give(pid, What::Stack { id: 0, stack }, self.now_ns);
            self.now_ns += 1;
        }
    }

    fn tick_after(&mut self, milliseconds: u64) -> Vec<Keepsake> {
        self.now_ns += milliseconds * 1_000_000;
        self.fleet.tick(&self.ledger, self.now_ns)
    }

    fn snapshot(&self) -> snapshot::Snapshot {
        self.fleet.snapshot(&self.ledger, self.now_ns)
    }

    fn summary(&mut self, pid: Pid) -> Report {
        self.submit(What::Process { pid, change: ProcessChange::Exited });
        let Some(Keepsake::Summary(_, report)) = self.tick_after(2000).pop() else { panic!("no summary") };
        *report
    }

    fn recording(&mut self) -> Report {
        let Some(Keepsake::Recording(_, excerpt)) = self.tick_after(2000).pop() else {
            panic!("no recording")
        };
        replay(&excerpt)
    }
}

fn replay(excerpt: &Excerpt) -> Report {
    let mut ledger = Ledger::default();
    excerpt.events().for_each(|event| ledger.apply(event));
    Report::new(&ledger)
}

#[test]
fn the_journals_share_a_limit_and_a_quiet_one_keeps_all_it_has() {
    let (mut host, quiet) = (Host::new(), 1);
    host.start(quiet);
    for pid in 2..50 {
        host.start(pid);
        host.fill_journal(pid, 200);
    }
    let sum_bytes = |host: &Host| host.fleet.workloads.values().map(Workload::journal_bytes).sum::<usize>();
    assert!(sum_bytes(&host) > MAX_JOURNALS_BYTES);
    host.tick_after(1);
    assert!((MAX_JOURNALS_BYTES * 9 / 10..=MAX_JOURNALS_BYTES).contains(&sum_bytes(&host)));

    host.refuse(quiet, 20 * GIB);
    let report = host.recording();
    let peak = &report.tree.peak[&Metric::GpuAllocations];
    assert_eq!((report.attached, peak.bytes, peak.quality), (false, Some(GIB), Quality::Exact));
}

#[test]
fn a_recording_has_its_failure_however_busy_the_job_is_afterwards() {
    let mut host = Host::new();
    host.start(1);
    host.fill_journal(1, 300);
    host.refuse(1, 20 * GIB);
    host.fill_journal(1, 600);
    let report = host.recording();
    assert_eq!(Vec::from_iter(report.failed_allocations.iter().map(|failed| failed.bytes)), [20 * GIB]);
    assert!(report.attached);
    assert_eq!(report.tree.peak[&Metric::GpuAllocations].quality, Quality::Partial);
}

#[test]
fn a_failure_is_counted_only_once_its_cause_has_settled() {
    let mut host = Host::new();
    host.start(1);
    host.list(&[(1, GIB)]);
    host.refuse(1, 20 * GIB);
    host.tick_after(1400);
    host.refuse(1, 10 * GIB);
    host.tick_after(200);
    // Only now does the neighbour show that left no room for the second.
    host.list(&[(1, GIB), (2, 8 * GIB)]);
    host.tick_after(2000);
    let expected = BTreeMap::from([(Cause::Capacity, 1), (Cause::Neighbour, 1)]);
    assert_eq!(host.snapshot().workloads[0].failures, expected);
}

#[test]
fn a_failure_is_blamed_on_the_neighbours_of_that_moment_with_no_later_list() {
    let (job, traced, untraced) = (1, 2, 3);
    let mut host = Host::new();
    host.start(job);
    host.start(traced);
    host.list(&[(job, GIB), (traced, GIB), (untraced, 3 * GIB)]);
    let (kind, via) = (MemoryKind::Device, Via::Ordinal(0));
    host.call(traced, Call::Allocate { kind, address: 2 * GIB, bytes: 4 * GIB, via });
    host.refuse(job, 10 * GIB);
    host.submit(What::Process { pid: traced, change: ProcessChange::Exited });

    let keepsakes = host.tick_after(2000);
    assert_eq!(host.snapshot().workloads[0].failures, BTreeMap::from([(Cause::Neighbour, 1)]));
    let Some(Keepsake::Recording(_, excerpt)) = keepsakes.first() else { panic!("no recording") };
    let failed = &replay(excerpt).failed_allocations[0];
    let others = &failed.held.as_ref().expect("the device was full").other_processes;
    assert_eq!(
        Vec::from_iter(others.iter().map(|other| (other.pid, other.bytes))),
        [(traced, 5 * GIB), (untraced, 3 * GIB)]
    );
}

/// A job is refused beside a neighbour, and its environment is read that long afterwards.
fn counts_when_placed_after(milliseconds: u64) -> BTreeMap<Cause, u64> {
    let mut host = Host::new();
    host.initialise(1);
    host.list(&[(1, GIB), (2, 8 * GIB)]);
    host.refuse(1, 10 * GIB);
    host.tick_after(milliseconds);
    let change = ProcessChange::VisibleDevices(VENDOR, vec!["GPU-0".into()]);
    host.submit(What::Process { pid: 1, change });
    host.refuse(1, 20 * GIB);
    host.tick_after(2000);
    host.snapshot().workloads[0].failures.clone()
}

#[test]
fn a_failure_waits_a_while_for_its_device_and_is_counted_once() {
    for (milliseconds, cause) in [(1, Cause::Neighbour), (9_000, Cause::Neighbour), (11_000, Cause::Unknown)]
    {
        assert_eq!(
            counts_when_placed_after(milliseconds),
            BTreeMap::from([(cause, 1), (Cause::Capacity, 1)])
        );
    }
}

#[test]
fn a_neighbour_that_held_still_is_not_said_to_have_grown() {
    let mut host = Host::new();
    host.start(1);
    host.list(&[(1, GIB), (2, 8 * GIB)]);
    host.refuse(1, 10 * GIB);
    host.list(&[(1, GIB), (2, 8 * GIB)]);
    let report = host.summary(1);
    assert_eq!((report.failed_allocations[0].cause, report.outsiders.len()), (Cause::Neighbour, 0));
}

#[test]
fn a_burst_of_workloads_is_summarised_a_few_at_a_time_and_none_is_lost() {
    let mut host = Host::new();
    for pid in 1..=100 {
        host.start(pid);
        host.submit(What::Process { pid, change: ProcessChange::Exited });
    }
    assert_eq!([2000, 1, 1].map(|milliseconds| host.tick_after(milliseconds).len()), [64, 36, 0]);
}

fn summarised_peaks(keepsakes: Vec<Keepsake>) -> Vec<(String, Option<u64>)> {
    let peak = |keepsake| match keepsake {
        Keepsake::Summary(identity, report) => {
            (identity.id.clone(), report.tree.peak[&Metric::GpuAllocations].bytes)
        }
        Keepsake::Recording(..) => panic!("nothing failed"),
    };
    keepsakes.into_iter().map(peak).collect()
}

#[test]
fn a_job_that_is_given_the_pid_of_another_is_not_taken_for_it() {
    let later_ticks: [fn(Pid) -> Option<u64>; 2] = [|_| Some(2), |_| None];
    for started_ticks in later_ticks {
        let mut host = Host::new();
        host.start(7);
        // An orphan keeps the first job going.
        let change = ProcessChange::Started { parent: 7, name: "worker".into(), host_pid: None };
        host.submit(What::Process { pid: 8, change });
        host.call(8, Call::Identify { ordinal: 0, uuid: "GPU-0".into() });
        host.submit(What::Process { pid: 7, change: ProcessChange::Exited });
        let (kind, via) = (MemoryKind::Device, Via::Ordinal(0));
        host.call(8, Call::Allocate { kind, address: GIB, bytes: 3 * GIB, via });

        host.fleet.settings.started_ticks = started_ticks;
        host.start(7);
        for pid in [7, 8] {
            host.submit(What::Process { pid, change: ProcessChange::Exited });
        }
        let expected = [("7".to_owned(), Some(3 * GIB)), ("7-2".to_owned(), Some(GIB))];
        assert_eq!(summarised_peaks(host.tick_after(2000)), expected);
    }
}

#[test]
fn a_launchers_jobs_are_one_workload() {
    let mut host = Host::new();
    host.fleet.settings.locate = |_, _| Identity::new(Kind::Process, "5");
    host.start(7);
    host.start(8);
    for pid in [7, 8] {
        host.submit(What::Process { pid, change: ProcessChange::Exited });
    }
    assert_eq!(summarised_peaks(host.tick_after(2000)), [("5".to_owned(), Some(2 * GIB))]);
}

#[test]
fn a_drivers_faults_reach_the_summaries() {
    let mut host = Host::new();
    let (fault, reason) = (DeviceFault::Memory, "summed".to_owned());
    host.submit(What::DeviceFault { vendor: VENDOR, device: 0, fault, reason });
    host.start(1);
    host.list(&[(1, GIB)]);
    host.submit(What::ChargesMissing { vendor: VENDOR, reason: "garbled".to_owned() });
    let peaks = host.summary(1).tree.peak;
    for (metric, reason) in [(Metric::GpuDevice, "summed"), (Metric::GpuProcess, "garbled")] {
        assert_eq!(
            (peaks[&metric].quality, peaks[&metric].reason.as_deref()),
            (Quality::Partial, Some(reason))
        );
    }
}

#[test]
fn a_silent_drivers_last_reading_is_not_shown_as_the_present() {
    let mut host = Host::new();
    let state = |host: &Host| {
        let snapshot = host.snapshot();
        (snapshot.sources[&Source::Nvml].is_working, snapshot.devices[0].memory.map(|it| it.used_bytes))
    };
    host.tick_after(59_000);
    assert_eq!(state(&host), (true, Some(GIB)));
    host.tick_after(2000);
    assert_eq!(state(&host), (false, None));
    host.poll();
    assert_eq!(state(&host), (true, Some(GIB)));
}
