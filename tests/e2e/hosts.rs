//! The recordings of one job's ranks add up to one report.

use std::fs;

use anyhow::Result;
use libtest_mimic::Trial;
use serde_json::json;
use testbed::{GIB, Gpu, Process};

use crate::harness::{Machine, Need, await_polls, trials};
use crate::verbs::assert_says;

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root];
        overlapping_hosts_add_up,
        hosts_in_turn_do_not,
        a_shared_device_counts_once,
        a_process_in_two_recordings_is_refused,
        names_take_the_pid_and_the_rank,
    ]
}

/// Starts a rank on `machine`'s GPUs, which records into `home` and waits once it has run its script.
fn start(machine: &Machine, home: &Machine, host: &str, rank: u32, script: &str) -> Result<Process> {
    let mut command = machine.gputrace_after(&format!("hostname {host}"))?;
    command.env("RANK", rank.to_string()).arg("-o").arg(home.path("%h-%r.gputrace")).arg("--");
    let mut process = Process::spawn(command.args(machine.script(&format!("{script} wait ready"))))?;
    process.expect("ready")?;
    Ok(process)
}

// A simulated device's UUID follows its index, so each host uses an index of its own.
fn overlapping_hosts_add_up() -> Result<()> {
    let (home, other) = (Machine::new()?, Machine::new()?);
    let mut first = start(&home, &home, "ash", 0, "device 0 alloc a 2G")?;
    start(&other, &home, "elm", 1, "device 1 alloc a 3G")?.finish(0)?;
    first.finish(0)?;

    let files = "ash-0.gputrace elm-1.gputrace";
    let report = home.replay(files, 0)?;
    report.tree().peak("gpu_allocations").assert_bytes(5 * GIB).assert_quality("sampled");
    report.device(0).peak("gpu_allocations").assert_exact(2 * GIB);
    report.device(1).peak("gpu_allocations").assert_exact(3 * GIB);
    let parts: Vec<_> = (report.list("parts").iter())
        .map(|part| {
            json!([part["host"], part["rank"], part["is_worst"], part["peak"]["gpu_allocations"]["bytes"]])
        })
        .collect();
    assert_eq!(parts, [json!(["ash", 0, false, 2 * GIB]), json!(["elm", 1, true, 3 * GIB])]);
    let output = home.verb(&format!("report {files} --budget gpu_allocations=2.5G"), 123)?;
    assert_says(&output, &["elm-1.gputrace (worst)", "FAIL: gpu_allocations on GPU 1 of elm"]);

    fs::copy(home.path("ash-0.gputrace"), home.path("copy.gputrace"))?;
    assert_says(&home.verb(&format!("report {files} copy.gputrace"), 125)?, &["are the same recording"]);
    Ok(())
}

fn a_process_in_two_recordings_is_refused() -> Result<()> {
    let machine = Machine::new()?;
    let [first, second] = ["a.gputrace", "b.gputrace"].map(|name| machine.path(name).display().to_string());
    let mut launcher = machine.launch(&["-o", &first], &machine.script("device 0 alloc a 1G wait ready"))?;
    let pid = launcher.process.expect("ready")?;
    machine.attach_by(&["--pid", &pid, "-o", &second])?.interrupt()?;
    launcher.finish()?;
    assert_says(&machine.verb("report a.gputrace b.gputrace", 125)?, &[&format!("both traced pid {pid}")]);
    Ok(())
}

fn hosts_in_turn_do_not() -> Result<()> {
    let (home, other) = (Machine::new()?, Machine::new()?);
    start(&home, &home, "ash", 0, "device 0 alloc a 3G")?.finish(0)?;
    start(&other, &home, "elm", 1, "device 1 alloc a 2G")?.finish(0)?;
    let report = home.replay("elm-1.gputrace ash-0.gputrace", 0)?;
    let peak = report.tree().peak("gpu_allocations");
    assert_eq!(peak.assert_bytes(3 * GIB).assert_quality("sampled").json["upper_bytes"], 5 * GIB);
    assert_eq!(report.list("parts")[1]["is_worst"], true);
    // Times count from the first part's start, and the second began after the first had ended.
    let at_seconds = |device| report.device(device).peak("gpu_allocations").json["at_seconds"].as_f64();
    let second_began_seconds = report.list("parts")[0]["start_seconds"].as_f64();
    assert!(at_seconds(0) < second_began_seconds && second_began_seconds < at_seconds(1), "{}", report.json);
    Ok(())
}

fn a_shared_device_counts_once() -> Result<()> {
    let home = Machine::new()?;
    let mut ranks = [
        start(&home, &home, "ash", 0, "device 0 alloc a 2G")?,
        start(&home, &home, "ash", 1, "device 0 alloc a 3G")?,
    ];
    await_polls();
    ranks.iter_mut().try_for_each(|rank| rank.finish(0).map(drop))?;
    let report = home.replay("ash-0.gputrace ash-1.gputrace", 0)?;
    assert_eq!(report.list("devices").len(), Gpu::DEVICES);
    for scope in [report.tree(), report.device(0)] {
        scope.peak("gpu_allocations").assert_bytes(5 * GIB);
        scope.peak("gpu_device").assert_bytes(5 * GIB + 2 * Gpu::CONTEXT_BYTES);
    }
    Ok(())
}

fn names_take_the_pid_and_the_rank() -> Result<()> {
    let machine = Machine::new()?;
    assert_says(&machine.verb("-o %r.gputrace -- true", 125)?, &["needs a rank"]);
    let machine = machine.with("SLURM_PROCID", "12");
    let report = machine.trace_with("-o %r-%p-100%%.gputrace", &machine.script("say pid"))?;
    let name = format!("12-{}-100%.gputrace", report.output.numbers("pid")[0]);
    assert_eq!(machine.replay(&name, 0)?.json["rank"], 12);
    Ok(())
}
