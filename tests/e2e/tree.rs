//! A tree's peak is its largest simultaneous total, through every way a process starts and ends.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, MIB};

use crate::harness::{Machine, Need, trials};
use crate::report::Report;

const RSS_MARGIN_BYTES_PER_PROCESS: u64 = 2 * MIB;

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root];
        gpu_peaks_in_turn_are_not_added,
        overlapping_gpu_peaks_are_added,
        host_peaks_in_turn_are_not_added,
        overlapping_host_peaks_are_added,
        a_spike_in_a_short_lived_grandchild_is_caught_every_time,
        exit_and_sigkill_free_everything,
        a_fork_copies_host_memory_but_no_gpu_memory,
        a_vfork_child_adds_nothing_until_it_execs,
        exec_frees_everything,
        exec_from_a_thread_is_followed,
        threads_are_one_process,
        faults_on_every_cpu_stay_within_the_stated_error,
        a_process_outlives_its_leader_thread,
        orphans_stay_in_the_tree,
        attaching_finds_existing_and_new_descendants,
    ]
}

fn trace(script: &str) -> Result<Report> {
    let machine = Machine::new()?;
    machine.trace(&machine.script(script))
}

/// Each process that is alive at the peak has printed its `rss`, as the kernel counts it.
#[track_caller]
fn assert_host_peak(report: &Report, resident_bytes: &[u64]) {
    let margin_bytes = RSS_MARGIN_BYTES_PER_PROCESS * resident_bytes.len() as u64;
    (report.tree().peak("host_rss"))
        .assert_near(resident_bytes.iter().sum(), margin_bytes)
        .assert_quality("approximate");
}

#[track_caller]
fn assert_peaks(report: &Report, gpu_bytes: u64) {
    assert_host_peak(report, &report.output.numbers("rss"));
    report.tree().peak("gpu_allocations").assert_exact(gpu_bytes);
}

fn gpu_peaks_in_turn_are_not_added() -> Result<()> {
    // The first child is still alive when the second takes its turn.
    let report = trace(
        "say parent fork { say child device 0 alloc a 1G free a meet meet }
        fork { meet say child device 0 alloc a 1G free a meet } join",
    )?;
    report.tree().peak("gpu_allocations").assert_exact(GIB);
    let parent_pid = report.output.numbers("parent")[0];
    report.process(parent_pid).peak("gpu_allocations").assert_nothing();
    for pid in report.output.numbers("child") {
        let child = report.process(pid);
        child.peak("gpu_allocations").assert_exact(GIB);
        assert_eq!(child.json["ppid"], parent_pid);
    }
    assert_eq!(report.list("processes").len(), 3);
    Ok(())
}

fn overlapping_gpu_peaks_are_added() -> Result<()> {
    let report = trace("repeat 2 { fork { device 0 alloc a 1G meet free a } } join")?;
    report.tree().peak("gpu_allocations").assert_exact(2 * GIB);
    Ok(())
}

fn host_peaks_in_turn_are_not_added() -> Result<()> {
    let report = trace("rss repeat 2 { fork { touch a 1G rss say child free a } join }")?;
    let [parent_bytes, first_bytes, second_bytes] = report.output.numbers("rss")[..] else {
        panic!("expected three sizes:\n{}", report.output);
    };
    assert_host_peak(&report, &[parent_bytes, first_bytes.max(second_bytes)]);
    let first_child = report.process(report.output.numbers("child")[0]);
    (first_child.peak("host_rss")).assert_near(first_bytes, RSS_MARGIN_BYTES_PER_PROCESS);
    Ok(())
}

fn overlapping_host_peaks_are_added() -> Result<()> {
    let report = trace("rss repeat 2 { fork { touch a 1G rss meet free a } } join")?;
    assert_host_peak(&report, &report.output.numbers("rss"));
    Ok(())
}

fn a_spike_in_a_short_lived_grandchild_is_caught_every_time() -> Result<()> {
    let machine = Machine::new()?.with("GPUSIM_INIT_MS", "0");
    let job = machine.script("fork { fork { exec { device 0 alloc a 1G sleep 1 free a } } join } join");
    for _ in 0..100 {
        machine.trace(&job)?.tree().peak("gpu_allocations").assert_exact(GIB);
    }
    Ok(())
}

fn exit_and_sigkill_free_everything() -> Result<()> {
    let report = trace(
        "fork { device 0 alloc a 1G touch b 128M exit 0 } join
        fork { device 0 alloc a 1G touch b 128M kill } join
        device 0 alloc a 1100M touch b 200M rss",
    )?;
    assert_peaks(&report, 1100 * MIB);
    Ok(())
}

/// Shared pages are resident in both, and RSS counts them twice.
fn a_fork_copies_host_memory_but_no_gpu_memory() -> Result<()> {
    let report = trace("device 0 alloc a 1G touch b 128M fork { rss } join rss")?;
    assert_peaks(&report, GIB);
    Ok(())
}

fn a_vfork_child_adds_nothing_until_it_execs() -> Result<()> {
    let report =
        trace("touch a 256M vfork { sleep 200 exec { device 0 alloc b 1G touch c 64M rss } } join rss")?;
    assert_peaks(&report, GIB);
    Ok(())
}

fn exec_frees_everything() -> Result<()> {
    let report = trace("device 0 alloc a 1G touch b 128M exec { device 0 alloc a 1100M touch b 200M rss }")?;
    assert_peaks(&report, 1100 * MIB);
    Ok(())
}

fn exec_from_a_thread_is_followed() -> Result<()> {
    let report = trace(
        "device 0 alloc a 1G touch b 128M
        thread { exec { device 0 alloc a 1100M touch b 200M rss } } join",
    )?;
    assert_peaks(&report, 1100 * MIB);
    assert_eq!(report.list("processes").len(), 1);
    Ok(())
}

/// The memory is still held after each thread has gone.
fn threads_are_one_process() -> Result<()> {
    let threads: String =
        (0..4).map(|n| format!("thread {{ device 0 alloc g{n} 256M touch h{n} 32M }} ")).collect();
    let report = trace(&format!("device 0 {threads} join alloc a 2M touch b 32M rss"))?;
    assert_peaks(&report, GIB + 2 * MIB);
    assert_eq!(report.list("processes").len(), 1);
    Ok(())
}

fn faults_on_every_cpu_stay_within_the_stated_error() -> Result<()> {
    let threads: String = (0..32).map(|n| format!("thread {{ touch h{n} 8M }} ")).collect();
    // The last touch puts the peak after the threads' stacks have gone.
    let report = trace(&format!("{threads} join rss touch a 8M rss"))?;
    let peak = report.tree().peak("host_rss");
    let error_bytes = peak.assert_quality("approximate").json["error_bytes"].as_u64().expect("a bound");
    peak.assert_near(report.output.numbers("rss")[1], error_bytes);
    Ok(())
}

fn a_process_outlives_its_leader_thread() -> Result<()> {
    let report = trace(
        "device 0 alloc a 1G touch b 64M
        thread { sleep 200 device 0 alloc c 1G touch d 64M rss exit 0 } exit-thread",
    )?;
    assert_peaks(&report, 2 * GIB);
    Ok(())
}

fn orphans_stay_in_the_tree() -> Result<()> {
    let report =
        trace("fork { fork { meet device 0 alloc a 1G touch b 128M rss meet } } join rss meet meet")?;
    assert_peaks(&report, GIB);
    Ok(())
}

fn attaching_finds_existing_and_new_descendants() -> Result<()> {
    let machine = Machine::new()?;
    let mut job = machine.start_ready(&machine.script(
        "fork { touch a 128M device 0 meet meet alloc b 1G rss meet meet }
        meet wait ready meet meet
        rss fork { device 0 alloc b 512M touch c 64M rss meet } join",
    ))?;
    let tracer = machine.attach(&[], &job)?;
    job.send("")?;
    let resident_bytes = job.finish(0)?.numbers("rss");
    let report = tracer.finish()?;
    assert_host_peak(&report, &resident_bytes);
    report.tree().peak("gpu_allocations").assert_bytes(1536 * MIB);
    assert!(report.json["exit_code"].is_null());
    Ok(())
}
