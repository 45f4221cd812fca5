//! Virtual memory, pools, arrays and graphs are counted as real programs use them.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB};

use crate::harness::{Machine, Need, POLLS_MS, trials};
use crate::report::Report;

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root];
        a_growing_pool_as_llama_cpp_keeps_it,
        buffers_and_imports_as_nccl_makes_them,
        sleep_and_wake_as_vllm_does,
        memory_goes_to_the_device_of_its_stream_or_pool,
        pools_outlive_a_reset_and_the_rest_does_not,
        what_a_pool_keeps_is_in_the_remainder_until_a_trim,
        each_pool_keeps_up_to_its_own_threshold,
        volumes_and_mipmaps_are_approximate,
        an_allocation_in_a_graph_is_admitted,
        the_remainder_is_never_negative,
    ]
}

fn trace(script: &str) -> Result<Report> {
    let machine = Machine::new()?;
    machine.trace(&machine.script(&format!("init uuid 0 uuid 1 {script}")))
}

/// Each handle is released as soon as it is mapped, and one call unmaps them all.
fn a_growing_pool_as_llama_cpp_keeps_it() -> Result<()> {
    let grow: String = (0..8).map(|n| format!("create h 64M 1 map h r {}M release h ", 64 * n)).collect();
    let report = trace(&format!("device 0 reserve r 32G {grow} unmap r 0 512M alloc last 500M"))?;
    report.device(1).peak("gpu_allocations").assert_exact(512 * MIB);
    report.tree().peak("gpu_allocations").assert_exact(512 * MIB);
    Ok(())
}

/// The handle is found again by its address. A peer's buffer gets a value that was just released.
fn buffers_and_imports_as_nccl_makes_them() -> Result<()> {
    let report = trace(
        "device 0 reserve r 4G create kept 32M 0 map kept r 2G release kept repeat 3 {
            import peer 1G map peer r 1G create h 100M 0 map h r 0 create proxy 8M host
            retain again r 0 release again unmap r 0 100M release again release proxy
            unmap r 1G 1G release peer }
        alloc last 102M",
    )?;
    report.tree().peak("gpu_allocations").assert_exact(134 * MIB);
    report.tree().peak("host_pinned").assert_exact(8 * MIB);
    Ok(())
}

/// The weights move to pinned memory, and come back to the same addresses.
fn sleep_and_wake_as_vllm_does() -> Result<()> {
    let wake = "create w 64M 0 map w r 0 create kv 2G 0 map kv r 1G";
    let sleep = "pinned copy 64M unmap r 0 64M release w unmap r 1G 2G release kv";
    let report = trace(&format!(
        "device 0 reserve r 4G {wake} repeat 2 {{ {sleep} alloc other 2G free other {wake} free copy }}"
    ))?;
    report.tree().peak("gpu_allocations").assert_exact(2 * GIB + 64 * MIB);
    report.tree().peak("host_pinned").assert_exact(64 * MIB);
    Ok(())
}

fn memory_goes_to_the_device_of_its_stream_or_pool() -> Result<()> {
    let report = trace(
        "device 1 stream s device 0 pool made 1 default-pool given 1 pool host host repeat 2 {
            on-stream a 2M s from-pool b 4M made from-pool-ptsz c 8M given from-pool d 16M host
            async e 32M async-ptsz f 64M free a free b free c free d free e free f }",
    )?;
    report.device(1).peak("gpu_allocations").assert_exact(14 * MIB);
    report.device(0).peak("gpu_allocations").assert_exact(96 * MIB);
    report.tree().peak("host_pinned").assert_exact(16 * MIB);
    Ok(())
}

fn pools_outlive_a_reset_and_the_rest_does_not() -> Result<()> {
    let report = trace(
        "pool host host device 0 async a 64M from-pool b 8M host create h 4M host
        alloc c 100M managed d 50M pinned e 1M registered f 2M reset-device 0
        device 0 alloc c 200M managed d 60M pinned e 16M",
    )?;
    report.tree().peak("gpu_allocations").assert_exact(264 * MIB);
    report.tree().peak("gpu_managed").assert_exact(60 * MIB);
    report.tree().peak("host_pinned").assert_exact(28 * MIB);
    Ok(())
}

fn what_a_pool_keeps_is_in_the_remainder_until_a_trim() -> Result<()> {
    let report = trace(&format!(
        "device 0 pool p 0 keep p 8G sleep {POLLS_MS} from-pool a 1G p free a sync
        from-pool a 1G p free a sync alloc b 512M free b trim p alloc c 1G sleep {POLLS_MS}"
    ))?;
    report.tree().peak("gpu_allocations").assert_exact(GIB);
    report.tree().peak("gpu_process").assert_bytes(1536 * MIB + Gpu::CONTEXT_BYTES);
    assert_eq!(report.tree().make_up_bytes()[3], Some(GIB + Gpu::CONTEXT_BYTES));
    Ok(())
}

fn each_pool_keeps_up_to_its_own_threshold() -> Result<()> {
    let report = trace(&format!(
        "device 0 pool keeps 0 keep keeps 8G pool gives 0 pool small 0 keep small 32M sleep {POLLS_MS}
        from-pool a 1G gives free a sync async a 1G free a sync from-pool a 1G small free a sync alloc b 1G"
    ))?;
    report.tree().peak("gpu_process").assert_bytes(GIB + 32 * MIB + Gpu::CONTEXT_BYTES);
    Ok(())
}

fn volumes_and_mipmaps_are_approximate() -> Result<()> {
    let report =
        trace("device 0 repeat 2 { array a 16K 1024 volume b 128 0 volume c 256 3 free a free b free c }")?;
    let bytes = (16 + 8 + 64 + 8 + 1) * MIB;
    report.tree().peak("gpu_allocations").assert_bytes(bytes).assert_quality("approximate");
    Ok(())
}

fn an_allocation_in_a_graph_is_admitted() -> Result<()> {
    let report = trace("device 0 stream s capture s { on-stream a 4G s } on-stream b 64M s")?;
    let figure = report.tree().peak("gpu_allocations");
    figure.assert_bytes(64 * MIB).assert_quality("partial");
    assert!(figure.json["reason"].to_string().contains("graph"), "{}", figure.json);
    Ok(())
}

/// The driver charges nothing for managed memory, nor for a peer's.
fn the_remainder_is_never_negative() -> Result<()> {
    let machine = Machine::new()?.with("GPUSIM_CONTEXT_MIB", "0");
    let script =
        format!("device 0 alloc a 2M managed m 8G import peer 4G sleep {POLLS_MS} free a async b 1G");
    let report = machine.trace(&machine.script(&script))?;
    report.tree().peak("gpu_process").assert_bytes(GIB);
    assert_eq!(report.tree().make_up_bytes()[3], Some(0));
    Ok(())
}
