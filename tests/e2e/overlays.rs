//! A library is probed, and its calls count once, however it is shared, copied, deleted or replaced.

use std::fs;

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{MIB, Torch, eventually};

use crate::harness::{Job, Machine, Need, trial, trials};
use crate::report::Report;

/// `overlay LOWER NAME` mounts one at `NAME`, with its changes in memory.
const PRELUDE: &str = r#"set -e; mkdir layers; mount -t tmpfs layers layers
    overlay() {
        mkdir "$2" "layers/$2" "layers/$2-work"
        mount -t overlay "$2" -o "lowerdir=$1,upperdir=layers/$2,workdir=layers/$2-work" "$2"
    }"#;
const WORK: &str = "device 0 repeat 3 { alloc a 64M free a } try alloc b 80G";

pub fn trials() -> Vec<Trial> {
    let needs = [Need::Root, Need::Program("unshare")];
    let mut trials = trials![&needs; overlays_of_one_driver_count_once, a_copied_up_driver_is_probed_anew];
    trials.push(trial("overlays::overlays_of_one_pytorch_count_once", &needs, || {
        overlays_of_one_pytorch_count_once(&Torch::versions()[0])
    }));
    trials.extend(trials![&[Need::Root]; a_deleted_driver_is_probed, a_replaced_driver_is_probed]);
    trials
}

fn with_overlays(script: &str, arguments: Job) -> Job {
    let script = format!("{PRELUDE}\n{script}");
    ["unshare", "--mount", "sh", "-c", &script].map(Into::into).into_iter().chain(arguments).collect()
}

#[track_caller]
fn assert_counted_once(report: &Report, pids: &[u64]) {
    let failures = report.list("failed_allocations");
    assert_eq!(failures.len(), pids.len(), "{failures:?}");
    for (&pid, failure) in pids.iter().zip(failures) {
        report.process(pid).peak("gpu_allocations").assert_bytes(64 * MIB);
        assert_eq!((failure["pid"].as_u64(), failure["count"].as_u64()), (Some(pid), Some(1)));
    }
}

/// Runs a script in which each of two `run DIRECTORY` loads a driver that has not been seen.
fn trace_two_runs(script: &str) -> Result<()> {
    let machine = Machine::new()?;
    fs::create_dir(machine.scratch.path().join("image"))?;
    machine.copy_in(&machine.simulator.library("libcuda.so.1"), "image/libcuda.so.1")?;
    let script = format!(r#"run() {{ "$0" "driver $1/libcuda.so.1 wait loaded {WORK}"; }}; {script}"#);
    let mut tracer =
        machine.launch(&["-v"], &with_overlays(&script, vec![machine.workloads.scripted.clone().into()]))?;
    let is_probing = |line: &&String| {
        line.contains("probing") && line.contains(&*machine.scratch.path().to_string_lossy())
    };
    for runs in 1..=2 {
        tracer.process.expect("loaded")?;
        eventually("the driver is probed", || {
            Ok((tracer.process.output().stderr.iter().filter(is_probing).count() == runs).then_some(()))
        })?;
        tracer.process.send("")?;
    }
    let report = tracer.finish()?;
    assert_counted_once(&report, &report.output.numbers("loaded"));
    report.tree().peak("gpu_allocations").assert_exact(64 * MIB);
    Ok(())
}

fn overlays_of_one_driver_count_once() -> Result<()> {
    trace_two_runs("overlay image one; overlay image two; run one; run two")
}

/// The copy keeps the path, the inode number and the time of modification, and has no probes.
fn a_copied_up_driver_is_probed_anew() -> Result<()> {
    trace_two_runs("overlay image one; run one; chmod 700 one/libcuda.so.1; run one")
}

fn overlays_of_one_pytorch_count_once(version: &str) -> Result<()> {
    let machine = Machine::with_torch(version)?;
    let script = r#"image=${0%/bin/python}; overlay "$image" one; overlay "$image" two
        one/bin/python "$@"; two/bin/python "$@""#;
    let report = machine.trace(&with_overlays(script, machine.tensors("alloc kept 1G overflow 20G")))?;
    let (failures, truths) = (report.list("failed_allocations"), report.output.json_lines());
    assert_eq!((failures.len(), truths.len()), (2, 2), "{failures:?}");
    for (failure, truth) in failures.iter().zip(truths) {
        assert_eq!(failure["call"], "torch.OutOfMemoryError");
        assert_eq!((&failure["pid"], failure["count"].as_u64()), (&truth["pid"], Some(1)));
    }
    report.tree().peak("torch_allocated").assert_bytes(1024 * MIB);
    Ok(())
}

/// Attaches to a job whose driver's name no longer leads to the file that it runs.
fn attach_after_removal(replacement: Option<&str>) -> Result<()> {
    let machine = Machine::new()?;
    let driver = machine.copy_in(&machine.simulator.library("libcuda.so.1"), "libcuda.so.1")?;
    let mut job =
        machine.start_ready(&machine.script(&format!("driver ./libcuda.so.1 wait ready {WORK}")))?;
    fs::remove_file(driver)?;
    if let Some(library) = replacement {
        machine.copy_in(&machine.simulator.library(library), "libcuda.so.1")?;
    }
    let tracer = machine.attach(&[], &job)?;
    job.send("")?;
    job.finish(0)?;
    assert_counted_once(&tracer.finish()?, &[job.pid()]);
    Ok(())
}

fn a_deleted_driver_is_probed() -> Result<()> {
    attach_after_removal(None)
}

fn a_replaced_driver_is_probed() -> Result<()> {
    attach_after_removal(Some("libcudart.so.12"))
}
