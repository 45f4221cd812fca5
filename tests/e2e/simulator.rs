//! The simulator keeps the driver's rules that the other tests take their expected values from.

use anyhow::Result;
use libtest_mimic::Trial;
use rustix::process::Signal;
use testbed::{Gpu, MIB, eventually};

use crate::harness::{Machine, Need, trials};

const CONTEXT_MIB: u64 = Gpu::CONTEXT_BYTES / MIB;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[];
        contexts_own_their_memory,
        virtual_memory_lives_while_mapped_or_referenced,
        pools_keep_freed_memory_until_a_sync,
        visible_devices_take_every_form,
        capacity_is_shared_and_a_zombie_holds_none,
        exec_drops_memory_and_fork_passes_none_on,
        runtimes_reach_the_driver,
    ];
    trials.extend(trials![&[Need::Root]; users_share_a_device]);
    trials
}

/// The device's use at each `nvml` operation of the script.
fn used_mib(machine: &Machine, script: &str) -> Result<Vec<u64>> {
    let output = machine.start(&machine.script(script))?.finish(0)?;
    Ok(output.numbers("nvml").iter().map(|it| it / MIB).collect())
}

fn contexts_own_their_memory() -> Result<()> {
    let script = "device 0 device 0 alloc a 100M managed m 1G pinned p 8M nvml 0
        context c 0 alloc b 50M nvml 0 free c nvml 0
        release-device 0 nvml 0 release-device 0 nvml 0
        device 0 alloc a 100M reset-device 0 nvml 0";
    let held_mib = CONTEXT_MIB + 100;
    let expected = [held_mib, held_mib + CONTEXT_MIB + 50, held_mib, held_mib, 0, 0];
    assert_eq!(used_mib(&Machine::new()?, script)?, expected);
    Ok(())
}

fn virtual_memory_lives_while_mapped_or_referenced() -> Result<()> {
    let machine = Machine::new()?;
    let script = "init reserve r 64G create h 8M host
        create a 20M 1 map a r 0 release a create b 40M 1 map b r 20M release b nvml 1
        retain c r 21M unmap r 0 60M nvml 1 release c nvml 1";
    assert_eq!(used_mib(&machine, script)?, [60, 40, 0]);

    let script = "init reserve r 1G create a 4M 0 map a r 0 print a release a
        create b 4M 0 print b try unmap r 0 2M";
    let mut job = machine.start(&machine.script(script))?;
    assert_eq!(job.expect("a ")?, job.expect("b ")?, "the handle is reused");
    assert_eq!(job.expect("failed")?, "cuMemUnmap 1");
    Ok(())
}

fn pools_keep_freed_memory_until_a_sync() -> Result<()> {
    let script = "device 0 async a 64M async-ptsz b 64M free a free b nvml 0 sync nvml 0";
    let expected = [CONTEXT_MIB + 128, CONTEXT_MIB];
    assert_eq!(used_mib(&Machine::new()?, script)?, expected);
    Ok(())
}

fn visible_devices_take_every_form() -> Result<()> {
    let machine = Machine::new()?.with("GPUSIM_DEVICES", "3");
    let by_uuid = format!("{},{}", Gpu::uuid(2), &Gpu::uuid(0)[..8]);
    for list in ["2,0", "2,0,7,1", &by_uuid] {
        let script = format!("setenv CUDA_VISIBLE_DEVICES {list} init uuid 0 uuid 1 try uuid 2");
        let mut job = machine.start(&machine.script(&script))?;
        assert_eq!(job.expect("uuid")?, Gpu::uuid(2), "{list}");
        assert_eq!(job.expect("uuid")?, Gpu::uuid(0), "{list}");
        assert_eq!(job.expect("failed")?, "cuDeviceGetUuid_v2 101", "{list}");
    }
    let machine = machine.with("CUDA_VISIBLE_DEVICES", "");
    let mut job = machine.start(&machine.script("try init"))?;
    assert_eq!(job.expect("failed")?, "cuInit 100");
    Ok(())
}

fn capacity_is_shared_and_a_zombie_holds_none() -> Result<()> {
    let machine = Machine::new()?;
    let holder = machine.start_ready(&machine.script("device 0 alloc a 10G wait ready"))?;
    let mut rival = machine.start(&machine.script("device 0 try alloc a 10G"))?;
    assert_eq!(rival.expect("failed")?, "cuMemAlloc_v2 2");
    rival.finish(0)?;

    holder.signal(Signal::KILL)?;
    eventually("the holder is a zombie", || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", holder.pid()))?;
        Ok(status.contains("(zombie)").then_some(()))
    })?;
    assert_eq!(used_mib(&machine, "nvml 0")?, [0]);
    Ok(())
}

fn exec_drops_memory_and_fork_passes_none_on() -> Result<()> {
    let script = "device 0 alloc a 100M fork { nvml 0 try alloc b 2M } join nvml 0
        exec { nvml 0 }";
    let machine = Machine::new()?;
    let mut job = machine.start(&machine.script(script))?;
    let held_bytes = Gpu::CONTEXT_BYTES + 100 * MIB;
    assert_eq!(job.expect("nvml")?, format!("{held_bytes} 0"));
    assert_eq!(job.expect("failed")?, "cuMemAlloc_v2 3");
    assert_eq!(job.expect("nvml")?, format!("{held_bytes} {held_bytes}"));
    assert_eq!(job.expect("nvml")?, "0 0");
    Ok(())
}

fn runtimes_reach_the_driver() -> Result<()> {
    let machine = Machine::new()?;
    for major in [12, 13] {
        let script = format!(
            "runtime libcudart.so.{major} device 1 pitched a 1000 64K nvml 1
            thread {{ alloc b 8M }} join nvml 0 reset-device 1 nvml 1"
        );
        let expected = [CONTEXT_MIB + 64, CONTEXT_MIB + 8, 0];
        assert_eq!(used_mib(&machine, &script)?, expected);
    }
    Ok(())
}

fn users_share_a_device() -> Result<()> {
    let machine = Machine::new()?;
    let _root = machine.start_ready(&machine.script("device 0 alloc a 100M wait ready"))?;
    let used_mib = used_mib(&machine.unprivileged()?, "device 0 alloc a 50M nvml 0")?;
    assert_eq!(used_mib, [2 * CONTEXT_MIB + 150]);
    Ok(())
}
