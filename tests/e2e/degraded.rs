//! Without NVML, probes or privileges, the rest still works and what is missing is said.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB};

use crate::harness::{Machine, Need, POLLS_MS, trials};
use crate::report::Report;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[];
        without_probes_figures_are_sampled,
        without_privileges_figures_are_sampled,
        without_privileges_attaching_works,
        doctor_tells_a_user_what_root_would_add,
    ];
    trials.extend(trials![&[Need::Root];
        nvml_that_fails,
        nvml_that_hangs_at_the_start,
        nvml_that_hangs_in_a_poll,
        doctor_finds_the_gpu,
    ]);
    trials.extend(trials![&[Need::Root, Need::NoRealGpu];
        without_nvml,
        without_any_gpu_library,
    ]);
    trials
}

fn holding_script() -> String {
    format!("device 0 alloc a 1G touch b 128M sleep {POLLS_MS} rss")
}

#[track_caller]
fn assert_says_what_is_missing(report: &Report) {
    let sources = report.json["coverage"]["sources"].as_array().expect("sources");
    let mut inactive = sources.iter().filter(|it| it["active"] == false).peekable();
    assert!(inactive.peek().is_some(), "{sources:?}");
    assert!(inactive.all(|it| it["reason"].is_string()), "{sources:?}");
}

#[track_caller]
fn assert_sampled(report: &Report, resident_bytes: u64) {
    let tree = report.tree();
    (tree.peak("gpu_process")).assert_bytes(GIB + Gpu::CONTEXT_BYTES).assert_quality("sampled");
    (tree.peak("host_rss")).assert_near(resident_bytes, 2 * MIB).assert_quality("sampled");
    tree.peak("gpu_allocations").assert_unavailable();
    assert_says_what_is_missing(report);
}

#[track_caller]
fn assert_suggests_root(text: &str) {
    assert!(text.contains("sudo") || text.contains("root"), "{text}");
}

fn without_probes_figures_are_sampled() -> Result<()> {
    let machine = Machine::new()?;
    let job = machine.script(&format!("fork {{ {} }} rss join", holding_script()));
    let report = machine.launch(&["--no-probes"], &job)?.finish()?;
    assert_sampled(&report, report.output.numbers("rss").iter().sum());
    Ok(())
}

fn without_privileges_figures_are_sampled() -> Result<()> {
    let machine = Machine::new()?.unprivileged()?;
    let report = machine.trace(&machine.script(&holding_script()))?;
    assert_sampled(&report, report.output.numbers("rss")[0]);
    assert_suggests_root(&report.output.to_string());
    Ok(())
}

fn without_privileges_attaching_works() -> Result<()> {
    let machine = Machine::new()?.unprivileged()?;
    let script = "device 0 alloc a 1G touch b 128M rss wait ready";
    let mut job = machine.start_ready(&machine.script(script))?;
    let report = machine.attach(&["--duration", "500ms"], &job)?.finish()?;
    assert_sampled(&report, job.finish(0)?.numbers("rss")[0]);
    Ok(())
}

fn assert_probes_alone_work(machine: Machine) -> Result<()> {
    let report = machine.trace(&machine.script("device 0 alloc a 1G touch b 128M sleep 300 rss"))?;
    let tree = report.tree();
    tree.peak("gpu_allocations").assert_exact(GIB);
    tree.peak("host_rss").assert_near(report.output.numbers("rss")[0], 2 * MIB);
    tree.peak("gpu_process").assert_unavailable();
    tree.peak("gpu_device").assert_unavailable();
    assert_says_what_is_missing(&report);
    Ok(())
}

fn without_nvml() -> Result<()> {
    let mut machine = Machine::new()?;
    machine.gpu = machine.gpu.without(&machine.simulator.nvml_directory);
    assert_probes_alone_work(machine)
}

fn nvml_that_fails() -> Result<()> {
    assert_probes_alone_work(Machine::new()?.with("GPUSIM_NVML", "fail-at-init"))?;
    assert_probes_alone_work(Machine::new()?.with("GPUSIM_NVML", "fail-at-reading"))
}

/// The call never returns, so a tracer that waits for it runs into the harness's time limit.
fn nvml_that_hangs_at_the_start() -> Result<()> {
    assert_probes_alone_work(Machine::new()?.with("GPUSIM_NVML", "hang-at-init"))
}

fn nvml_that_hangs_in_a_poll() -> Result<()> {
    assert_probes_alone_work(Machine::new()?.with("GPUSIM_NVML", "hang-at-reading"))
}

fn without_any_gpu_library() -> Result<()> {
    let machine = Machine::new()?.with("LD_LIBRARY_PATH", "");
    let report = machine.trace(&machine.script("touch a 128M rss"))?;
    let tree = report.tree();
    tree.peak("host_rss").assert_near(report.output.numbers("rss")[0], 2 * MIB);
    tree.peak("gpu_process").assert_unavailable();
    tree.peak("torch_allocated").assert_unavailable();
    assert_eq!(report.list("devices").len(), 0);
    Ok(())
}

fn doctor(machine: &Machine) -> Result<String> {
    let job = vec![machine.gputrace()?.get_program().into(), "doctor".into()];
    Ok(machine.start(&job)?.finish(0)?.to_string())
}

fn doctor_finds_the_gpu() -> Result<()> {
    let working = doctor(&Machine::new()?)?;
    assert!(working.contains(Gpu::DRIVER_VERSION), "{working}");
    let broken = doctor(&Machine::new()?.with("GPUSIM_NVML", "fail-at-init"))?;
    assert!(broken.contains("NVML"), "{broken}");
    assert!(!broken.contains(Gpu::DRIVER_VERSION), "{broken}");
    Ok(())
}

fn doctor_tells_a_user_what_root_would_add() -> Result<()> {
    assert_suggests_root(&doctor(&Machine::new()?.unprivileged()?)?);
    Ok(())
}
