//! Each allocation goes to the physical device it was made on, whatever its ordinal.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB};

use crate::harness::{Machine, Need, POLLS_MS, trials};

const ONE_EACH: &str = "device 0 alloc a 1G device 1 alloc b 256M";

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root];
        visible_devices_by_index,
        visible_devices_by_uuid,
        visible_devices_set_after_exec,
        visible_devices_changed_after_cuda_started,
        each_thread_has_its_own_device,
        contexts_are_a_stack,
        children_see_different_devices,
        a_reordered_device_is_never_mistaken,
    ]
}

fn three_devices() -> Result<Machine> {
    Ok(Machine::new()?.with("GPUSIM_DEVICES", "3"))
}

fn assert_large_on_2_and_small_on_0(machine: Machine, script: &str) -> Result<()> {
    let report = machine.trace(&machine.script(&format!("{script} sleep {POLLS_MS}")))?;
    report.device(2).peak("gpu_allocations").assert_exact(GIB);
    report.device(0).peak("gpu_allocations").assert_exact(256 * MIB);
    report.device(1).peak("gpu_allocations").assert_nothing();
    report.device(2).peak("gpu_process").assert_bytes(GIB + Gpu::CONTEXT_BYTES);
    report.tree().peak("gpu_allocations").assert_exact(1280 * MIB);
    Ok(())
}

fn visible_devices_by_index() -> Result<()> {
    let machine = three_devices()?.with("CUDA_VISIBLE_DEVICES", "2,0");
    assert_large_on_2_and_small_on_0(machine, ONE_EACH)
}

fn visible_devices_by_uuid() -> Result<()> {
    let whole_and_prefix = format!("{},{}", Gpu::uuid(2), &Gpu::uuid(0)[..8]);
    let machine = three_devices()?.with("CUDA_VISIBLE_DEVICES", whole_and_prefix);
    assert_large_on_2_and_small_on_0(machine, ONE_EACH)
}

fn visible_devices_set_after_exec() -> Result<()> {
    let machine = three_devices()?.with("CUDA_VISIBLE_DEVICES", "0,1");
    let script = format!("setenv CUDA_VISIBLE_DEVICES 2,0 {ONE_EACH}");
    assert_large_on_2_and_small_on_0(machine, &script)
}

/// The driver has read the variable by then, so the change means nothing.
fn visible_devices_changed_after_cuda_started() -> Result<()> {
    let machine = three_devices()?.with("CUDA_VISIBLE_DEVICES", "2,0");
    let script = format!("init sleep 200 setenv CUDA_VISIBLE_DEVICES 1 {ONE_EACH}");
    assert_large_on_2_and_small_on_0(machine, &script)
}

fn each_thread_has_its_own_device() -> Result<()> {
    let script = "runtime libcudart.so.12 device 2
        thread { device 0 meet meet alloc b 256M } meet alloc a 1G meet join";
    assert_large_on_2_and_small_on_0(three_devices()?, script)
}

fn contexts_are_a_stack() -> Result<()> {
    let script = "context first 2 context second 0 alloc b 128M pop alloc a 512M
        push second alloc c 128M pop alloc d 512M";
    assert_large_on_2_and_small_on_0(three_devices()?, script)
}

fn children_see_different_devices() -> Result<()> {
    let script = format!(
        "fork {{ setenv CUDA_VISIBLE_DEVICES 0 device 0 alloc b 256M meet sleep {POLLS_MS} }}
        setenv CUDA_VISIBLE_DEVICES 2 device 0 alloc a 1G meet"
    );
    assert_large_on_2_and_small_on_0(three_devices()?, &script)
}

/// With unlike devices CUDA puts the fastest first, and nothing in the environment says which.
fn a_reordered_device_is_never_mistaken() -> Result<()> {
    let machine = Machine::new()?.with("GPUSIM_NAMES", "Slow GPU,Fast GPU").with("GPUSIM_FASTEST", "1");
    let report = machine.trace(&machine.script(&format!("device 0 alloc a 1G sleep {POLLS_MS}")))?;
    report.tree().peak("gpu_allocations").assert_exact(GIB);
    report.device(0).peak("gpu_allocations").assert_nothing();
    report.device(1).peak("gpu_process").assert_bytes(GIB + Gpu::CONTEXT_BYTES);
    Ok(())
}
