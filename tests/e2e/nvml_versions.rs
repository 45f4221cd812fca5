//! Each driver's way of listing processes and devices gives the right figure, or says why not.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB, Process};

use crate::harness::{Machine, Need, POLLS_MS, await_polls, gputrace_path, trials};
use crate::report::Report;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root];
        records_of_every_size_give_the_same_pairs,
        records_that_make_no_sense_are_refused,
        the_first_memory_call_counts_the_reserve_as_used,
        unified_memory_has_no_capacity,
    ];
    trials.extend(trials![&[Need::Root, Need::HostPids, Need::Program("unshare")];
        an_unknown_version_costs_nothing_on_the_host,
        pids_of_either_namespace_find_the_job,
        figures_that_cannot_be_matched_are_never_zero,
    ]);
    trials
}

fn trace_three(machine: &Machine, options: &[&str]) -> Result<Report> {
    let hold = |mib| format!("device 0 alloc a {mib}M say holds{mib} sleep {}", 2 * POLLS_MS);
    let script = format!("fork {{ {} }} fork {{ {} }} {} join", hold(100), hold(200), hold(300));
    machine.launch(options, &machine.script(&script))?.finish()
}

fn records_of_every_size_give_the_same_pairs() -> Result<()> {
    for (name, value) in
        [("GPUSIM_RECORD_BYTES", "24"), ("GPUSIM_RECORD_BYTES", "32"), ("GPUSIM_NVML", "old-calls")]
    {
        let report = trace_three(&Machine::new()?.with(name, value), &["--no-probes"])?;
        for mib in [100, 200, 300] {
            let process = report.process(report.output.numbers(&format!("holds{mib}"))[0]);
            process
                .peak("gpu_process")
                .assert_bytes(mib * MIB + Gpu::CONTEXT_BYTES)
                .assert_quality("sampled");
        }
    }
    Ok(())
}

fn records_that_make_no_sense_are_refused() -> Result<()> {
    let report = trace_three(&Machine::new()?.with("GPUSIM_RECORD_BYTES", "48"), &[])?;
    let figure = report.tree().peak("gpu_process");
    figure.assert_quality("partial");
    assert!(figure.json["reason"].to_string().contains("make no sense"), "{}", figure.json);
    report.tree().peak("gpu_allocations").assert_exact(600 * MIB);
    report
        .device(0)
        .peak("gpu_device")
        .assert_bytes(600 * MIB + 3 * Gpu::CONTEXT_BYTES)
        .assert_quality("sampled");
    report.assert_none("outsiders");
    Ok(())
}

fn hold_2_gib(machine: &Machine) -> Result<Report> {
    let report = machine.trace(&machine.script(&format!("device 0 alloc a 2G sleep {POLLS_MS}")))?;
    report.tree().peak("gpu_process").assert_bytes(2 * GIB + Gpu::CONTEXT_BYTES).assert_quality("sampled");
    report.tree().peak("gpu_allocations").assert_exact(2 * GIB);
    Ok(report)
}

fn the_first_memory_call_counts_the_reserve_as_used() -> Result<()> {
    let report = hold_2_gib(&Machine::new()?.with("GPUSIM_NVML", "old-calls"))?;
    let device = report.device(0);
    device.peak("gpu_device").assert_bytes(2 * GIB + Gpu::CONTEXT_BYTES + Gpu::RESERVED_BYTES);
    assert_eq!(device.json["total_bytes"], Gpu::CAPACITY_BYTES);
    assert!(device.json["reserved_bytes"].is_null());
    assert_eq!(device.json["shares_host_memory"], false);
    Ok(())
}

fn unified_memory_has_no_capacity() -> Result<()> {
    let machine = Machine::new()?.with("GPUSIM_NVML", "unified").with("GPUSIM_DEVICES", "1");
    let _neighbour = machine.start_ready(&machine.script("touch h 256M wait ready"))?;
    let report = hold_2_gib(&machine)?;
    let device = report.device(0);
    assert_eq!(device.json["shares_host_memory"], true);
    assert!(device.json["total_bytes"].is_null() && device.json["used_bytes"].is_null());
    device.peak("gpu_device").assert_unavailable();
    report.tree().peak("gpu_device").assert_unavailable();
    assert!(report.output.to_string().contains("RAM, so"), "{}", report.output);
    Ok(())
}

fn an_unknown_version_costs_nothing_on_the_host() -> Result<()> {
    hold_2_gib(&Machine::new()?.with("GPUSIM_VERSION", "next")).map(drop)
}

/// The job holds 512 MiB. A neighbour holds 4 GiB, and its pid on the host is the job's inside.
fn trace_inside(version: &str, pids: &str, options: &[&str]) -> Result<Report> {
    let machine = Machine::new()?.with("GPUSIM_VERSION", version).with("GPUSIM_PIDS", pids);
    let mounts = r#"mkdir host && mount --bind /proc host && mount -t proc proc /proc && "$@""#;
    let mut command = machine.command("unshare");
    command.args(["--pid", "--fork", "--mount", "--kill-child", "sh", "-c", mounts, "sh"]);
    command.arg(gputrace_path()?).args(options).args(["-o", "report.json", "--"]);
    command.args(machine.script("device 0 alloc a 512M wait ready")).env("GPUSIM_HOST_SELF", "host/self");
    let mut tracer = Process::spawn(&mut command)?;
    symlink(tracer.expect("ready")?.trim(), machine.scratch.path().join("twin"))?;
    let mut neighbour = machine.command(&machine.workloads.scripted);
    let mut neighbour =
        Process::spawn(neighbour.arg("device 0 alloc a 4G wait ready").env("GPUSIM_HOST_SELF", "twin"))?;
    neighbour.expect("ready")?;
    await_polls();
    let output = tracer.finish(0)?;
    Report::parse(&fs::read_to_string(machine.scratch.path().join("report.json"))?, output)
}

fn pids_of_either_namespace_find_the_job() -> Result<()> {
    for (version, pids) in [("525.60.13", "host"), (Gpu::DRIVER_VERSION, "")] {
        let report = trace_inside(version, pids, &[])?;
        for scope in [report.tree(), report.process(report.output.numbers("ready")[0])] {
            scope.peak("gpu_process").assert_bytes(512 * MIB + Gpu::CONTEXT_BYTES).assert_quality("sampled");
        }
        report.assert_none("outsiders");
    }
    Ok(())
}

fn figures_that_cannot_be_matched_are_never_zero() -> Result<()> {
    let cases = [
        ("next", "host", true, "version is not understood"),
        ("550.54.15", "no-bytes", true, "will not say"),
        ("550.54.15", "no-bytes", false, "will not say"),
        ("525.60.13", "host", false, "host's pids"),
    ];
    for (version, pids, has_probes, reason) in cases {
        let report = trace_inside(version, pids, if has_probes { &[] } else { &["--no-probes"] })?;
        let figure = report.tree().peak("gpu_process");
        if has_probes {
            figure.assert_bytes(512 * MIB).assert_quality("partial");
            report.tree().peak("gpu_allocations").assert_exact(512 * MIB);
        } else {
            figure.assert_unavailable();
        }
        assert!(figure.json["reason"].to_string().contains(reason), "{}", figure.json);
        report.device(0).peak("gpu_device").assert_quality("sampled");
    }
    Ok(())
}
