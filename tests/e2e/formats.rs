//! Other tools' formats load in readers that are not ours, and hold the job's true sizes.

use std::collections::BTreeMap;
use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use testbed::{GIB, Gpu, MIB, Process, Torch, read_perfetto_trace};

use crate::harness::{Machine, Need, POLLS_MS, trials};

const HOSTILE: &str = "=1+1;<b>|\"x\",\n\x1b[31m 7";
/// As it reads once its control characters are spelt out.
const SPELT: &str = r#"=1+1;<b>|"x",\n\u{1b}[31m 7"#;

/// Holds 100 MiB from line 3 of a file with the given name, in a range of that name, and 40 MiB more.
const JOB: &str = r#"import sys, torch
source = "\ndef hold():\n return torch.empty(100 << 20, dtype=torch.uint8, device='cuda')"
exec(compile(source, sys.argv[1], "exec"))
with torch.cuda.nvtx.range("outer"):
    a = torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
    with torch.cuda.nvtx.range(sys.argv[1]):
        b = hold()
"#;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root, Need::Program("go")];
        holders_and_ranges_load_with_their_names_as_text,
        without_stacks_profiles_show_the_make_up_or_the_processes,
    ];
    trials.extend(trials![&[Need::Root];
        ranges_that_overlap_keep_their_own_ends,
        a_partial_figure_does_not_pass_as_whole,
    ]);
    trials.extend(trials![&[Need::Root, Need::Program("python3"), Need::NoRealGpu];
        the_timeline_and_the_harness_objects_hold_the_peak,
    ]);
    trials
}

fn run(machine: &Machine, words: &[&str]) -> Result<Vec<String>> {
    Ok(Process::spawn(machine.command(words[0]).args(&words[1..]))?.finish(0)?.stdout)
}

fn read_json(machine: &Machine, name: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&machine.read(name)?)?)
}

/// The bytes at and below each frame, by `go tool pprof`.
fn pprof(machine: &Machine, name: &str) -> Result<BTreeMap<String, u64>> {
    let lines = run(machine, &["go", "tool", "pprof", "-top", "-lines", "-unit=B", "-nodefraction=0", name])?;
    let row = |line: &String| {
        let words: Vec<_> = line.split_whitespace().collect();
        Some((words.get(5..)?.join(" "), words[3].strip_suffix('B')?.parse().ok()?))
    };
    Ok(lines.iter().filter_map(row).collect())
}

/// The same, from the titles in inferno's flame graph.
fn flame_graph(machine: &Machine, name: &str) -> Result<BTreeMap<String, u64>> {
    let (mut options, mut svg) = (inferno::flamegraph::Options::default(), Vec::new());
    inferno::flamegraph::from_reader(&mut options, &machine.read(name)?[..], &mut svg)?;
    let frame = |text: &str| {
        let (name, rest) = text.split_once(" samples, ")?.0.rsplit_once(" (")?;
        let name =
            name.replace("&lt;", "<").replace("&gt;", ">").replace("&quot;", "\"").replace("&apos;", "'");
        Some((name, rest.replace(',', "").parse().ok()?))
    };
    Ok(String::from_utf8(svg)?.split("<title>").skip(1).filter_map(frame).collect())
}

#[track_caller]
fn assert_holds(frames: &BTreeMap<String, u64>, name: &str, bytes: u64) {
    assert_eq!(frames.get(name), Some(&bytes), "{name} in {frames:#?}");
}

#[derive(Debug, Default)]
struct Trace {
    /// By name: when it began and ended, and the name of the slice that it is in.
    slices: BTreeMap<String, (u64, u64, Option<String>)>,
    highest_bytes: BTreeMap<String, u64>,
    instants: Vec<String>,
}

fn perfetto(machine: &Machine, name: &str) -> Result<Trace> {
    let json = read_perfetto_trace(&machine.path(name))?;
    let number =
        |value: &Value| value.as_str().and_then(|text| text.parse::<u64>().ok()).context("no number");
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (mut trace, mut tracks) = (Trace::default(), BTreeMap::new());
    for packet in json["packet"].as_array().context("no packets")? {
        assert_eq!(packet["trustedPacketSequenceId"], 1);
        if let Some(track) = packet.get("trackDescriptor") {
            assert!(tracks.insert(number(&track["uuid"])?, (track, Vec::new())).is_none());
            continue;
        }
        let (event, at_ns) = (&packet["trackEvent"], number(&packet["timestamp"])?);
        let (track, open) = tracks.get_mut(&number(&event["trackUuid"])?).context("no such track")?;
        match event["type"].as_str() {
            Some("TYPE_SLICE_BEGIN") => open.push((text(&event["name"]), at_ns)),
            Some("TYPE_SLICE_END") => {
                let (name, began_ns) = open.pop().context("an end with no beginning")?;
                trace.slices.insert(name, (began_ns, at_ns, open.last().map(|(outer, _)| outer.clone())));
            }
            Some("TYPE_INSTANT") => trace.instants.push(text(&event["name"])),
            Some("TYPE_COUNTER") if track["counter"]["unit"] == "UNIT_SIZE_BYTES" => {
                let highest_bytes = trace.highest_bytes.entry(text(&track["name"])).or_default();
                *highest_bytes = number(&event["counterValue"])?.max(*highest_bytes);
            }
            kind => assert_eq!(kind, Some("TYPE_COUNTER")),
        }
    }
    assert!(tracks.values().all(|(_, open)| open.is_empty()));
    Ok(trace)
}

fn holders_and_ranges_load_with_their_names_as_text() -> Result<()> {
    let machine = Machine::with_torch(&Torch::versions()[0])?;
    let job = vec![machine.tensors("").remove(0), "-c".into(), JOB.into(), HOSTILE.into()];
    machine.trace_with("--stacks --phases -o r.pftrace -o r.pb.gz -o r.folded", &job)?;
    let root = "torch_allocated at its peak (exact)";

    let frames = pprof(&machine, "r.pb.gz")?;
    assert_holds(&frames, root, 140 * MIB);
    assert_holds(&frames, &format!("hold {SPELT}:3"), 100 * MIB);
    assert_holds(&frames, "<module> <string>:5", 40 * MIB);

    let frames = flame_graph(&machine, "r.folded")?;
    assert_holds(&frames, root, 140 * MIB);
    assert_holds(&frames, &format!("hold ({}:3)", SPELT.replace(';', r"\u{3b}")), 100 * MIB);
    assert_holds(&frames, "<module> (<string>:5)", 40 * MIB);

    let trace = perfetto(&machine, "r.pftrace")?;
    assert_eq!(trace.slices.get(SPELT).and_then(|slice| slice.2.as_deref()), Some("outer"), "{trace:?}");
    assert_holds(&trace.highest_bytes, "torch_allocated", 140 * MIB);
    assert!(trace.instants.contains(&"peak torch_allocated: 140.0 MiB (exact)".into()), "{trace:?}");
    Ok(())
}

fn without_stacks_profiles_show_the_make_up_or_the_processes() -> Result<()> {
    let machine = Machine::new()?;
    let both = |script: &str| {
        machine.trace_with("-o r.pb.gz -o r.folded", &machine.script(script))?;
        anyhow::Ok([pprof(&machine, "r.pb.gz")?, flame_graph(&machine, "r.folded")?])
    };
    for frames in both(&format!("device 0 alloc a 1G sleep {POLLS_MS}"))? {
        assert_holds(&frames, "allocations", GIB);
        assert_holds(&frames, "context and the rest", Gpu::CONTEXT_BYTES);
    }
    for frames in both("touch a 200M")? {
        let process = frames.iter().find(|(name, _)| name.starts_with("workload (pid "));
        assert!(process.is_some_and(|(_, bytes)| bytes.abs_diff(200 * MIB) < 100 * MIB), "{frames:?}");
    }
    Ok(())
}

/// A real report with some fields changed, for states that no short job reaches.
fn edited(machine: &Machine, edit: impl FnOnce(&mut Value)) -> Result<()> {
    let mut report = machine.trace(&machine.script("device 0 alloc a 1G sleep 300"))?.json;
    edit(&mut report);
    Ok(fs::write(machine.path("edited.json"), report.to_string())?)
}

fn ranges_that_overlap_keep_their_own_ends() -> Result<()> {
    let machine = Machine::new()?;
    edited(&machine, |report| {
        let phase = |name| {
            let peak = &report["tree"]["peak"];
            json!({"name": name, "count": 1, "seconds": 1, "peak": peak, "before": {}, "after": {}, "change": {}})
        };
        report["phases"] = json!(["a", "b", "c", "d"].map(phase));
        let range = |(phase, at, seconds)| json!({"phase": phase, "pid": 1, "thread": 1, "at_seconds": at, "seconds": seconds});
        report["timeline"]["ranges"] = json!([(0, 0, 2), (1, 0, 1), (2, 1, 3), (3, 2, 0)].map(range));
    })?;
    machine.verb("report edited.json -o r.pftrace", 0)?;
    let slices = perfetto(&machine, "r.pftrace")?.slices.into_values();
    let seconds: Vec<_> =
        slices.map(|(began_ns, ended_ns, _)| [began_ns, ended_ns].map(|ns| ns as f64 / 1e9)).collect();
    assert_eq!(seconds, [[0.0, 2.0], [0.0, 1.0], [1.0, 4.0], [2.0, 2.0]]);
    Ok(())
}

fn a_partial_figure_does_not_pass_as_whole() -> Result<()> {
    let machine = Machine::new()?;
    edited(&machine, |report| {
        for metric in ["gpu_process", "gpu_device"] {
            report["tree"]["peak"][metric]["quality"] = "partial".into();
        }
    })?;
    machine.verb("report edited.json -o optimum:o -o transformers:t -o r.csv -o r.pftrace", 0)?;
    let memory = read_json(&machine, "o")?;
    assert!(memory["max_process_vram"].is_null() && memory["max_ram"].is_f64(), "{memory}");
    assert_eq!(read_json(&machine, "t")?["monitoring_status"], "failed");
    assert!(machine.read("r.csv")?.ends_with(b",gpu_process gpu_device\n"));
    assert!(perfetto(&machine, "r.pftrace")?.highest_bytes.contains_key("gpu_process (partial)"));
    Ok(())
}

fn the_timeline_and_the_harness_objects_hold_the_peak() -> Result<()> {
    let mut machine = Machine::new()?;
    let now_seconds = || SystemTime::now().duration_since(UNIX_EPOCH).map(|since| since.as_secs_f64());
    let began_seconds = now_seconds()?;
    let job = machine.script(&format!("device 1 alloc a 1G sleep {POLLS_MS} alloc b 2G free b"));
    machine.trace_with("-o r.csv -o optimum:o.json -o transformers:t.json", &job)?;

    let script = "import csv, json; print(json.dumps(list(csv.DictReader(open('r.csv'), strict=True))))";
    let rows: Vec<BTreeMap<String, String>> =
        serde_json::from_str(&run(&machine, &["python3", "-c", script])?[0])?;
    let highest = |column: &str| rows.iter().filter_map(|row| row[column].parse::<u64>().ok()).max();
    assert_eq!(highest("gpu_allocations_bytes"), Some(3 * GIB));
    assert_eq!(highest("torch_allocated_bytes"), None);
    assert_eq!(highest("host_pinned_bytes"), Some(0));
    assert!(rows[rows.len() - 1]["seconds"].parse::<f64>()? > 1.0);

    let memory = read_json(&machine, "o.json")?;
    let expected = json!({
        "unit": "MB",
        "max_ram": memory["max_ram"].as_f64().context("no RAM")?,
        "max_global_vram": memory["max_global_vram"].as_f64().context("no device")?,
        "max_process_vram": (3 * GIB + Gpu::CONTEXT_BYTES) as f64 / 1e6,
        "max_reserved": null,
        "max_allocated": null,
    });
    assert_eq!(memory, expected);

    let raw = read_json(&machine, "t.json")?;
    let list = |name: &str| serde_json::from_value::<Vec<f64>>(raw[name].clone());
    let (used_gib, timestamps) = (list("memory_used")?, list("timestamps")?);
    assert_eq!(raw["monitoring_status"], "success");
    assert!(used_gib.contains(&((GIB + Gpu::CONTEXT_BYTES) as f64 / GIB as f64)), "{raw}");
    assert_eq!([list("utilization")?.len(), used_gib.len()], [timestamps.len(); 2]);
    assert!(timestamps[0] == 0.0 && timestamps.is_sorted(), "{raw}");
    assert!((began_seconds..now_seconds()?).contains(&raw["timestamp_0"].as_f64().context("no start")?));

    machine = machine.with("LD_LIBRARY_PATH", "");
    machine.trace_with("-o transformers:t.json", &vec!["true".into()])?;
    assert_eq!(read_json(&machine, "t.json")?["monitoring_status"], "no_gpus_available");
    Ok(())
}
