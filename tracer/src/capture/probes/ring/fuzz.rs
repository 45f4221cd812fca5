//! Whatever a job passes to a probed function gives events that can be added up and recorded.

use std::sync::Arc;

use tracer_common::records::CALL_DETAIL_WORDS;
use zerocopy::IntoBytes;

use super::*;
use crate::{
    capture::{
        notice,
        sensors::{drivers::Drivers, torch::sample::window},
    },
    fuzz::{self, Dice},
    ledger::Ledger,
    model::{
        event::{Detail, Run},
        host::Source,
    },
    recording::{Codec, is_plausible},
    report::schema::Report,
};

const PID: u64 = 7;

/// The kernel writes the header, and the job chooses the rest.
type Record = (Kind, Vec<u64>);

fn call(row: usize, status: u64, values: [u64; 7 + CALL_DETAIL_WORDS]) -> Record {
    (Kind::Call, [&[0, row as u64 | status << 32], &values[..], &[0]].concat())
}

fn words(bytes: &[u8], len_bytes: usize) -> Vec<u64> {
    let mut words = vec![0; len_bytes / 8];
    words.as_mut_bytes().iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    words
}

fn any_record(dice: &mut Dice) -> Record {
    // Few distinct values, so that records refer to each other.
    let number =
        |dice: &mut Dice| if dice.is_rare() { dice.extreme() } else { dice.below(4) << dice.pick(&[0, 21]) };
    match dice.below(16) {
        0..8 => {
            let (row, status) = (dice.index(CATALOG.len()), dice.pick(&[0, 0, 0, 2]));
            call(row, status, std::array::from_fn(|_| number(dice)))
        }
        8..11 => {
            let mut fields: Vec<_> = (0..5).map(|_| number(dice)).collect();
            fields[1] = fields[1].wrapping_mul(dice.pick(&[1, u64::MAX]));
            fields.push(dice.pick(&[0, 0, 1, 255]));
            (dice.pick(&[Kind::Tensor, Kind::Tensor, Kind::OutOfMemory]), fields)
        }
        11 => {
            let mut bytes = window(40, 0);
            (0..dice.below(8)).for_each(|_| dice.damage(&mut bytes));
            (Kind::TorchDevice, [vec![dice.below(2)], words(&bytes, bytes.len())].concat())
        }
        12 => (Kind::TorchCopied, vec![dice.below(5) | 1 << 32]),
        13 => {
            let name = dice.garble("Optimizer.step#SGD.step", &["#"]);
            (Kind::RangeBegan, [vec![dice.below(5)], words(&name, 128)].concat())
        }
        14 => (Kind::RangeEnded, vec![dice.below(5)]),
        _ if dice.below(8) > 0 => (dice.pick(&[Kind::ThreadExited, Kind::InterpreterFinalising]), Vec::new()),
        _ => {
            let arguments = dice.garble("python\0-m\0train\0", &["\0", "-"]);
            (Kind::Executed, [vec![dice.extreme(), 0, dice.below(257)], words(&arguments, 256)].concat())
        }
    }
}

/// Checks each event on its way to the ledger.
fn report(records: impl Iterator<Item = Record>) -> Report {
    let (notifier, _) = notice::channel(Drivers::default()).unwrap();
    let callers = Callers::new(Arc::default(), None);
    let mut translator = Translator { notifier, callers, torch: FxHashMap::default() };
    let (mut ledger, mut writer, mut reader) = (Ledger::default(), Codec::default(), Codec::default());
    let run = Run { detail: Detail { stacks: true, phases: true, step_on: None }, ..Run::default() };
    for what in [What::Began(run.into()), What::Source { source: Source::AllocatorProbes, problem: None }] {
        ledger.apply(Event { at_ns: 0, what });
    }
    for (at_ns, (kind, body)) in (1..).zip([(Kind::Forked, vec![1, 0, 0])].into_iter().chain(records)) {
        let record = [vec![kind as u64 | PID << 32, at_ns, at_ns / 8 % 2], body].concat();
        let (header, _) = Header::read_from_prefix(record.as_bytes()).unwrap();
        let Some(what) = translator.translate(&header, record.as_bytes()) else { continue };
        let (event, mut bytes) = (Event { at_ns, what }, Vec::new());
        assert!(is_plausible(&event), "a recording with this would be refused: {event:?}");
        writer.encode(&event, &mut bytes);
        assert_eq!(reader.decode(&mut &bytes[..]).unwrap(), event);
        ledger.apply(event);
    }
    Report::new(&ledger)
}

#[test]
fn any_arguments() {
    fuzz::run(150, |dice| {
        let report = report((0..150).map(|_| any_record(dice)));
        let peaks = report.tree.peak.values().filter_map(|figure| figure.bytes);
        // Nothing negative has wrapped round.
        assert!(peaks.max() < Some(1 << 60));
        !report.allocation_holders.is_empty()
    });
}

#[test]
fn refusals_on_countless_devices_that_are_not_there() {
    fuzz::capped(|| {
        let row = CATALOG.iter().position(|function| function.symbol == "cuMemCreate").unwrap();
        let refusal = |ordinal: u64| call(row, 101, [0, 1, 0, 0, 0, 0, 0, 0, 1 | ordinal << 32, 0, 0, 0]);
        assert_eq!(report((1000..11_000).map(refusal)).devices.len(), 0);
    });
}
