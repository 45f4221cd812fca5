//! Times an allocation and a free on NVIDIA's driver library, under gputrace, bpftrace and empty probes.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use testbed::{Output, Process, Simulator};

use super::{Outcome, Rig, Row, Verdict, floor::Floor, statistics::quantile};
use crate::host;

const TARGET_TIMES_CHEAPER: f64 = 3.0;
const TARGET_TIMES_THE_FLOOR: f64 = 1.15;
const BATCHES: u64 = 20;
const PAIRS_A_BATCH: u64 = 5000;

pub fn run(rig: &Rig) -> Result<Outcome> {
    host::install(&[host::BPFTRACE])?;
    ensure_both_keep_the_same_peak(rig)?;
    let driver = rig.use_real_driver()?;
    let script = format!("try init repeat {BATCHES} {{ pairs {PAIRS_A_BATCH} 64M }}");
    let calls = BATCHES * PAIRS_A_BATCH;
    let mut verbose = rig.command(&rig.gputrace);
    verbose.arg("--verbose");
    let (log, _) = under_gputrace(rig, verbose, "try init")?;
    let rounds = rig.rounds(10);
    let mut samples_us = [const { Vec::new() }; 4];
    for _ in 0..rounds {
        let alone = || finish(rig.command(&rig.workloads.scripted).arg(&script));
        let bare = alone()?;
        let empty = Floor::in_place_of(&log.stderr).and_then(|_floor| alone())?;
        let (ours, report) = under_gputrace(rig, rig.command(&rig.gputrace), &script)?;
        let failures = report["failed_allocations"].as_array().context("the report lists no failures")?;
        let seen: u64 = failures.iter().filter_map(|failure| failure["count"].as_u64()).sum();
        ensure!(seen == calls, "gputrace saw {seen} of {calls} allocations");
        let theirs = under_bpftrace(rig, rig.command("bpftrace"), &driver, &script)?;
        ensure!(theirs.numbers("@failed:") == [calls], "bpftrace missed allocations:\n{theirs}");
        for (samples, output) in samples_us.iter_mut().zip([bare, empty, ours, theirs]) {
            for batch in output.stdout.iter().filter_map(|line| line.strip_prefix("pairs ")) {
                samples.push(batch.split(' ').next().unwrap_or_default().parse::<f64>()? / 1000.0);
            }
        }
    }
    let at = |fraction| samples_us.each_ref().map(|samples| quantile(samples, fraction));
    let [bare_us, empty_us, ours_us, theirs_us] = at(0.0);
    let [_, empty_median_us, our_median_us, their_median_us] = at(0.5);
    let (times_cheaper, times_the_floor) = (theirs_us / ours_us, ours_us / empty_us);
    let version = finish(Command::new("bpftrace").arg("--version"))?.stdout.concat();
    Ok(Outcome {
        rows: vec![
            Row {
                work: "An allocation and a free on NVIDIA's libcuda",
                target: format!("at least {TARGET_TIMES_CHEAPER} times cheaper than bpftrace"),
                measured: format!(
                    "{times_cheaper:.2} times: {ours_us:.2} µs against {theirs_us:.2} µs ({bare_us:.2} µs untraced)"
                ),
                verdict: Verdict::met_if(times_cheaper >= TARGET_TIMES_CHEAPER),
            },
            Row {
                work: "The same, beside empty programs on the same instructions",
                target: format!("within {TARGET_TIMES_THE_FLOOR} times"),
                measured: format!("{times_the_floor:.2} times: {ours_us:.2} µs against {empty_us:.2} µs"),
                verdict: Verdict::met_if(times_the_floor <= TARGET_TIMES_THE_FLOOR),
            },
        ],
        method: format!(
            "the job's thread CPU time, best of {} batches of {PAIRS_A_BATCH} pairs in {rounds} interleaved runs \
             of each (medians: {our_median_us:.2}, {their_median_us:.2} and, empty, {empty_median_us:.2} µs). With no device the calls \
             fail at once, so the time is the probes'. Both counted every allocation, and gputrace lost no event. \
             {version} runs `tests/bench/peak.bt`, which gave gputrace's peak on the simulated driver.",
            samples_us[0].len()
        ),
    })
}

/// On the real driver nothing is ever held, so a script that kept no peak would pass unnoticed.
fn ensure_both_keep_the_same_peak(rig: &Rig) -> Result<()> {
    const SCRIPT: &str = "device 0 alloc a 64M alloc b 32M free a alloc c 128M free b free c";
    let driver = rig.use_driver(&Simulator::build()?.library("libcuda.so.1"))?;
    let with_device = |program: &Path| {
        let mut command = rig.command(program);
        command.env("CUDA_VISIBLE_DEVICES", "0");
        command
    };
    let (_, report) = under_gputrace(rig, with_device(&rig.gputrace), SCRIPT)?;
    let ours =
        report["tree"]["peak"]["gpu_allocations"]["bytes"].as_u64().context("gputrace gave no peak")?;
    let theirs = under_bpftrace(rig, with_device(Path::new("bpftrace")), &driver, SCRIPT)?;
    ensure!(
        theirs.numbers("@peak_bytes:") == [ours],
        "gputrace's peak is {ours}, and bpftrace says:\n{theirs}"
    );
    Ok(())
}

fn under_gputrace(rig: &Rig, mut gputrace: Command, script: &str) -> Result<(Output, Value)> {
    let output =
        finish(gputrace.args(rig.report_options()).arg("--").arg(&rig.workloads.scripted).arg(script))?;
    Ok((output, rig.take_report()?))
}

fn under_bpftrace(rig: &Rig, mut bpftrace: Command, driver: &Path, script: &str) -> Result<Output> {
    let program = include_str!("../../../tests/bench/peak.bt").replace("DRIVER", &driver.to_string_lossy());
    let job = format!("{} {script}", rig.workloads.scripted.display());
    finish(bpftrace.args(["-e", &program, "-c", &job]))
}

fn finish(command: &mut Command) -> Result<Output> {
    Process::spawn(command)?.finish(0)
}
