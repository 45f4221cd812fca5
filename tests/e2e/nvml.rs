//! The driver's figures are read, carried between polls, and kept apart from the neighbours'.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB};

use crate::harness::{Machine, Need, POLLS_MS, await_polls, trials};

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root];
        a_spike_between_polls_is_added_to_the_last_reading,
        a_free_of_an_unknown_address_is_polled_afresh,
        polls_during_calls_never_count_twice,
        the_reserve_and_a_neighbour_are_not_the_jobs,
        a_busy_neighbour_changes_nothing,
        every_process_list_is_read_and_none_added_to_another,
        devices_are_described,
        outsiders_that_gain_memory_are_named,
    ]
}

fn a_spike_between_polls_is_added_to_the_last_reading() -> Result<()> {
    let machine = Machine::new()?;
    let script = "device 0 alloc a 1000M wait ready alloc b 2G sleep 1 free b wait done";
    let mut job = machine.start_ready(&machine.script(script))?;
    let tracer = machine.attach(&[], &job)?;
    job.advance_to("done")?;
    let report = tracer.interrupt()?;
    for scope in [report.tree(), report.device(0), report.process(job.pid())] {
        scope.peak("gpu_process").assert_bytes(3348 * MIB);
        scope.assert_last("gpu_process", 1300 * MIB);
    }
    report.tree().peak("gpu_allocations").assert_quality("partial");
    Ok(())
}

fn a_free_of_an_unknown_address_is_polled_afresh() -> Result<()> {
    let machine = Machine::new()?;
    // The second allocation comes before a regular poll would be likely to.
    let script = "device 0 alloc a 1000M wait ready free a sleep 200 alloc b 2G free b wait done";
    let mut job = machine.start_ready(&machine.script(script))?;
    let tracer = machine.attach(&[], &job)?;
    job.advance_to("done")?;
    let report = tracer.interrupt()?;
    report.tree().peak("gpu_process").assert_bytes(2 * GIB + Gpu::CONTEXT_BYTES);
    report.tree().assert_last("gpu_process", Gpu::CONTEXT_BYTES);
    Ok(())
}

fn polls_during_calls_never_count_twice() -> Result<()> {
    let machine = Machine::new()?;
    let script =
        format!("device 0 sleep {POLLS_MS} repeat 1000 {{ repeat 20 {{ alloc a 1G free a }} sleep 1 }}");
    let report = machine.trace(&machine.script(&script))?;
    (report.tree().peak("gpu_process")).assert_bytes(GIB + Gpu::CONTEXT_BYTES).assert_quality("sampled");
    Ok(())
}

fn the_reserve_and_a_neighbour_are_not_the_jobs() -> Result<()> {
    let machine = Machine::new()?;
    let _neighbour = machine.start_ready(&machine.script("device 0 alloc a 4G wait ready"))?;
    let report = machine.trace(&machine.script(&format!("device 0 alloc a 1G sleep {POLLS_MS}")))?;
    report.tree().peak("gpu_allocations").assert_exact(GIB);
    report.tree().peak("gpu_process").assert_bytes(GIB + Gpu::CONTEXT_BYTES);
    let device = report.device(0);
    device.peak("gpu_device").assert_bytes(5 * GIB + 2 * Gpu::CONTEXT_BYTES);
    assert_eq!(device.json["reserved_bytes"], Gpu::RESERVED_BYTES);
    Ok(())
}

fn a_busy_neighbour_changes_nothing() -> Result<()> {
    let machine = Machine::new()?;
    let mut neighbour = machine.start_ready(&machine.script(
        "thread { device 0 repeat 1000000 {
            alloc a 4G managed m 1G pinned p 4M touch h 16M try alloc b 80G sleep 5
            free a free m free p free h } }
        wait ready",
    ))?;
    let script = format!("device 0 alloc a 1G touch h 64M sleep {POLLS_MS} rss");
    let report = machine.trace(&machine.script(&script))?;
    let tree = report.tree();
    tree.peak("gpu_allocations").assert_exact(GIB);
    tree.peak("gpu_process").assert_bytes(GIB + Gpu::CONTEXT_BYTES);
    tree.peak("gpu_managed").assert_exact(0);
    tree.peak("host_pinned").assert_exact(0);
    tree.peak("host_rss").assert_near(report.output.numbers("rss")[0], 2 * MIB);
    assert_eq!(report.list("processes").len(), 1);
    assert_eq!(report.list("failed_allocations").len(), 0);
    // Whether it is seen to grow depends on where the polls fall.
    assert!(report.list("outsiders").iter().all(|outsider| outsider["pid"] == neighbour.pid()));
    neighbour.finish(0).map(drop)
}

fn every_process_list_is_read_and_none_added_to_another() -> Result<()> {
    for lists in ["graphics", "mps", "compute+graphics"] {
        let machine = Machine::new()?.with("GPUSIM_CLIENT", lists);
        let job = machine.start_ready(&machine.script("device 0 alloc a 1G wait ready"))?;
        let report = machine.attach(&[], &job)?.interrupt()?;
        report.tree().peak("gpu_process").assert_bytes(GIB + Gpu::CONTEXT_BYTES);
    }
    Ok(())
}

fn devices_are_described() -> Result<()> {
    let machine = Machine::new()?.with("GPUSIM_NAMES", "Idle GPU,Busy GPU");
    let script = "device 1 alloc a 1G wait ready fill a wait done";
    let mut job = machine.start_ready(&machine.script(script))?;
    let tracer = machine.attach(&[], &job)?;
    job.advance_to("done")?;
    await_polls();
    let report = tracer.interrupt()?;
    assert_eq!(report.list("devices").len(), Gpu::DEVICES);
    let expected = [("Idle GPU", 0, 0), ("Busy GPU", GIB + Gpu::CONTEXT_BYTES, Gpu::BUSY_PERCENT)];
    for (index, (name, used_bytes, busy_percent)) in expected.into_iter().enumerate() {
        let device = report.device(index).json;
        let free_bytes = Gpu::CAPACITY_BYTES - Gpu::RESERVED_BYTES - used_bytes;
        assert_eq!(device["index"], index);
        assert_eq!(device["name"], name);
        assert_eq!(device["total_bytes"], Gpu::CAPACITY_BYTES);
        assert_eq!(device["used_bytes"], used_bytes);
        assert_eq!(device["free_bytes"], free_bytes);
        assert_eq!(device["utilisation"]["max_percent"], busy_percent as f64);
    }
    // The device was busy for one second, and idle before and after.
    let mean_percent = report.device(1).json["utilisation"]["mean_percent"].as_f64();
    let is_between = |percent| 0.0 < percent && percent < Gpu::BUSY_PERCENT as f64;
    assert!(mean_percent.is_some_and(is_between), "{mean_percent:?}");
    Ok(())
}

/// As when the command only asks a daemon to start the real job.
fn outsiders_that_gain_memory_are_named() -> Result<()> {
    let machine = Machine::new()?;
    let script = "device 0 alloc a 100M wait ready alloc b 1G wait done";
    let mut outsider = machine.start_ready(&machine.script(script))?;
    let mut tracer = machine.launch(&[], &machine.script("wait ready"))?;
    tracer.process.expect("ready")?;
    await_polls();
    outsider.advance_to("done")?;
    await_polls();
    let report = tracer.finish()?;
    let [named] = report.list("outsiders") else {
        panic!("expected one outsider: {}", report.json);
    };
    assert_eq!(named["pid"], outsider.pid());
    assert_eq!(named["name"], "workload");
    assert_eq!(named["gained_bytes"], GIB);
    assert!(report.output.to_string().contains("--pid"), "{}", report.output);
    Ok(())
}
