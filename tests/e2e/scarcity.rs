//! Short of descriptors or memory, gputrace refuses, dies or admits it, and the job is unharmed.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, MIB, Output, Process};

use crate::harness::{Job, Machine, Need, trials};
use crate::report::{Report, assert_mentions};

/// The second child has a driver that was not probed beforehand.
const SCRIPT: &str = "wait ready
    fork { device 0 alloc a 1G meet meet }
    fork { driver ./libvendored.so sleep 100 device 0 alloc a 2G meet meet }
    join say done";
const PEAK_BYTES: u64 = 3 * GIB;
/// Older kernels take one for each probe.
const MOST_DESCRIPTORS: u64 = 4096;

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root, Need::Program("prlimit")];
        few_descriptors,
        a_low_soft_limit_on_descriptors_costs_nothing,
        little_memory,
    ]
}

fn prepare() -> Result<(Machine, Job)> {
    let machine = Machine::new()?;
    machine.copy_in(&machine.simulator.library("libcuda.so.1"), "libvendored.so")?;
    let job = machine.script(SCRIPT);
    Ok((machine, job))
}

/// Runs the job to its end beside a gputrace that has this limit, and gives that one's ending.
fn attach_under(machine: &Machine, job: &Job, limit: &str) -> Result<(i32, Output)> {
    let mut job = machine.start_ready(job)?;
    let mut command = machine.command("prlimit");
    command.arg(limit).arg(machine.gputrace()?.get_program());
    let mut tracer = Process::spawn(command.args(["--format=json", "--pid", &job.pid().to_string()]))?;
    // Or else it has ended, as its status will show.
    let _ = tracer.expect_on_stderr("gputrace: attached to");
    job.advance_to("done")?;
    job.finish(0)?;
    tracer.end()
}

/// Says whether the figure is exact.
fn is_exact_only_if_right(output: Output) -> Result<bool> {
    let report = Report::parse(&output.stdout.concat(), output)?;
    let peak = report.tree().peak("gpu_allocations");
    if peak.json["quality"] != "unavailable" {
        peak.assert_right_or_partial(PEAK_BYTES);
    }
    Ok(peak.json["quality"] == "exact")
}

/// The limits close in on the lowest at which all works, where the shortage comes latest.
fn few_descriptors() -> Result<()> {
    let (machine, job) = prepare()?;
    let (mut too_few, mut enough) = (0, MOST_DESCRIPTORS);
    while enough - too_few > 2 {
        let limit = too_few.midpoint(enough).min(too_few * 2 + 16);
        let (exit_code, output) = attach_under(&machine, &job, &format!("--nofile={limit}"))?;
        let text = output.to_string();
        assert!([0, 125].contains(&exit_code), "{exit_code} with {limit}:\n{text}");
        if exit_code == 0 && is_exact_only_if_right(output)? {
            enough = limit;
        } else if text.contains("open files") {
            assert_mentions(&text, &["ulimit"]);
            too_few = limit;
        } else {
            // On a busy machine the second driver may be probed late, whatever the limit.
            assert_mentions(&text, &["the probes"]);
            enough = limit;
        }
    }
    assert!(enough < MOST_DESCRIPTORS);
    Ok(())
}

fn a_low_soft_limit_on_descriptors_costs_nothing() -> Result<()> {
    let machine = Machine::new()?;
    let job = machine.script("device 0 alloc a 1G");
    let report = machine.launch_behind(&["prlimit", "--nofile=20:"], &[], &job)?.finish()?;
    report.tree().peak("gpu_allocations").assert_exact(GIB);
    Ok(())
}

fn little_memory() -> Result<()> {
    let (machine, job) = prepare()?;
    let mut reports = 0;
    let limits_mib = [16, 32, 48, 64, 128, 256, 1024];
    for mib in limits_mib {
        if let (0, output) = attach_under(&machine, &job, &format!("--as={}", mib * MIB))? {
            is_exact_only_if_right(output)?;
            reports += 1;
        }
    }
    assert!((1..limits_mib.len()).contains(&reports), "{reports} of the limits left room for a report");
    Ok(())
}
