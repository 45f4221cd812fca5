//! Runs random jobs through the ledger, and compares the report with a brute-force model.

#[path = "../../../tests/e2e/random_job.rs"]
mod random_job;

use proptest::prelude::*;

use super::Ledger;
use crate::{
    model::{
        Pid, ThreadKey,
        call::{Call, ContextCall, Failure, MemoryKind, Via},
        event::{Charge, Detail, Event, ProcessChange, Program, Run, TracedCall, What},
        figure::{Metric, Quality},
        host::{Device, Host, Source, Vendor},
        stack::{Caller, Origin},
    },
    report::schema::{Peaks, Report},
};
use random_job::{Action, Block, Choice, DEVICES, Kind, METRICS, RandomJob, SLOTS, SPAN_BYTES, Step};

const FIRST_PID: Pid = 100;
/// Of a process that no random job has, and whose devices are not known from its start.
const LATE_PID: Pid = FIRST_PID + 1000;

fn uuid(device: usize) -> String {
    format!("GPU-{device}")
}

fn context(device: usize) -> u64 {
    0xc000 + device as u64
}

fn address(block: Block) -> u64 {
    (1 + block.id as u64) * SPAN_BYTES
}

fn allocation(block: Block) -> Vec<Call> {
    const ALIAS: u64 = 0xa000;
    let (address, bytes, handle) = (address(block), block.bytes, block.handle as u64);
    let ordinal = Via::Ordinal(block.device as u32);
    let allocate = |kind, via| Call::Allocate { kind, address, bytes, via };
    let pooled = |place, via| {
        vec![
            Call::Context(ContextCall::Alias { handle: ALIAS, via: place }),
            allocate(MemoryKind::Pooled, via),
        ]
    };
    let mut calls = match block.kind {
        Kind::Plain => vec![allocate(MemoryKind::Device, Via::Thread)],
        Kind::Array => vec![allocate(MemoryKind::Array, Via::Thread)],
        Kind::Managed => vec![allocate(MemoryKind::Managed, Via::Thread)],
        Kind::Pinned => vec![allocate(MemoryKind::Pinned, Via::Thread)],
        Kind::Registered => vec![Call::Register { address, bytes }],
        Kind::Stream => pooled(Via::Handle(context(block.device)), Via::Stream(ALIAS)),
        Kind::Pool => pooled(ordinal, Via::Handle(ALIAS)),
        Kind::HostPool => pooled(Via::Host, Via::Handle(ALIAS)),
        Kind::Virtual => vec![Call::Create { handle, bytes, via: ordinal }],
        Kind::HostVirtual => vec![Call::Create { handle, bytes, via: Via::Host }],
        Kind::Imported => Vec::new(),
    };
    calls.extend(block.is_mapped.then_some(Call::Map { address, bytes, handle }));
    calls
}

fn refusal() -> Call {
    Call::Fail(Failure {
        function: "allocate".into(),
        kind: MemoryKind::Device,
        bytes: 1 << 40,
        error_code: 2,
        is_out_of_memory: true,
        via: Via::Thread,
    })
}

fn calls(step: Step) -> Vec<Call> {
    vec![match step.action {
        Action::Allocate(block) => return allocation(block),
        Action::Free(block) if block.kind == Kind::Registered => Call::Unregister { address: address(block) },
        Action::Free(block) => Call::Free { address: address(block) },
        Action::Retain(block) => Call::Retain { address: address(block) + 1, handle: block.handle as u64 },
        Action::Release(block) => Call::Release { handle: block.handle as u64 },
        Action::Unmap(block) => Call::Unmap { address: address(block), bytes: block.bytes },
        Action::Reset => Call::Context(ContextCall::ResetPrimary { ordinal: step.device as u32 }),
        Action::Refuse => refusal(),
        Action::Exec | Action::Exit => return Vec::new(),
    }]
}

fn call(pid: Pid, thread: usize, call: Call) -> What {
    let origin = Origin { caller: Caller::Python(thread as u32), native: None };
    let thread = 1 + thread as ThreadKey;
    What::Call(TracedCall { pid, thread, vendor: Vendor::Nvidia, entered_ns: 0, origin, call })
}

fn start_cuda(pid: Pid) -> impl Iterator<Item = What> {
    let each = (0..DEVICES).flat_map(|device| {
        let (context, ordinal) = (context(device), device as u32);
        [
            Call::Identify { ordinal, uuid: uuid(device) },
            Call::Context(ContextCall::RetainPrimary { context, ordinal }),
        ]
    });
    [Call::Initialise].into_iter().chain(each).map(move |it| call(pid, 0, it))
}

fn start(pid: Pid) -> impl Iterator<Item = What> {
    let change = ProcessChange::Started { parent: 1, name: "job".into(), host_pid: None };
    [What::Process { pid, change }].into_iter().chain(start_cuda(pid))
}

fn events(job: &RandomJob, selection: Vec<String>) -> Vec<What> {
    let device = |key| Device { key, uuid: uuid(key as usize), index: Some(key), ..Device::default() };
    let devices = (0..DEVICES as u32).map(device).collect();
    let run = Run {
        host: Host::default(),
        root: None,
        devices: selection,
        began_unix_ns: 0,
        rank: None,
        is_attached: false,
        resident_error_bytes: 0,
        detail: Detail { stacks: true, ..Detail::default() },
        ..Run::default()
    };
    let mut events = vec![
        What::Source { source: Source::AllocatorProbes, problem: None },
        What::Driver { vendor: Vendor::Nvidia, version: None, cuda_version: None, devices },
        What::Began(Box::new(run)),
    ];
    let mut unused_pids = FIRST_PID..;
    let mut pids: Vec<_> = unused_pids.by_ref().take(SLOTS).collect();
    events.extend(pids.iter().copied().flat_map(start));
    let mut current = [[None; random_job::THREADS]; SLOTS];
    for &step in &job.steps {
        let pid = pids[step.slot];
        if current[step.slot][step.thread].replace(step.device) != Some(step.device) {
            events.push(call(
                pid,
                step.thread,
                Call::Context(ContextCall::Set { context: context(step.device) }),
            ));
        }
        events.extend(calls(step).into_iter().map(|it| call(pid, step.thread, it)));
        match step.action {
            Action::Exec => {
                events.push(What::Process { pid, change: ProcessChange::Executed(Program::default()) });
                events.extend(start_cuda(pid));
            }
            Action::Exit => {
                pids[step.slot] = unused_pids.next().unwrap();
                events.push(What::Process { pid, change: ProcessChange::Exited });
                events.extend(start(pids[step.slot]));
            }
            _ => continue,
        }
        current[step.slot] = Default::default();
    }
    events
}

fn replay(events: impl IntoIterator<Item = What>) -> Ledger {
    let mut ledger = Ledger::default();
    events.into_iter().zip(1..).for_each(|(what, at_ns)| ledger.apply(Event { at_ns, what }));
    ledger
}

fn report(events: Vec<What>) -> Report {
    Report::new(&replay(events.into_iter().chain([What::Ended { exit_code: None }])))
}

fn assert_peaks(actual: &Peaks, expected: random_job::Peaks, worst: Quality) {
    for (metric, figure) in actual {
        if let Some(position) = METRICS.iter().position(|name| *name == metric.name()) {
            assert_eq!(figure.bytes, Some(expected[position]), "{metric:?}");
            assert!(figure.quality <= worst, "{metric:?}: {figure:?}");
        }
    }
}

fn held_bytes(report: &Report) -> u64 {
    report.allocation_holders.iter().map(|holder| holder.bytes).sum()
}

fn choices() -> impl Strategy<Value = Vec<Choice>> {
    prop::collection::vec(any::<Choice>(), 1..300)
}

#[test]
fn a_peak_that_an_unplaced_block_was_part_of_is_not_exact() {
    let (placed, unplaced) = (FIRST_PID, LATE_PID);
    let take =
        Call::Allocate { kind: MemoryKind::Device, address: SPAN_BYTES, bytes: 4096, via: Via::Thread };
    let enter = Call::Context(ContextCall::Set { context: context(0) });
    let change = ProcessChange::Started { parent: 1, name: "job".into(), host_pid: None };
    let mut events = events(&RandomJob::new(&[], false), vec!["0".into()]);
    events.extend([
        What::Process { pid: unplaced, change },
        call(unplaced, 0, Call::Initialise),
        call(unplaced, 0, Call::Context(ContextCall::RetainPrimary { context: context(0), ordinal: 0 })),
        call(unplaced, 0, enter.clone()),
        call(unplaced, 0, take.clone()),
        call(placed, 0, enter),
        call(placed, 0, take),
        call(placed, 0, Call::Free { address: SPAN_BYTES }),
        call(unplaced, 0, Call::Identify { ordinal: 0, uuid: uuid(0) }),
    ]);
    let figure = &report(events).tree.peak[&Metric::GpuAllocations];
    assert_eq!((figure.bytes, figure.quality), (Some(4096), Quality::Partial));
    assert!(figure.reason.as_ref().unwrap().starts_with("--devices"), "{figure:?}");
}

/// A process takes 4 KiB on each of that many ordinals, is refused on ordinal 0, and goes on with
/// `later`. Only then is that ordinal known to be device 1. Gives each entry's device and bytes held.
fn placed_late(ordinals: u32, later: Option<What>, selection: &[&str]) -> Vec<(Option<String>, Option<u64>)> {
    let change = ProcessChange::Started { parent: 1, name: "job".into(), host_pid: None };
    let mut events = events(&RandomJob::new(&[], false), selection.iter().map(|it| it.to_string()).collect());
    events.extend([What::Process { pid: LATE_PID, change }, call(LATE_PID, 0, Call::Initialise)]);
    events.extend((0..ordinals).map(|ordinal| take_late(ordinal, SPAN_BYTES << ordinal)));
    events.push(call(LATE_PID, 0, refusal()));
    events.extend(later);
    let change = ProcessChange::VisibleDevices(Vendor::Nvidia, vec![uuid(1), uuid(0)]);
    events.push(What::Process { pid: LATE_PID, change });
    let failures = report(events).failed_allocations.into_iter();
    failures.map(|failed| (failed.device, failed.held.unwrap().other_libraries_bytes)).collect()
}

fn take_late(ordinal: u32, address: u64) -> What {
    let (kind, via) = (MemoryKind::Device, Via::Ordinal(ordinal));
    call(LATE_PID, 0, Call::Allocate { kind, address, bytes: 4096, via })
}

#[test]
fn a_failure_moves_to_its_device_with_what_was_held_at_the_time() {
    let (placed, more) = ([(Some(uuid(1)), Some(4096))], || Some(take_late(0, 9 * SPAN_BYTES)));
    assert_eq!(placed_late(1, None, &[]), placed);
    assert_eq!(placed_late(1, more(), &[]), placed);
    assert_eq!(placed_late(2, None, &[]), placed);
    assert_eq!(placed_late(2, more(), &[]), [(None, Some(8192))]);
    assert_eq!(placed_late(1, None, &["0"]), []);
    let exec = What::Process { pid: LATE_PID, change: ProcessChange::Executed(Program::default()) };
    assert_eq!(placed_late(1, Some(exec), &[]), [(None, Some(4096))]);
}

const CONTEXT_BYTES: u64 = 300 << 20;
const BLOCK_BYTES: u64 = 20 << 20;

/// One process on one polled device. An event's time is its place in the list.
struct Polled(Vec<What>);

impl Polled {
    fn new() -> Self {
        let mut events = events(&RandomJob::new(&[], false), Vec::new());
        events.push(What::Source { source: Source::Nvml, problem: None });
        events.push(call(FIRST_PID, 0, Call::Context(ContextCall::Set { context: context(0) })));
        Self(events)
    }

    fn call(mut self, made: Call) -> Self {
        self.0.push(call(FIRST_PID, 0, made));
        self
    }

    /// The call was entered just before the last event. Its size is also its address.
    fn take(self, bytes: u64) -> Self {
        let now_ns = self.0.len() as u64;
        let mut this =
            self.call(Call::Allocate { kind: MemoryKind::Device, address: bytes, bytes, via: Via::Thread });
        if let Some(What::Call(traced)) = this.0.last_mut() {
            traced.entered_ns = now_ns - 1;
        }
        this
    }

    fn context_at_failure_bytes(self) -> Option<u64> {
        report(self.0).failed_allocations[0].held.as_ref().unwrap().context_and_rest_bytes
    }

    fn wants_a_poll(&self) -> bool {
        replay(self.0.clone()).wants_charges()
    }

    fn poll(mut self, bytes: u64) -> Self {
        let charges = vec![Charge { device: 0, pid: FIRST_PID, name: None, bytes: Some(bytes) }];
        self.0.push(What::Charges { vendor: Vendor::Nvidia, began_ns: self.0.len() as u64 + 1, charges });
        self
    }
}

/// The poll's excess is either the free, unfinished, or the allocation that is under way; not both.
#[test]
fn a_poll_between_a_free_and_the_end_of_the_next_allocation_loses_nothing() {
    let held_bytes = CONTEXT_BYTES + BLOCK_BYTES;
    let freed = Polled::new().take(BLOCK_BYTES).poll(held_bytes).call(Call::Free { address: BLOCK_BYTES });
    let report = report(freed.poll(held_bytes).take(2 * BLOCK_BYTES).0);
    assert_eq!(report.tree.peak[&Metric::GpuProcess].bytes, Some(CONTEXT_BYTES + 2 * BLOCK_BYTES));
}

#[test]
fn a_context_that_cannot_be_told_from_a_call_under_way_is_polled_again() {
    assert!(Polled::new().wants_a_poll());
    let guessed = Polled::new().poll(CONTEXT_BYTES).take(BLOCK_BYTES);
    assert!(guessed.wants_a_poll());
    let settled = guessed.poll(CONTEXT_BYTES + BLOCK_BYTES);
    assert!(!settled.wants_a_poll());
    // An excess of just the call's size is that call.
    assert!(!settled.poll(CONTEXT_BYTES + 3 * BLOCK_BYTES).take(2 * BLOCK_BYTES).wants_a_poll());
}

#[test]
fn a_context_that_came_just_before_a_failure_is_held_though_the_job_goes_on() {
    let failed = Polled::new().take(BLOCK_BYTES).poll(BLOCK_BYTES).call(refusal());
    let grown = failed.take(2 * BLOCK_BYTES).poll(CONTEXT_BYTES + 3 * BLOCK_BYTES);
    assert_eq!(grown.context_at_failure_bytes(), Some(CONTEXT_BYTES));
}

#[test]
fn a_call_under_way_at_the_poll_after_a_failure_is_not_taken_for_context() {
    let held_bytes = CONTEXT_BYTES + BLOCK_BYTES;
    let retried = |job: Polled| job.call(refusal()).poll(held_bytes).take(BLOCK_BYTES);
    assert_eq!(retried(Polled::new().poll(CONTEXT_BYTES)).context_at_failure_bytes(), Some(CONTEXT_BYTES));
    // With no poll before, only another can say whether the call was in this one.
    assert_eq!(retried(Polled::new()).context_at_failure_bytes(), None);
    assert_eq!(retried(Polled::new()).poll(held_bytes).context_at_failure_bytes(), Some(CONTEXT_BYTES));
}

proptest! {
    #![proptest_config(crate::seeded_proptest(128))]

    #[test]
    fn every_peak_is_the_models(choices in choices(), has_arrays: bool) {
        let job = RandomJob::new(&choices, has_arrays);
        let report = report(events(&job, Vec::new()));
        let worst = if has_arrays { Quality::Approximate } else { Quality::Exact };
        assert_peaks(&report.tree.peak, job.tree, worst);
        assert_eq!((report.devices.len(), report.processes.len()), (DEVICES, job.processes.len()));
        for (device, expected) in report.devices.iter().zip(job.devices) {
            assert_peaks(&device.peak, expected, worst);
        }
        for (process, expected) in report.processes.iter().zip(job.processes) {
            assert_peaks(&process.peak, expected, worst);
        }
        assert_eq!(held_bytes(&report), job.tree[0]);
    }

    #[test]
    fn one_chosen_device_is_all_that_the_tree_holds(choices in choices(), chosen in 0..DEVICES) {
        let job = RandomJob::new(&choices, false);
        let report = report(events(&job, vec![chosen.to_string()]));
        let [allocations_bytes, managed_bytes, _] = job.devices[chosen];
        assert_peaks(&report.tree.peak, [allocations_bytes, managed_bytes, job.tree[2]], Quality::Exact);
        assert_eq!(held_bytes(&report), allocations_bytes);
    }

    #[test]
    fn after_a_loss_nothing_is_exact(choices in choices(), at: prop::sample::Index, total in 1..20_usize) {
        let mut events = events(&RandomJob::new(&choices, false), Vec::new());
        // The first three do not come through the ring.
        let at = 3 + at.index(events.len() - 3);
        events.splice(at..events.len().min(at + total), [What::Lost { total: total as u64 }]);
        let report = report(events);
        let devices = report.devices.iter().map(|device| &device.peak);
        let processes = report.processes.iter().map(|process| &process.peak);
        for (metric, figure) in devices.chain(processes).chain([&report.tree.peak]).flatten() {
            assert!(figure.quality >= Quality::Partial, "{metric:?}: {figure:?}");
        }
        assert_eq!(report.tree.peak[&Metric::GpuAllocations].quality, Quality::Partial);
    }
}
