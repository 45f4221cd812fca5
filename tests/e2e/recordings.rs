//! A recording gives what the live run gave, and outlasts a kill, a failed launch and a full disk.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::json;
use testbed::{GIB, Output, Process, Torch, eventually};

use crate::harness::{MODES, Machine, Need, gputrace_path, torch_trials, trials};
use crate::verbs::assert_says;

const FORMATS: [&str; 10] =
    ["text", "markdown", "json", "html", "csv", "folded", "perfetto", "pprof", "optimum", "transformers"];

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root];
        a_killed_tracer_leaves_a_recording_that_says_it_was_cut,
        a_failed_launch_leaves_an_older_recording_whole,
        a_full_disk_costs_only_the_files,
        a_limit_on_file_size_costs_only_the_files,
        bad_files_are_refused_in_little_memory,
        a_small_file_cannot_take_much_memory,
    ];
    trials.extend(torch_trials![&Torch::versions()[..1], &MODES[..1];
        replay_equals_live_without_root_or_a_gpu,
        hostile_names_stay_text,
    ]);
    trials
}

fn replay_equals_live_without_root_or_a_gpu(machine: Machine) -> Result<()> {
    let outputs = |side| FORMATS.map(|format| format!("-o {format}:{side}.{format}")).join(" ");
    let options = format!("--stacks --phases -o run.gputrace {}", outputs("live"));
    machine.trace_with(&options, &machine.workload("phases.py", ""))?;

    let machine = machine.unprivileged()?;
    let words = format!("report run.gputrace {}", outputs("replayed"));
    let output = Process::spawn(machine.gputrace()?.env_clear().args(words.split(' ')))?.finish(0)?;
    assert_eq!(output.to_string().as_bytes(), machine.read("live.text")?);
    for format in FORMATS {
        let live = machine.read(&format!("live.{format}"))?;
        assert!(live == machine.read(&format!("replayed.{format}"))?, "{format} differs");
    }
    Ok(())
}

fn a_killed_tracer_leaves_a_recording_that_says_it_was_cut() -> Result<()> {
    let machine = Machine::new()?;
    let job = machine.script("device 0 alloc a 3G wait ready say survived");
    let mut tracer = machine.launch(&["-o", "run.gputrace"], &job)?.process;
    tracer.expect("ready")?;
    // Far less than a chunk has happened, so only the passing of time can have written it.
    eventually("the allocation is on disk", || {
        let report = machine.replay("run.gputrace", 0).ok();
        Ok(report.filter(|report| report.tree().peak("gpu_allocations").bytes() == Some(3 * GIB)))
    })?;
    tracer.signal(Signal::KILL)?;
    tracer.advance_to("survived")?;
    tracer.finish(137)?;

    let report = machine.replay("run.gputrace", 0)?;
    assert_eq!(report.json["cut_short"], true);
    report.tree().peak("gpu_allocations").assert_bytes(3 * GIB).assert_quality("partial");
    let output = machine.verb("report run.gputrace --budget gpu_allocations=4G", 123)?;
    assert_says(&output, &["the recording is cut short", "FAIL: gpu_allocations on GPU 0 is partial"]);
    Ok(())
}

fn a_failed_launch_leaves_an_older_recording_whole() -> Result<()> {
    let machine = Machine::new()?;
    fs::write(machine.path("run.gputrace"), "older")?;
    machine.verb("-o run.gputrace -- ./absent", 127)?;
    machine.verb("-o run.gputrace -o absent/report.json -- true", 125)?;
    machine.verb("report run.gputrace -o run.gputrace", 125)?;
    assert_eq!(machine.read("run.gputrace")?, b"older");
    Ok(())
}

/// The job makes far more events than there is room for, and reaches its peak after them.
fn outgrow(machine: &Machine, setup: &str, cause: &str) -> Result<()> {
    let job = machine.script("device 0 pairs 20000 1M sleep 1000 alloc a 3G say done");
    let mut command = machine.gputrace_after(&format!("mkdir disk; {setup}"))?;
    let output = Process::spawn(command.args(["-o", "disk/run.gputrace", "--"]).args(job))?.finish(125)?;
    assert_says(
        &output,
        &["done", "exited with status 0", "3.00 GiB", "cannot write disk/run.gputrace", cause],
    );
    Ok(())
}

fn a_full_disk_costs_only_the_files() -> Result<()> {
    outgrow(&Machine::new()?, "mount -t tmpfs -o size=8k tmpfs disk", "free some space")
}

fn a_limit_on_file_size_costs_only_the_files() -> Result<()> {
    let machine = Machine::new()?;
    // The simulator's state file must have its full size first.
    machine.start(&machine.script("device 0"))?.finish(0)?;
    outgrow(&machine, "ulimit -f 16", "File too large")
}

/// A recording of one chunk, which holds these zstd blocks.
fn of_blocks(blocks: &[u8]) -> Vec<u8> {
    let frame = [&[0x28, 0xb5, 0x2f, 0xfd, 0, 0x50][..], blocks].concat();
    let head = [1, frame.len() as u32, crc32fast::hash(&frame)].map(u32::to_le_bytes);
    [b"GPUTRACE", head.as_flattened(), &frame].concat()
}

/// A mebibyte of blocks that each stand for 128 KiB: 32 GiB in all.
fn bomb() -> Vec<u8> {
    of_blocks(&[2, 0, 0x10, 1].repeat(1 << 18))
}

/// Events in JSON, all at one time. A run of `~` takes a block of four bytes, and the rest is stored as it is.
fn of_events(events: impl Iterator<Item = String>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for json in events {
        let len = [0x80 | json.len() as u8, 0x80 | (json.len() >> 7) as u8, (json.len() >> 14) as u8];
        bytes.extend([&[0, 0][..], &len, json.as_bytes()].concat());
    }
    let runs = bytes.chunk_by(|a, b| (*a == b'~') == (*b == b'~')).flat_map(|run| run.chunks(128 << 10));
    let block = |run: &[u8]| {
        let is_repeated = run[0] == b'~';
        let head = ((run.len() as u32) << 3 | u32::from(is_repeated) << 1).to_le_bytes();
        [&head[..3], if is_repeated { &run[..1] } else { run }].concat()
    };
    of_blocks(&runs.flat_map(block).collect::<Vec<_>>())
}

/// One long text is copied for each of many processes: by the ledger, or only by the report.
fn a_small_file_cannot_take_much_memory() -> Result<()> {
    let machine = Machine::new()?;
    let long = "~".repeat(2_000_000);
    let began = json!({"began": {"host": {"name": "", "kernel": "", "architecture": "", "cpus": 1},
        "devices": [], "began_unix_ns": 0, "is_attached": false, "resident_error_bytes": 0,
        "detail": {"stacks": false, "phases": false}}});
    let change = |pid: u32, change| json!({"process": {"pid": pid, "change": change}});
    let started = |pid| change(pid, json!({"started": {"parent": 1, "name": ""}}));
    for text in [
        change(1, json!({"described": {"name": "", "script": long}})),
        json!({"source": {"source": "allocator_probes", "problem": long}}),
    ] {
        let events = [began.clone(), started(1), text].into_iter().chain((2..1000).map(started));
        fs::write(machine.path("small"), of_events(events.map(|event| event.to_string())))?;
        let output = report_within(1 << 30, &machine.path("small"))?;
        assert_says(&output, &["cannot read", "MiB of memory for its size", "copy it again"]);
    }
    Ok(())
}

/// What gputrace says as it refuses a file.
fn report_within(data_bytes: u64, file: &Path) -> Result<Output> {
    let mut command = Command::new("prlimit");
    command.args([&format!("--data={data_bytes}"), "--cpu=5"]).arg(gputrace_path()?).arg("report").arg(file);
    Process::spawn(&mut command)?.finish(125)
}

fn bad_files_are_refused_in_little_memory() -> Result<()> {
    let machine = Machine::new()?;
    machine.trace_with("-o run.gputrace", &machine.script("device 0"))?;
    let changed = |at: usize| {
        machine.read("run.gputrace").map(|mut bytes| {
            bytes[at] ^= 0x40;
            bytes
        })
    };
    let cases = [
        (changed(40)?, "it is damaged"),
        (changed(15)?, "it is damaged"),
        (changed(8)?, "use a newer gputrace"),
        (bomb(), "expands to far more"),
        (b"GPUT".to_vec(), "cut short before the run began"),
        (b"\x7fELF".to_vec(), "neither a recording nor"),
        (br#"{"format": 99}"#.to_vec(), "use a newer gputrace"),
        (b"[".repeat(1 << 20), "neither a recording nor"),
    ];
    for (bytes, phrase) in cases {
        fs::write(machine.path("bad"), bytes)?;
        assert_says(&report_within(64 << 20, &machine.path("bad"))?, &["cannot read", phrase]);
    }
    Ok(())
}

/// Short enough for a process's name, which the kernel cuts at fifteen bytes.
const HOSTILE: &str = "=<b>|`\x1b[H\u{9b}\u{202e}";

fn hostile_names_stay_text(machine: Machine) -> Result<()> {
    let source = "import sys, torch\nopen('/proc/self/comm', 'w').write(sys.argv[1])\n\
        torch.cuda.nvtx.range_push(sys.argv[1])\n\
        held = torch.empty(int(sys.argv[2]) << 20, dtype=torch.uint8, device='cuda')\n";
    let script = format!("{HOSTILE}.py");
    fs::write(machine.path(&script), source)?;
    let [old, new] = ["old", "new"].map(|name| format!("{HOSTILE}{name}.gputrace"));
    for (file, mib) in [(&old, "100"), (&new, "200")] {
        let job = vec![machine.tensors("")[0].clone(), (&script).into(), HOSTILE.into(), mib.into()];
        let report = machine.trace_with(&format!("--stacks --phases -o {file}"), &job)?;
        assert_eq!(report.only("phases")["name"], HOSTILE);
    }
    let verbs = [
        (format!("report {new} --phase {HOSTILE}"), 0),
        (format!("report {old} {new}"), 0),
        (format!("diff {old} {new}"), 0),
        (format!("report {new} --phase absent"), 125),
    ];
    for (verb, exit_code) in verbs {
        for format in ["text", "markdown", "json"] {
            let text = machine.verb(&format!("{verb} --format {format}"), exit_code)?.to_string();
            assert!(!text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{text:?}");
            let is_markdown = format == "markdown" && exit_code == 0;
            assert!(text.contains(if is_markdown { r"\<b\>\|\`" } else { "=<b>|`" }), "{text}");
            assert!(!(is_markdown && text.contains("<b>")), "{text}");
        }
    }
    Ok(())
}
