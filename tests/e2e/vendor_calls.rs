//! Rarer calls mean what the vendors' headers and sources say, and the real driver has no form that is missed.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB, RealDriver};

use crate::drm_host::{NEEDS, assert_reason, call, device, on_host};
use crate::harness::{Need, await_polls, trials};
use crate::report::Report;

const START: &str = "cuInit 0; cuDeviceGetUuid_v2 &uuid 0; cuDeviceGetUuid_v2 &uuid 1; \
    cuDevicePrimaryCtxRetain &context 0; cuCtxSetCurrent context";

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![NEEDS;
        managed_and_host_pools_are_not_device_memory,
        streams_allocate_from_the_chosen_pool_until_it_is_destroyed,
        a_green_context_holds_the_primary_one_and_shares_its_memory,
        only_an_allocation_node_is_admitted,
        exported_memory_is_admitted_where_it_could_raise_the_peak,
        a_hip_context_is_only_a_name_for_a_device,
        hips_mipmaps_and_per_thread_captures_are_seen,
        an_unsure_free_is_admitted_if_memory_then_grows,
        level_zero_puts_flagged_physical_memory_on_the_host,
    ];
    trials.extend(trials![&[Need::Program("micromamba"), Need::Program("nm")];
        every_form_that_the_real_driver_has_of_a_probed_function_is_probed,
    ]);
    trials
}

/// Makes each batch of calls after a poll of the drivers, on a host that also has two cards of AMD's.
fn trace(batches: &[&str], check: impl FnOnce(&Report) + Send) -> Result<()> {
    on_host(|host| {
        (1..=2).try_for_each(|node| host.add_amd(node, 127 + node))?;
        let (mut tracer, _) = host.launch(batches[0])?;
        for calls in &batches[1..] {
            await_polls();
            call(&mut tracer.process, calls)?;
        }
        let report = tracer.finish()?;
        assert!(report.output.numbers("status").iter().all(|&status| status == 0), "a call failed");
        check(&report);
        Ok(())
    })
}

fn trace_cuda(calls: &str, check: impl FnOnce(&Report) + Send) -> Result<()> {
    trace(&[&format!("{START}; {calls}")], check)
}

#[track_caller]
fn assert_admitted(report: &Report, phrase: &str) {
    report.tree().peak("gpu_allocations").assert_quality("partial");
    assert_reason(&report.tree(), "gpu_allocations", phrase);
}

/// Types 1 and 2 are pinned and managed; locations 0, 1 and 2 are nowhere, a device and the host.
fn managed_and_host_pools_are_not_device_memory() -> Result<()> {
    let calls = "cuMemPoolCreate &p [2,0,1,1]; cuMemAllocFromPoolAsync &a 1M p 0; \
        cuMemGetDefaultMemPool &p [0,0] 2; cuMemAllocFromPoolAsync &b 2M p 0; \
        cuMemGetDefaultMemPool &p [2,0] 1; cuMemAllocFromPoolAsync &c 4M p 0; \
        cuMemGetDefaultMemPool &p [1,1] 1; cuMemAllocFromPoolAsync &d 8M p 0; \
        cuDevicePrimaryCtxReset_v2 0; cuDevicePrimaryCtxRetain &context 0; cuMemAllocManaged &e 16M 1";
    trace_cuda(calls, |report| {
        report.tree().peak("gpu_managed").assert_exact(19 * MIB);
        report.device(1).peak("gpu_managed").assert_exact(MIB);
        report.tree().peak("host_pinned").assert_exact(4 * MIB);
        report.tree().peak("gpu_allocations").assert_exact(8 * MIB);
        report.device(1).peak("gpu_allocations").assert_exact(8 * MIB);
    })
}

/// Only the default pool keeps anything, and asking for it does not make it current.
fn streams_allocate_from_the_chosen_pool_until_it_is_destroyed() -> Result<()> {
    let cycle = "cuMemAllocAsync &a 1G 0; cuMemFreeAsync a 0; cuCtxSynchronize; cuMemAlloc_v2 &b 512M";
    for (choose, peak_bytes) in [
        ("cuDeviceSetMemPool 0 own", GIB),
        ("cuMemSetMemPool [1,0] 1 own", GIB),
        ("cuDeviceSetMemPool 0 own; cuMemPoolDestroy own", GIB + 512 * MIB),
    ] {
        let prepare = format!(
            "{START}; cuMemPoolCreate &own [1,0,1,0]; {choose}; \
             cuDeviceGetDefaultMemPool &given 0; cuMemPoolSetAttribute given 4 [0,2]"
        );
        trace(&[&prepare, cycle], |report| {
            report.tree().peak("gpu_process").assert_bytes(peak_bytes + Gpu::CONTEXT_BYTES);
        })?;
    }
    Ok(())
}

fn a_green_context_holds_the_primary_one_and_shares_its_memory() -> Result<()> {
    let calls = "cuGreenCtxCreate &other 0 1 1; cuGreenCtxStreamCreate &s other 1 0; cuMemAllocAsync &far 2M s; \
        cuMemAlloc_v2 &a 64M; cuGreenCtxCreate &green 0 0 1; cuDevicePrimaryCtxRelease_v2 0; \
        cuCtxFromGreenCtx &view green; cuCtxSetCurrent view; cuMemAlloc_v2 &b 32M; cuGreenCtxDestroy green; \
        cuDevicePrimaryCtxRetain &context 0; cuCtxSetCurrent context; cuMemAlloc_v2 &c 80M";
    trace_cuda(calls, |report| {
        report.device(0).peak("gpu_allocations").assert_exact(96 * MIB);
        report.device(1).peak("gpu_allocations").assert_exact(2 * MIB);
    })
}

/// Type 10 is an allocation, and 11 a free.
fn only_an_allocation_node_is_admitted() -> Result<()> {
    let others = "cuMemAlloc_v2 &a 2M; cuGraphAddNode &n 1 0 0 [0]; cuGraphAddNode_v2 &n 1 0 0 0 [11]";
    trace_cuda(others, |report| {
        report.tree().peak("gpu_allocations").assert_exact(2 * MIB);
    })?;
    ["cuGraphAddNode &n 1 0 0 [10]", "cuGraphAddNode_v2 &n 1 0 0 0 [10]"]
        .iter()
        .try_for_each(|calls| trace_cuda(calls, |report| assert_admitted(report, "cuGraphAddNode")))
}

fn exported_memory_is_admitted_where_it_could_raise_the_peak() -> Result<()> {
    let let_go = "cuMemAlloc_v2 &a 64M; cuMemCreate &h 32M [1,1,1,0] 0; \
        cuMemExportToShareableHandle &fd h 1 0; cuMemRelease h; cuMemFree_v2 a";
    trace_cuda(&format!("{let_go}; cuMemAlloc_v2 &b 64M"), |report| {
        report.tree().peak("gpu_allocations").assert_exact(96 * MIB);
    })?;
    trace_cuda(&format!("{let_go}; cuMemAlloc_v2 &b 66M"), |report| assert_admitted(report, "exported"))
}

fn a_hip_context_is_only_a_name_for_a_device() -> Result<()> {
    let calls = "hipCtxCreate &c 0 1; hipMalloc &a 1M; hipCtxPushCurrent c; hipMalloc &b 2M; \
        hipCtxPopCurrent &popped; hipMalloc &d 4M; hipCtxSetCurrent 0; hipMalloc &e 8M";
    trace(&[calls, ""], |report| {
        device(report, "amd", 0).peak("gpu_allocations").assert_exact(MIB);
        device(report, "amd", 1).peak("gpu_allocations").assert_exact(14 * MIB);
    })
}

/// Two levels of 1024 by 1024 floats.
fn hips_mipmaps_and_per_thread_captures_are_seen() -> Result<()> {
    let calls = "hipMipmappedArrayCreate &m [1024,0,1024,0,0,0,32,1] 2; hipMipmappedArrayDestroy m; \
        hipMalloc &a 2M; hipStreamBeginCapture_spt 0 0; hipMallocAsync &b 1G 2";
    trace(&[calls], |report| {
        report.tree().peak("gpu_allocations").assert_bytes(5 * MIB);
        assert_admitted(report, "graph");
    })
}

fn an_unsure_free_is_admitted_if_memory_then_grows() -> Result<()> {
    let zero = "zeInit 0; zeContextDestroy 1; zeMemAllocDevice 2 0 2M 64 3 &a; zeContextDestroy 2";
    trace(&[zero], |report| {
        report.tree().peak("gpu_allocations").assert_exact(2 * MIB);
    })?;
    let grown = format!("{zero}; zeMemAllocDevice 3 0 2M 64 3 &b");
    trace(&[&grown], |report| assert_admitted(report, "zeContextDestroy"))?;
    let hip = "hipMallocAsync &a 2M 0; hipDeviceReset; hipMalloc &b 2M";
    trace(&[hip], |report| assert_admitted(report, "hipDeviceReset"))
}

fn level_zero_puts_flagged_physical_memory_on_the_host() -> Result<()> {
    trace(&["zeInit 0; zePhysicalMemCreate 1 3 [0,0,0,0,2,0,2097152] &p"], |report| {
        report.tree().peak("host_pinned").assert_exact(2 * MIB);
        report.tree().peak("gpu_allocations").assert_exact(0);
    })
}

/// Without its version and its mark for the per-thread stream.
fn stem(symbol: &str) -> &str {
    symbol.split('_').next().unwrap_or(symbol)
}

fn every_form_that_the_real_driver_has_of_a_probed_function_is_probed() -> Result<()> {
    let catalog = include_str!("../../tracer/src/capture/probes/catalog/mod.rs");
    let is_drivers = |word: &&str| word.starts_with("cu") && !word.starts_with("cuda");
    let probed: BTreeSet<&str> = catalog.split('"').skip(1).step_by(2).filter(is_drivers).collect();
    let stems: BTreeSet<&str> = probed.iter().copied().map(stem).collect();
    let mut list = Command::new("nm");
    list.args(["--dynamic", "--defined-only", "--just-symbols"]).arg(RealDriver::install()?.library);
    let exports = String::from_utf8(list.output()?.stdout)?;
    let forms: BTreeSet<&str> = exports.lines().filter(|symbol| stems.contains(stem(symbol))).collect();
    let newer_than_the_driver =
        ["cuGraphAddNode_v3", "cuStreamBeginRecaptureToGraph", "cuStreamBeginRecaptureToGraph_ptsz"];
    assert_eq!(forms.symmetric_difference(&probed).copied().collect::<Vec<_>>(), newer_than_the_driver);
    Ok(())
}
