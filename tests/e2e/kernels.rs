//! What differs between kernels, in tests small enough for `cargo xtask vm-test` to emulate.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB, Output};

use crate::harness::{Machine, Need, await_polls, trials};
use crate::report::Report;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root];
        every_program_passes_the_verifier,
        a_spike_of_a_millisecond,
        a_host_peak_just_before_sigkill,
        a_host_peak_just_before_exit,
        counters_just_before_sigkill,
        counters_just_before_exit,
        pages_that_threads_hold_back_are_within_the_bound,
    ];
    trials.extend(
        trials![&[Need::Root, Need::Program("taskset")]; pages_that_cpus_hold_back_are_within_the_bound],
    );
    trials.extend(trials![&[Need::Root, Need::OldKernel]; an_old_kernel_is_sampled_and_named]);
    trials
}

fn doctor(machine: &Machine) -> Result<String> {
    let output = machine.gputrace()?.arg("doctor").output()?;
    Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
}

fn every_program_passes_the_verifier() -> Result<()> {
    let machine = Machine::new()?;
    let checks = doctor(&machine)?;
    for phrase in ["the programs load", "followed on every page fault", "they attach", Gpu::DRIVER_VERSION] {
        assert!(checks.contains(phrase), "no {phrase:?} in {checks}");
    }
    let job = machine.script("device 0 alloc a 64M wait ready");
    let mut tracer = machine.launch(&["--stacks", "--phases"], &job)?;
    tracer.process.expect("ready")?;
    await_polls();
    let report = tracer.finish()?;
    report.tree().peak("gpu_allocations").assert_exact(64 * MIB);
    let holder = report.only("allocation_holders");
    assert_eq!(holder["native_stack"][0]["function"], "cuMemAlloc_v2", "{holder}\n{}", report.output);
    Ok(())
}

fn a_spike_of_a_millisecond() -> Result<()> {
    let machine = Machine::new()?.with("GPUSIM_INIT_MS", "0");
    let script = "fork { exec { device 0 alloc a 1G sleep 1 free a } } join";
    machine.trace(&machine.script(script))?.tree().peak("gpu_allocations").assert_exact(GIB);
    Ok(())
}

/// The job has printed its `rss` at the peak. Returns the stated error.
#[track_caller]
fn assert_within_stated_error(report: &Report, job_output: &Output) -> u64 {
    let peak = report.tree().peak("host_rss");
    let error_bytes = peak.assert_quality("approximate").json["error_bytes"].as_u64().expect("a bound");
    peak.assert_near(job_output.numbers("rss")[0], error_bytes);
    error_bytes
}

fn assert_last_host_peak_is_seen(ending: &str, exit_code: i32) -> Result<()> {
    let machine = Machine::new()?;
    let job = machine.script(&format!("say job touch a 64M rss {ending}"));
    let report = machine.launch(&[], &job)?.finish_with(exit_code)?;
    let error_bytes = assert_within_stated_error(&report, &report.output);
    let process = report.process(report.output.numbers("job")[0]);
    process.peak("host_rss").assert_near(report.output.numbers("rss")[0], error_bytes);
    Ok(())
}

fn a_host_peak_just_before_sigkill() -> Result<()> {
    assert_last_host_peak_is_seen("kill", 137)
}

fn a_host_peak_just_before_exit() -> Result<()> {
    assert_last_host_peak_is_seen("exit 0", 0)
}

/// No driver call comes with the peak, so only the copy taken at the ending can show it.
fn assert_last_counters_are_seen(ending: &str, exit_code: i32) -> Result<()> {
    let machine = Machine::new()?;
    let mut tracer = machine.launch(&[], &vec![machine.workloads.counters.clone().into(), ending.into()])?;
    tracer.process.expect("ready")?;
    await_polls();
    let report = tracer.finish_with(exit_code)?;
    report.tree().peak("torch_allocated").assert_exact(710 * MIB);
    report.tree().peak("torch_reserved").assert_exact(714 * MIB);
    Ok(())
}

fn counters_just_before_sigkill() -> Result<()> {
    assert_last_counters_are_seen("kill", 137)
}

fn counters_just_before_exit() -> Result<()> {
    assert_last_counters_are_seen("exit", 0)
}

/// Before Linux 6.2 a thread reports only after 64 faults, and these stop at 56. The main thread
/// then frees the pages, so the kernel's counter never includes them.
fn pages_that_threads_hold_back_are_within_the_bound() -> Result<()> {
    let each = |operation: fn(u32) -> String| (0..48).map(operation).collect::<String>();
    let threads = each(|n| format!("thread {{ touch h{n} 224K meet sleep 600000 }} meet "));
    let machine = Machine::new()?;
    let script = format!("{threads} rss {} exit 0", each(|n| format!("free h{n} ")));
    let report = machine.trace(&machine.script(&script))?;
    assert_within_stated_error(&report, &report.output);
    Ok(())
}

/// From Linux 6.2 a CPU reports only after 32 pages or more, and each is given 31.
fn pages_that_cpus_hold_back_are_within_the_bound() -> Result<()> {
    let machine = Machine::new()?;
    let mut job = machine.start(&vec![machine.workloads.scripted.clone().into()])?;
    job.send("say job")?;
    let pid = job.expect("job")?;
    let tracer = machine.attach(&[], &job)?;
    let allowed = rustix::thread::sched_getaffinity(None)?;
    for cpu in (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(48) {
        machine.start(&["taskset", "-pc", &cpu.to_string(), &pid].map(Into::into).into())?.finish(0)?;
        job.send(&format!("touch h{cpu} 124K say touched"))?;
        job.expect("touched")?;
    }
    job.send("rss say done")?;
    job.expect("done")?;
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let procfs_kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    let procfs_bytes = procfs_kib.expect("VmRSS").trim().parse::<u64>()? << 10;
    let report = tracer.interrupt()?;
    assert_within_stated_error(&report, &job.output());
    let peak = report.tree().peak("host_rss");
    assert!(peak.bytes() >= Some(procfs_bytes), "procfs said {procfs_bytes}, but the peak is {}", peak.json);
    Ok(())
}

fn an_old_kernel_is_sampled_and_named() -> Result<()> {
    const REMEDY: &str = "Linux 5.15 or later";
    let machine = Machine::new()?;
    let mut job = machine.start_ready(&machine.script("device 0 alloc a 1G touch b 64M rss wait ready"))?;
    let report = machine.attach(&["--duration", "2s"], &job)?.finish()?;
    let tree = report.tree();
    tree.peak("gpu_process").assert_bytes(GIB + Gpu::CONTEXT_BYTES).assert_quality("sampled");
    tree.peak("host_rss").assert_near(job.output().numbers("rss")[0], 2 * MIB).assert_quality("sampled");
    tree.peak("gpu_allocations").assert_unavailable();
    for text in [report.output.to_string(), doctor(&machine)?] {
        assert!(text.split_whitespace().collect::<Vec<_>>().join(" ").contains(REMEDY), "{text}");
    }
    Ok(())
}
