//! Each fault that a job is built to have is found, and a healthy job has no finding.

use std::fs;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use testbed::Torch;

use crate::harness::{MODES, Machine, Need, POLLS_MS, torch_trials, trials};

/// Tracing for this long is enough for growth to be told from warming up.
const WATCH: [&str; 2] = ["--duration", "4s"];

pub fn trials() -> Vec<Trial> {
    let mut trials = torch_trials![&Torch::versions()[..1], &MODES[..1];
        none_for_healthy_training,
        none_for_healthy_inference,
        a_leak_is_found_and_named,
        a_leak_is_measured_by_the_step,
        a_cache_that_fills_the_device,
        a_fuller_device,
        a_stray_context,
    ];
    trials.extend(trials![&[Need::Root]; a_leak_without_pytorch]);
    trials
}

fn none_for_healthy_training(machine: Machine) -> Result<()> {
    let job = machine.train("--steps 100 --layers 2 --workers 2 --pause-ms 30");
    let report = machine.launch(&["--phases"], &job)?.finish()?;
    report.assert_none("findings");
    assert_eq!(report.json["step_summary"]["count"], 100);
    Ok(())
}

fn none_for_healthy_inference(machine: Machine) -> Result<()> {
    let job = machine.train("--infer --steps 100 --layers 2 --pause-ms 30");
    let report = machine.launch(&["--step-on", "request"], &job)?.finish()?;
    report.assert_none("findings");
    assert_eq!(report.json["step_summary"]["count"], 100);
    Ok(())
}

fn leaking_line(machine: &Machine) -> Result<String> {
    let source = fs::read_to_string(&machine.workloads.train_py)?;
    let index = source.lines().position(|line| line.contains("leaked.append")).context("no leak")?;
    Ok(format!("train.py:{} in main", index + 1))
}

fn a_leak_is_found_and_named(machine: Machine) -> Result<()> {
    let options = "--steps 100000 --layers 2 --pause-ms 30 --leak-kib 1024 --wait-before";
    let mut job = machine.start_ready(&machine.train(options))?;
    job.send("")?;
    let report = machine.attach(&WATCH, &job)?.finish()?;
    report.assert_finding("growth", &["GPU 0", "runs out in about", "--stacks"]);
    let report = machine.attach(&[&WATCH[..], &["--stacks"]].concat(), &job)?.finish()?;
    report.assert_finding("growth", &[&leaking_line(&machine)?]);
    Ok(())
}

fn a_leak_is_measured_by_the_step(machine: Machine) -> Result<()> {
    let job = machine.train("--steps 40 --layers 2 --leak-kib 512");
    let report = machine.launch(&["--stacks", "--phases"], &job)?.finish()?;
    report.assert_finding("growth", &["by 512", "KiB a step", "more steps", &leaking_line(&machine)?]);
    Ok(())
}

fn a_leak_without_pytorch() -> Result<()> {
    let machine = Machine::new()?;
    let report = machine.trace(&machine.script("device 0 repeat 80 { alloc a 8M sleep 50 }"))?;
    report.assert_finding("growth", &["GPU allocations", "runs out in about"]);
    Ok(())
}

/// No freed block suits the next, larger request.
fn a_cache_that_fills_the_device(machine: Machine) -> Result<()> {
    let script = "alloc a 2G free a alloc a 3G free a alloc a 4G free a alloc a 5G sleep 300";
    let report = machine.trace(&machine.tensors(script))?;
    report.assert_finding("fragmentation", &["14.00 GiB", "5.00 GiB", "expandable_segments:True"]);
    Ok(())
}

fn a_fuller_device(machine: Machine) -> Result<()> {
    let machine = machine.with("GPUSIM_DEVICES", "3");
    let report = machine.trace(&machine.tensors("alloc a 2G device 1 alloc b 6G device 2 alloc c 2G"))?;
    report.assert_finding("imbalance", &["GPU 1 peaked at 6.00 GiB", "2.00 GiB"]);
    Ok(())
}

fn a_stray_context(machine: Machine) -> Result<()> {
    let report = machine.trace(&machine.tensors(&format!("context device 1 alloc a 2G sleep {POLLS_MS}")))?;
    report.assert_finding("stray_context", &["GPU 0", "300", "set_device"]);
    Ok(())
}
