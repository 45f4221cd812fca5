//! CUDA's libraries are found with no option, however they are linked, named or loaded.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{MIB, RealDriver, RealRuntime, Workloads};

use crate::harness::{Job, Machine, Need, trials};
use crate::report::Report;

const HOLD: &str = "device 0 alloc a 64M";

pub fn trials() -> Vec<Trial> {
    let real_driver_needs =
        [Need::Root, Need::NoRealGpu, Need::Program("micromamba"), Need::Program("setpriv")];
    let mut trials = trials![&[Need::Root];
        a_call_through_both_layers_counts_once,
        a_stripped_static_runtime_is_seen,
        a_runtime_with_a_hashed_name_counts_once,
        a_renamed_driver_loaded_later_is_found,
        a_driver_used_at_once_is_counted_or_admitted,
        a_renamed_driver_is_found_on_attach,
    ];
    trials.extend(trials![&[Need::Root, Need::NoRealGpu]; the_real_runtime_without_a_driver]);
    trials.extend(trials![&real_driver_needs;
        the_real_driver_without_a_device,
        the_real_driver_works_the_same_under_probes,
    ]);
    trials
}

fn assert_counted_once(machine: &Machine, job: &Job) -> Result<()> {
    let report = machine.trace(job)?;
    report.tree().peak("gpu_allocations").assert_exact(64 * MIB);
    Ok(())
}

#[track_caller]
fn assert_one_failure(report: &Report, call: &str, error_code: u64, count: u64) {
    let [failure] = report.list("failed_allocations") else {
        panic!("expected one failure: {}", report.json);
    };
    assert_eq!(failure["call"], call);
    assert_eq!(failure["bytes"], 64 * MIB);
    assert_eq!(failure["error_code"], error_code);
    assert_eq!(failure["count"], count);
}

fn a_call_through_both_layers_counts_once() -> Result<()> {
    let machine = Machine::new()?;
    // The pause gives time to probe the runtime too.
    let script = format!("runtime libcudart.so.13 sleep 200 {HOLD} try alloc b 80G");
    let report = machine.trace(&machine.script(&script))?;
    report.tree().peak("gpu_allocations").assert_exact(64 * MIB);
    let counts: Vec<_> =
        (report.list("failed_allocations").iter()).map(|failure| failure["count"].as_u64()).collect();
    assert_eq!(counts, [Some(1)]);
    Ok(())
}

fn a_stripped_static_runtime_is_seen() -> Result<()> {
    let machine = Machine::new()?;
    let job = vec![machine.workloads.scripted_static.clone().into(), HOLD.into()];
    assert_counted_once(&machine, &job)
}

fn a_runtime_with_a_hashed_name_counts_once() -> Result<()> {
    let machine = Machine::new()?;
    let runtime = machine.simulator.library("libcudart.so.12");
    machine.copy_in(&runtime, "libcudart-80664282.so.12.1")?;
    let script = format!("runtime ./libcudart-80664282.so.12.1 sleep 200 {HOLD}");
    assert_counted_once(&machine, &machine.script(&script))
}

/// Gives the operation that loads a copy of the driver, under a name that says nothing.
fn load_renamed_driver(machine: &Machine) -> Result<&'static str> {
    machine.copy_in(&machine.simulator.library("libcuda.so.1"), "libvendored.so")?;
    Ok("driver ./libvendored.so")
}

fn a_renamed_driver_loaded_later_is_found() -> Result<()> {
    let machine = Machine::new()?;
    let script = format!("{} sleep 200 {HOLD}", load_renamed_driver(&machine)?);
    assert_counted_once(&machine, &machine.script(&script))
}

fn a_driver_used_at_once_is_counted_or_admitted() -> Result<()> {
    // With and without the time that cuInit takes, and with and without outliving the attach.
    for (init_ms, hold_ms) in [("20", 0), ("0", 0), ("0", 300)] {
        let machine = Machine::new()?.with("GPUSIM_INIT_MS", init_ms);
        let script = format!("{} {HOLD} sleep {hold_ms}", load_renamed_driver(&machine)?);
        let report = machine.trace(&machine.script(&script))?;
        report.tree().peak("gpu_allocations").assert_right_or_partial(64 * MIB);
    }
    Ok(())
}

fn a_renamed_driver_is_found_on_attach() -> Result<()> {
    let machine = Machine::new()?;
    let load = load_renamed_driver(&machine)?;
    let script = format!("{load} device 0 wait ready alloc a 64M free a wait done");
    let mut job = machine.start_ready(&machine.script(&script))?;
    let tracer = machine.attach(&[], &job)?;
    job.advance_to("done")?;
    let report = tracer.interrupt()?;
    report.tree().peak("gpu_allocations").assert_bytes(64 * MIB);
    Ok(())
}

fn the_real_runtime_without_a_driver() -> Result<()> {
    const INSUFFICIENT_DRIVER: u64 = 35;
    let machine = Machine::new()?.with("LD_LIBRARY_PATH", RealRuntime::install()?.directory);
    let script = "runtime libcudart.so.12 sleep 200 try alloc a 64M";
    let report = machine.trace(&machine.script(script))?;
    assert_one_failure(&report, "cudaMalloc", INSUFFICIENT_DRIVER, 1);
    report.tree().peak("gpu_allocations").assert_nothing();
    Ok(())
}

/// As root, NVIDIA's driver library would leave a `/dev/nvidiactl` on a host that has no GPU.
fn without_mknod(job: Job) -> Job {
    ["setpriv", "--bounding-set=-mknod"].map(Into::into).into_iter().chain(job).collect()
}

fn the_real_driver_without_a_device() -> Result<()> {
    const NOT_INITIALIZED: u64 = 3;
    let machine = Machine::new()?.with("LD_LIBRARY_PATH", RealDriver::install()?.directory);
    let report = machine.trace(&without_mknod(machine.script("try init pairs 1000 64M")))?;
    assert_one_failure(&report, "cuMemAlloc_v2", NOT_INITIALIZED, 1000);
    report.tree().peak("gpu_allocations").assert_exact(0);
    Ok(())
}

/// A probe in the middle of one of NVIDIA's instructions would crash the job or change a result.
fn the_real_driver_works_the_same_under_probes() -> Result<()> {
    let machine = Machine::new()?.with("LD_LIBRARY_PATH", RealDriver::install()?.directory);
    let through_driver = machine.script(
        "try device 0 try uuid 0 try context c 0 try push c try pop try free c
        try alloc a 2M try free a try pitched a 1K 4 try managed a 2M try array a 1K 4
        try pinned a 2M try free a try alloc-host a 2M try registered a 2M try free a
        try async a 2M try free a try async-ptsz a 2M try free a
        try reserve r 1G try create h 2M 0 try map h r 0 try retain h r 0 try unmap r 0 2M
        try release h try release-device 0 try reset-device 0",
    );
    let static_program = Workloads::scripted_with_real_runtime(&RealRuntime::install()?)?;
    let through_runtime = vec![static_program.into(), "try alloc a 2M try free a".into()];
    for job in [through_driver, through_runtime].map(without_mknod) {
        let untraced = machine.start(&job)?.finish(0)?;
        assert!(untraced.stdout.iter().any(|it| it.starts_with("failed")));
        assert_eq!(machine.trace(&job)?.output.stdout, untraced.stdout);
    }
    Ok(())
}
