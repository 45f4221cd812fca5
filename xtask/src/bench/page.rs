//! Weighs and opens the page of a made-up day of training, and looks for a 1 ms spike in it.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use gputrace::{
    model::{
        call::{Call, MemoryKind, Via},
        event::{Detail, Event, ProcessChange, RangeKind, Resident, Run, TracedCall, What},
        host::{Host, Source, Vendor},
        stack::Origin,
    },
    recording::Writer,
};
use testbed::{GIB, MIB, ask_page};

use super::{Outcome, Rig, Row, Verdict, statistics::quantile};
use crate::host;

const TARGET_MB: f64 = 5.0;
const TARGET_SECONDS: f64 = 1.0;
const DAY_SECONDS: u64 = 86_400;
const SPIKE_AT_SECONDS: u64 = 50_000;
const MS_NS: u64 = 1_000_000;
const STEP_BYTES: u64 = 20 * GIB;
const SPIKE_RATIO: u64 = 3;
const PID: u32 = 100;

pub fn run(rig: &Rig) -> Result<Outcome> {
    host::install(&[host::CHROMIUM])?;
    let scratch = tempfile::tempdir()?;
    let [recording, page] = ["day.gputrace", "day.html"].map(|name| scratch.path().join(name));
    Writer::write_all(File::create(&recording)?, day())?;
    let output = rig.command(&rig.gputrace).arg("report").arg(&recording).arg("-o").arg(&page).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let html = fs::read_to_string(page)?;

    let rounds = rig.rounds(10);
    let (mut open_seconds, mut ratio) = (Vec::new(), 0.0);
    for _ in 0..rounds {
        let seen =
            ask_page(&html, 1200, "return [spike('gpu_allocations').ratio, performance.now() / 1000];")?;
        ratio = seen[0].as_f64().context("no spike was drawn")?;
        open_seconds.push(seen[1].as_f64().context("no time was given")?);
    }
    let (size_mb, seconds) = (html.len() as f64 / 1e6, quantile(&open_seconds, 0.5));
    let is_full_height = (ratio / SPIKE_RATIO as f64 - 1.0).abs() < 0.02;
    Ok(Outcome {
        rows: vec![Row {
            work: "the page of a 24-hour run",
            target: format!(
                "under {TARGET_MB} MB, open within {TARGET_SECONDS} s, a 1 ms spike {SPIKE_RATIO} times the rest"
            ),
            measured: format!("{size_mb:.1} MB, {seconds:.2} s, {ratio:.2} times"),
            verdict: Verdict::met_if(size_mb < TARGET_MB && seconds <= TARGET_SECONDS && is_full_height),
        }],
        method: format!(
            "a made-up recording with a range, an allocation and a change of host memory every second. The time \
             is from navigation until the plot's pixels have been read back, median of {rounds} cold starts of \
             headless Chromium; the spike's height is counted in those pixels."
        ),
    })
}

fn day() -> impl Iterator<Item = Event> {
    let run = Run {
        workload: None,
        host: Host::default(),
        root: Some(PID),
        devices: Vec::new(),
        began_unix_ns: 0,
        rank: None,
        is_attached: false,
        resident_error_bytes: 0,
        detail: Detail { phases: true, ..Detail::default() },
    };
    let sources = [Source::ProcessProbes, Source::HostMemoryProbe, Source::AllocatorProbes];
    let started = ProcessChange::Started { parent: 1, name: "train".to_owned(), host_pid: None };
    let opening = [What::Began(Box::new(run))]
        .into_iter()
        .chain(sources.map(|source| What::Source { source, problem: None }))
        .chain([What::Process { pid: PID, change: started }]);
    let ended = Event { at_ns: DAY_SECONDS * 1000 * MS_NS, what: What::Ended { exit_code: Some(0) } };
    opening.map(|what| Event { at_ns: 0, what }).chain((0..DAY_SECONDS).flat_map(step)).chain([ended])
}

fn step(second: u64) -> Vec<Event> {
    let at_ns = |ms: u64| (second * 1000 + ms) * MS_NS;
    let at = |ms, what| Event { at_ns: at_ns(ms), what };
    let call = |ms, call| {
        let (vendor, origin) = (Vendor::Nvidia, Origin::default());
        at(ms, What::Call(TracedCall { pid: PID, thread: 1, vendor, entered_ns: at_ns(ms), origin, call }))
    };
    let take =
        |address, bytes| Call::Allocate { kind: MemoryKind::Device, address, bytes, via: Via::Ordinal(0) };
    let range = |name| What::Range { pid: PID, thread: 1, kind: RangeKind::Nvtx, name };
    let bytes = 30 * GIB + second * MIB / 8;
    let mut events = vec![
        at(1, range(Some("step".to_owned()))),
        at(2, What::TreeResident(Resident { bytes, peak_bytes: bytes, peak_at_ns: at_ns(2) })),
        call(10, take(1 << 40, STEP_BYTES)),
    ];
    if second == SPIKE_AT_SECONDS {
        let spike = take(2 << 40, (SPIKE_RATIO - 1) * STEP_BYTES);
        events.extend([call(500, spike), call(501, Call::Free { address: 2 << 40 })]);
    }
    events.extend([call(800, Call::Free { address: 1 << 40 }), at(900 + second % 97, range(None))]);
    events
}
