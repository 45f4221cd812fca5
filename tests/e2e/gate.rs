//! Budgets and `diff` fail a CI job when memory has grown, or cannot be shown not to have.

use std::fs;

use anyhow::Result;
use libtest_mimic::Trial;
use serde_json::json;
use testbed::{GIB, MIB, Process, Torch};

use crate::harness::{MODES, Machine, Need, POLLS_MS, torch_trials, trials};
use crate::verbs::assert_says;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root];
        budgets_hold_the_fullest_device_or_the_total,
        a_commands_own_failure_outranks_a_budget,
        diff_fails_above_a_percentage,
        a_result_lost_to_a_full_disk_is_a_failure,
    ];
    trials.extend(torch_trials![&Torch::versions()[..1], &MODES[..1];
        a_budget_holds_the_upper_bound,
        diff_follows_phases_and_moved_lines,
    ]);
    trials
}

fn a_result_lost_to_a_full_disk_is_a_failure() -> Result<()> {
    let machine = Machine::new()?;
    machine.trace_with("-o run.gputrace", &machine.script("device 0 alloc a 2M"))?;
    let estimate = "estimate --weights 1G --layers 1 --kv-heads 1 --head-size 1 --context 1 --memory 8G";
    for words in ["report run.gputrace", "diff run.gputrace run.gputrace", estimate] {
        let mut command = machine.gputrace_after("exec >/dev/full")?;
        let output = Process::spawn(command.args(words.split(' ')))?.finish(125)?;
        assert_says(&output, &["cannot print the result"]);
    }
    Ok(())
}

fn budgets_hold_the_fullest_device_or_the_total() -> Result<()> {
    let machine = Machine::new()?;
    let script = format!("device 0 alloc a 2G device 1 alloc b 3G sleep {POLLS_MS}");
    machine.trace_with("-o run.gputrace -o report.json", &machine.script(&script))?;
    let cases = [
        (
            "gpu_allocations=3G",
            0,
            "pass: gpu_allocations on GPU 1 peaked at 3.00 GiB, within 3.00 GiB (3221225472 bytes)",
        ),
        ("gpu_allocations=3221225471", 123, "1 B over"),
        ("GPU-Allocations=3gb", 123, "(3000000000 bytes)"),
        ("total:gpu_allocations=5GiB", 0, "pass: gpu_allocations peaked at 5.00 GiB"),
        ("total:gpu_allocations=4.5g", 123, "512.0 MiB over"),
        ("gpu_allocations=8G --budget host_rss=1K", 123, "FAIL: host_rss"),
        ("gpu_process=8G", 123, "Pass --allow-sampled"),
        ("gpu_process=8G --allow-sampled", 0, "pass: gpu_process on GPU 1"),
        ("gpu_process=3G --allow-sampled", 123, "300.0 MiB over"),
        ("torch_allocated=8G --allow-sampled", 123, "torch_allocated is unavailable"),
        ("gpu_allocations=20", 125, "has no unit"),
        ("vram=20G", 125, "is no metric"),
    ];
    for file in ["run.gputrace", "report.json"] {
        for (budget, exit_code, phrase) in cases {
            assert_says(&machine.verb(&format!("report {file} --budget {budget}"), exit_code)?, &[phrase]);
        }
    }
    Ok(())
}

fn a_commands_own_failure_outranks_a_budget() -> Result<()> {
    let machine = Machine::new()?;
    for (own_code, exit_code) in [(0, 123), (7, 7)] {
        let job = machine.script(&format!("device 0 alloc a 2G exit {own_code}"));
        let report =
            machine.launch(&["--budget", "gpu_allocations = 1 gib"], &job)?.finish_with(exit_code)?;
        let check = report.only("budgets");
        assert_eq!([&check["verdict"], &check["limit_bytes"]], [&json!("over"), &json!(GIB)]);
    }
    Ok(())
}

fn a_budget_holds_the_upper_bound(machine: Machine) -> Result<()> {
    let script = "alloc a 1G free a device 1 alloc b 2G free b";
    machine.trace_with("-o run.gputrace", &machine.tensors(script))?;
    let budget =
        |budget, exit_code| machine.verb(&format!("report run.gputrace --budget {budget}"), exit_code);
    assert_says(&budget("total:torch_allocated=2.5G --allow-sampled", 123)?, &["up to 3.00 GiB"]);
    budget("total:torch_allocated=3G --allow-sampled", 0)?;
    budget("torch_allocated=2G", 0).map(drop)
}

fn diff_fails_above_a_percentage() -> Result<()> {
    let machine = Machine::new()?;
    for (name, mib) in [("old", 1000), ("new", 1100)] {
        let job = machine.script(&format!("device 0 touch host 200M alloc a {mib}M"));
        machine.trace_with(&format!("-o {name}.gputrace -o {name}.json"), &job)?;
    }
    let marked = format!("\u{feff}{}", String::from_utf8(machine.read("old.json")?)?.replace('\n', "\r\n"));
    fs::write(machine.path("marked.json"), &marked)?;
    for (name, bytes) in [("le.json", u16::to_le_bytes as fn(u16) -> [u8; 2]), ("be.json", u16::to_be_bytes)]
    {
        fs::write(machine.path(name), marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>())?;
    }
    for old in ["old.gputrace", "old.json", "marked.json", "le.json", "be.json"] {
        let output = machine.verb(&format!("diff {old} new.gputrace"), 0)?;
        assert_says(&output, &["gpu_allocations 1000.0 MiB 1.07 GiB +100.0 MiB +10.0% exact"]);
    }
    let whole = machine.read("new.gputrace")?;
    fs::write(machine.path("cut.gputrace"), &whole[..whole.len() - 1])?;
    let cases = [
        ("old.json new.json --fail-above 9.9%", 123, "gpu_allocations rose by 10.0%, and may rise by 9.9%"),
        ("old.json new.json --fail-above 10", 0, "Peaks"),
        ("new.json old.json --fail-above gpu_allocations=0%", 0, "-100.0 MiB"),
        ("old.json new.json --fail-above torch_allocated=50%", 123, "is unavailable"),
        ("old.json cut.gputrace --fail-above 50%", 123, "is partial"),
        (
            "old.json new.json --format markdown --unit MiB",
            0,
            "| gpu_allocations | 1000.0 MiB | 1100.0 MiB |",
        ),
        ("old.json absent.json", 125, "cannot read absent.json"),
    ];
    for (words, exit_code, phrase) in cases {
        assert_says(&machine.verb(&format!("diff {words}"), exit_code)?, &[phrase]);
    }
    Ok(())
}

fn diff_follows_phases_and_moved_lines(machine: Machine) -> Result<()> {
    for (name, preface, mib) in [("old", "", 200), ("new", "# A line that moves the rest.\n", 500)] {
        let tensor = |mib| format!("torch.empty({mib} << 20, dtype=torch.uint8, device='cuda')");
        let lines = [
            format!("{preface}import torch"),
            format!("with torch.cuda.nvtx.range('load'): a = {}", tensor(100)),
            format!("with torch.cuda.nvtx.range('step'): b = {}", tensor(mib)),
            format!("c = {}", tensor(40)),
        ];
        fs::write(machine.path("job.py"), lines.join("\n"))?;
        let job = vec![machine.tensors("")[0].clone(), "job.py".into()];
        machine.trace_with(&format!("--stacks --phases -o {name}.gputrace -o {name}.json"), &job)?;
    }
    for files in ["old.gputrace new.gputrace", "old.json new.json"] {
        let output = machine.verb(&format!("diff {files} --format json"), 0)?;
        let diff = crate::report::Report::parse(&output.stdout.join("\n"), output)?;
        for (list, name, old_mib) in [("phases", "step", 300), ("lines", "job.py:4", 200)] {
            let change = diff.only(list);
            assert!(change["name"].to_string().contains(name), "{change}");
            assert_eq!([&change["old_bytes"], &change["new_bytes"]], [old_mib * MIB, (old_mib + 300) * MIB]);
        }
    }
    assert_says(&machine.verb("diff old.json new.json", 0)?, &["step 300.0 MiB 600.0 MiB", "job.py:4"]);
    machine.verb("diff old.gputrace new.gputrace --phase load --fail-above torch_allocated=0", 0)?;
    machine.verb("diff old.gputrace new.gputrace --phase step --fail-above torch_allocated=99", 123).map(drop)
}
