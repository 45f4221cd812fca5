//! No file may make a report, a budget, a diff or a format panic, or cost much.

use std::{fs, path::PathBuf};

use clap::ValueEnum;
use serde_json::{Value, json};

use super::load;
use crate::{
    fuzz::{self, Dice},
    ledger::window::Window,
    model::{
        event::{Event, ProcessChange, What},
        figure::Metric,
        host::Vendor,
        stack::Stack,
        units::Unit,
    },
    recording::{Writer, arbitrary::NAMES, codec::Codec},
    render::{Format, PlainFormat},
    report::{budget::Budget, diff::Diff, schema::Report},
};

const CASES: u64 = 24;

fn open(files: &[Vec<u8>], window: &Window) -> Option<Report> {
    let directory = tempfile::tempdir().unwrap();
    let paths: Vec<PathBuf> = (0..files.len()).map(|part| directory.path().join(part.to_string())).collect();
    paths.iter().zip(files).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    load::read_files(&paths, window).ok()
}

fn recording(dice: &mut Dice) -> Vec<u8> {
    let length = dice.pick(&[5, 60, 60, 400]);
    Writer::write_all(Vec::new(), dice.run(length)).unwrap()
}

fn any_report(dice: &mut Dice) -> Option<Report> {
    let window = match dice.below(6) {
        0 => Window { phase: Some("step".into()), ..Window::default() },
        1 => Window { from_ns: Some(200_000_000), to_ns: dice.pick(&[None, Some(1 << 30)]), phase: None },
        _ => Window::default(),
    };
    let files: Vec<_> = (0..dice.pick(&[1, 1, 1, 3])).map(|_| recording(dice)).collect();
    open(&files, &window)
}

fn show(mut report: Report, other: &Report) {
    let budgets = Metric::ALL.map(|metric| format!("{}=100M", metric.name()).parse::<Budget>().unwrap());
    report.budgets.extend(budgets.map(|budget| budget.check(&report, false)));
    for format in Format::value_variants() {
        format.render(&report, Unit::Auto);
    }
    for [old, new] in [[&report, other], [other, &report]] {
        let diff = Diff::new(old, new, &["5%".parse().unwrap()], true);
        for format in PlainFormat::value_variants() {
            format.render_diff(&diff, ["old", "new"], Unit::Auto);
        }
    }
}

#[test]
fn events_in_any_order() {
    fuzz::run(CASES, |dice| {
        let (Some(report), Some(other)) = (any_report(dice), any_report(dice)) else { return false };
        assert!(open(&[Format::Json.render(&report, Unit::Auto)], &Window::default()).is_some());
        show(report, &other);
        true
    });
}

/// Beneath the checksum, which would otherwise stop them all.
#[test]
fn changed_bytes() {
    fuzz::run(CASES, |dice| {
        let (mut codec, mut chunk) = (Codec::default(), Vec::new());
        for event in dice.run(80) {
            let start = chunk.len();
            codec.encode(&event, &mut chunk);
            // Packed events are short, and unlike JSON most changes to them still decode.
            if dice.below(if chunk.len() - start < 40 { 12 } else { 200 }) == 0 {
                let at = start + dice.below((chunk.len() - start) as u64) as usize;
                chunk[at] ^= 1 << dice.below(8);
            }
        }
        let mut writer = Writer::new(Vec::new()).unwrap();
        writer.write_chunk(&chunk).unwrap();
        open(&[writer.destination], &Window::default()).map(|report| show(report.clone(), &report)).is_some()
    });
}

fn edit(value: &mut Value, dice: &mut Dice, rarity: u64) {
    let is_chosen = dice.below(rarity) == 0;
    match value {
        Value::Array(items) if is_chosen => items.truncate(dice.below(2) as usize),
        Value::Array(items) => items.iter_mut().for_each(|item| edit(item, dice, rarity)),
        Value::Object(fields) => {
            fields.retain(|_, _| dice.below(rarity * 200) > 0);
            fields.values_mut().for_each(|field| edit(field, dice, rarity));
        }
        _ if !is_chosen => {}
        Value::Number(number) if number.is_f64() => {
            *value = json!(dice.pick(&[0.0, -1.0, 1e-300, 1e300, -1e300]))
        }
        Value::Number(_) => *value = json!(dice.pick(&[0, 1, 255, u32::MAX.into(), 1 << 63, u64::MAX])),
        Value::Bool(flag) => *flag = !*flag,
        Value::String(text) if NAMES.contains(&text.as_str()) => *text = dice.pick(&NAMES).into(),
        Value::String(_) | Value::Null => {}
    }
}

#[test]
fn edited_json() {
    fuzz::run(CASES, |dice| {
        let Some(report) = any_report(dice) else { return false };
        let json: Value = serde_json::from_slice(&Format::Json.render(&report, Unit::Auto)).unwrap();
        let accepted = [10, 30, 100, 300].map(|rarity| {
            let mut json = json.clone();
            edit(&mut json, dice, rarity);
            open(&[json.to_string().into_bytes()], &Window::default()).map(|edited| show(edited, &report))
        });
        accepted.iter().any(Option::is_some)
    });
}

/// The error for a run with that many events of one kind, each made from its number.
fn refusal(count: u32, event: impl Fn(u32) -> What) -> String {
    let events = [What::Began(Box::default())].into_iter().chain((0..count).map(event));
    let file = tempfile::NamedTempFile::new().unwrap();
    Writer::write_all(file.as_file(), events.map(|what| Event { at_ns: 0, what })).unwrap();
    format!("{:#}", load::read_files(&[file.path().to_owned()], &Window::default()).map(drop).unwrap_err())
}

#[test]
fn more_than_capture_could_have_recorded() {
    let started = |pid| What::Process {
        pid,
        change: ProcessChange::Started { parent: 0, name: String::new(), host_pid: None },
    };
    let visible = ProcessChange::VisibleDevices(Vendor::Nvidia, vec![String::new(); 4097]);
    for (error, cause) in [
        (refusal(32_769, started), "32768 processes at once"),
        (refusal(65_537, |id| What::Stack { id, stack: Stack::default() }), "65536 stacks"),
        (refusal(1, |pid| What::Process { pid, change: visible.clone() }), "counts or times that no run"),
    ] {
        assert!(error.contains(cause) && error.contains("copy it again"), "{error}");
    }
}
