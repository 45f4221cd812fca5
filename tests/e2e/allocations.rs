//! Every kind of driver allocation is counted once, for as long as it lives.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB};

use crate::harness::{Machine, Need, POLLS_MS, await_polls, trials};

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root];
        a_spike_counts_and_a_failed_request_does_not,
        identical_failures_are_one_entry,
        pitched_memory_counts_its_padding,
        managed_memory_is_kept_apart,
        pinned_memory_is_kept_apart,
        reused_addresses_stay_in_order_across_threads,
        ending_a_context_frees_its_memory,
        a_primary_context_lives_until_its_last_release,
        virtual_memory_counts_physical_bytes_on_the_named_device,
        released_handles_count_while_mapped,
        retained_handles_count_after_the_unmap,
        virtual_memory_outlives_its_context,
        stream_ordered_allocations_are_counted,
        arrays_are_counted_or_admitted,
    ]
}

fn assert_peak(script: &str, bytes: u64) -> Result<()> {
    let machine = Machine::new()?;
    let report = machine.trace(&machine.script(script))?;
    report.tree().peak("gpu_allocations").assert_exact(bytes);
    assert_eq!(report.json["coverage"]["lost_events"], 0);
    Ok(())
}

fn a_spike_counts_and_a_failed_request_does_not() -> Result<()> {
    let machine = Machine::new()?;
    let script = "say pid device 0 alloc a 100M alloc b 2G sleep 1 free b try alloc c 80G";
    let report = machine.trace(&machine.script(script))?;
    report.tree().peak("gpu_allocations").assert_exact(2148 * MIB);
    let [failure] = report.list("failed_allocations") else {
        panic!("expected one failure: {}", report.json);
    };
    assert_eq!(failure["pid"], report.output.numbers("pid")[0]);
    assert_eq!(failure["bytes"], 80 * GIB);
    assert_eq!(failure["count"], 1);
    assert_eq!(failure["call"], "cuMemAlloc_v2");
    assert_eq!(failure["error_code"], 2);
    Ok(())
}

fn identical_failures_are_one_entry() -> Result<()> {
    let machine = Machine::new()?;
    let script = "device 0 repeat 50 { try alloc a 80G } try create h 40G 0";
    let report = machine.trace(&machine.script(script))?;
    let mut failures: Vec<_> = (report.list("failed_allocations").iter())
        .map(|it| (it["bytes"].as_u64(), it["count"].as_u64()))
        .collect();
    failures.sort();
    assert_eq!(failures, [(Some(40 * GIB), Some(1)), (Some(80 * GIB), Some(50))]);
    report.tree().peak("gpu_allocations").assert_exact(0);
    Ok(())
}

fn pitched_memory_counts_its_padding() -> Result<()> {
    let machine = Machine::new()?;
    let script = "device 0 repeat 2 { pitched a 1000 4096 free a }";
    let report = machine.trace(&machine.script(script))?;
    let pitch_bytes = report.output.numbers("pitch")[0];
    assert!(pitch_bytes > 1000);
    report.tree().peak("gpu_allocations").assert_exact(pitch_bytes * 4096);
    Ok(())
}

fn managed_memory_is_kept_apart() -> Result<()> {
    let machine = Machine::new()?;
    let script = format!("device 0 managed m 4G free m managed m 8G alloc a 1G sleep {POLLS_MS}");
    let report = machine.trace(&machine.script(&script))?;
    let tree = report.tree();
    tree.peak("gpu_allocations").assert_exact(GIB);
    tree.peak("gpu_managed").assert_exact(8 * GIB);
    tree.peak("gpu_process").assert_bytes(GIB + Gpu::CONTEXT_BYTES);
    let [.., rest_bytes] = tree.make_up_bytes();
    assert_eq!(rest_bytes, Some(Gpu::CONTEXT_BYTES));
    Ok(())
}

fn pinned_memory_is_kept_apart() -> Result<()> {
    let machine = Machine::new()?;
    let script = "device 0 repeat 2 {
        pinned a 8M alloc-host b 16M registered c 32M free a free b free c }";
    let report = machine.trace(&machine.script(script))?;
    report.tree().peak("host_pinned").assert_exact(56 * MIB);
    report.tree().peak("gpu_allocations").assert_exact(0);
    Ok(())
}

/// Each thread is handed the address that the other has just freed. A free that is lost or
/// applied late would leave its bytes under the final allocation.
fn reused_addresses_stay_in_order_across_threads() -> Result<()> {
    let script = "device 0
        thread { device 0 repeat 2000 { alloc a 4M free a } }
        thread { device 0 repeat 2000 { alloc b 4M free b } }
        join alloc last 1G";
    assert_peak(script, GIB)
}

fn ending_a_context_frees_its_memory() -> Result<()> {
    let script = "context c 0 alloc a 1G free c
        device 0 alloc a 1G reset-device 0
        runtime libcudart.so.13 alloc a 1G reset-device 0
        alloc last 1100M";
    assert_peak(script, 1100 * MIB)
}

fn a_primary_context_lives_until_its_last_release() -> Result<()> {
    let script = "device 0 device 0 alloc a 1G release-device 0 alloc b 512M release-device 0
        device 0 alloc c 1G";
    assert_peak(script, 1536 * MIB)
}

fn virtual_memory_counts_physical_bytes_on_the_named_device() -> Result<()> {
    let grow: String = (0..10).map(|n| format!("create h{n} 20M 1 map h{n} r {}M ", 20 * n)).collect();
    let shrink: String = (0..4).map(|n| format!("unmap r {}M 20M release h{n} ", 20 * n)).collect();
    // The thread has no context, and the main thread's is on the other device.
    let script = format!(
        "device 0 wait ready reserve r 64G
        thread {{ {grow} create pinned 20M host map pinned r 1G {shrink} }} join wait done"
    );
    let machine = Machine::new()?;
    let mut job = machine.start_ready(&machine.script(&script))?;
    let tracer = machine.attach(&[], &job)?;
    job.advance_to("done")?;
    await_polls();
    let report = tracer.interrupt()?;
    report.device(1).peak("gpu_allocations").assert_bytes(200 * MIB);
    report.device(1).assert_last("gpu_allocations", 120 * MIB);
    report.device(0).peak("gpu_allocations").assert_nothing();
    report.tree().peak("host_pinned").assert_bytes(20 * MIB);
    Ok(())
}

/// All three get the same handle value, and one call unmaps them.
fn released_handles_count_while_mapped() -> Result<()> {
    let script = "init reserve r 1G repeat 2 {
        create h 100M 0 map h r 0 release h
        create h 200M 0 map h r 100M release h
        create h 300M 0 map h r 300M release h
        unmap r 0 600M }";
    assert_peak(script, 600 * MIB)
}

fn retained_handles_count_after_the_unmap() -> Result<()> {
    let script = "init reserve r 1G
        create h 100M 0 map h r 0 retain again r 50M release h unmap r 0 100M
        create other 200M 0 release other release again
        create last 250M 0";
    assert_peak(script, 300 * MIB)
}

fn virtual_memory_outlives_its_context() -> Result<()> {
    let script = "device 0 create h 100M 0 alloc a 50M reset-device 0 device 0 alloc b 200M";
    assert_peak(script, 300 * MIB)
}

fn stream_ordered_allocations_are_counted() -> Result<()> {
    let machine = Machine::new()?;
    let script = "device 0 async a 64M async-ptsz b 32M free a free b sync async c 64M";
    machine.trace(&machine.script(script))?.tree().peak("gpu_allocations").assert_bytes(96 * MIB);
    Ok(())
}

fn arrays_are_counted_or_admitted() -> Result<()> {
    let machine = Machine::new()?;
    let report = machine.trace(&machine.script("device 0 array a 16K 4096"))?;
    report.tree().peak("gpu_allocations").assert_right_or_partial(64 * MIB);
    Ok(())
}
