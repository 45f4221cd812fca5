//! A job's memory is shown on its MIG partition, and `--devices` counts only what it names.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB, Process};

use crate::harness::{MODES, Machine, Need, POLLS_MS, torch_trials, trials};
use crate::report::{Report, total};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root];
        a_partition_is_a_device_and_its_card_is_unavailable,
        every_name_of_a_partition_is_understood,
        a_card_stands_for_its_partitions,
        only_the_chosen_devices_count,
        a_device_that_is_not_here_is_refused_before_the_job_starts,
        memory_of_an_unknown_device_is_left_out_and_admitted,
    ];
    trials
        .extend(torch_trials![&testbed::Torch::versions()[..1], &MODES[..1]; only_their_tensors_are_listed]);
    trials
}

/// One card with two partitions of 10 GiB.
fn partitioned() -> Result<Machine> {
    let machine = Machine::new()?.with("GPUSIM_DEVICES", "1").with("GPUSIM_PARTITIONS", "2");
    Ok(machine.with("GPUSIM_CAPACITY_MIB", "10240"))
}

fn partition_uuid(number: usize) -> String {
    Gpu::uuid(1 + number).replace("GPU", "MIG")
}

#[track_caller]
fn assert_1_gib_on(report: &Report, partition: usize) {
    let uuid = partition_uuid(partition);
    let device = report.list("devices").iter().find(|device| device["uuid"] == uuid).expect(&uuid);
    assert!(device["index"].is_null(), "{device}");
    assert_eq!(device["total_bytes"], 10 * GIB);
    assert_eq!(device["peak"]["gpu_allocations"]["bytes"], GIB, "{device}");
    assert_eq!(device["peak"]["gpu_allocations"]["quality"], "exact", "{device}");
    report.tree().peak("gpu_allocations").assert_exact(GIB);
}

/// The job asks for its UUID in the older way, which names the card.
fn a_partition_is_a_device_and_its_card_is_unavailable() -> Result<()> {
    let machine = partitioned()?;
    let script = format!("runtime libcudart.so.13 device 0 card-uuid 0 alloc a 1G sleep {POLLS_MS}");
    let report = machine.trace(&machine.script(&script))?;
    assert_1_gib_on(&report, 0);
    assert_eq!(report.list("devices").len(), 3);
    for metric in ["gpu_process", "gpu_device"] {
        report.tree().peak(metric).assert_bytes(GIB + Gpu::CONTEXT_BYTES).assert_quality("sampled");
        report.device(0).peak(metric).assert_unavailable();
    }
    assert_eq!(report.device(0).json["shares_host_memory"], false);
    Ok(())
}

/// With memory on two partitions, the driver's lists alone cannot say which is which.
fn every_name_of_a_partition_is_understood() -> Result<()> {
    let by_instance = format!("MIG-{}/8/0", Gpu::uuid(0));
    for (name, ask) in [(partition_uuid(1), ""), (by_instance, ""), (partition_uuid(1), "uuid 0")] {
        let machine =
            partitioned()?.with("CUDA_VISIBLE_DEVICES", format!("{name},{}", &partition_uuid(0)[..8]));
        let script = format!("device 1 device 0 {ask} alloc a 1G sleep {POLLS_MS}");
        assert_1_gib_on(&machine.trace(&machine.script(&script))?, 1);
    }
    Ok(())
}

fn a_card_stands_for_its_partitions() -> Result<()> {
    let machine = partitioned()?.with("CUDA_VISIBLE_DEVICES", Gpu::uuid(0));
    let job = machine.script(&format!("device 0 alloc a 1G sleep {POLLS_MS}"));
    assert_1_gib_on(&machine.launch(&["--devices", "0"], &job)?.finish()?, 0);
    Ok(())
}

fn only_the_chosen_devices_count() -> Result<()> {
    let machine = Machine::new()?.with("GPUSIM_DEVICES", "3").with("CUDA_VISIBLE_DEVICES", "2,1,0");
    let script = format!(
        "init uuid 0 uuid 1 uuid 2 device 0 alloc a 1G device 2 alloc b 256M
        device 1 alloc c 4G managed m 1G try alloc d 80G sleep {POLLS_MS}"
    );
    for list in ["0,2".to_owned(), format!("{}, 0", &Gpu::uuid(2)[..8].to_lowercase())] {
        let report = machine.launch(&["--stacks", "--devices", &list], &machine.script(&script))?.finish()?;
        let (tree, charged_bytes) = (report.tree(), 1280 * MIB + 2 * Gpu::CONTEXT_BYTES);
        tree.peak("gpu_allocations").assert_exact(1280 * MIB);
        tree.peak("gpu_managed").assert_exact(0);
        tree.peak("gpu_process").assert_bytes(charged_bytes);
        tree.peak("gpu_device").assert_bytes(charged_bytes);
        report.device(2).peak("gpu_allocations").assert_exact(GIB);
        assert_eq!(report.list("devices").len(), 2);
        assert_eq!(total(report.list("allocation_holders"), "bytes"), 1280 * MIB);
        report.assert_none("failed_allocations");
    }
    Ok(())
}

fn a_device_that_is_not_here_is_refused_before_the_job_starts() -> Result<()> {
    let machine = Machine::new()?;
    for item in ["2", "GPU-00", "-1"] {
        let mut command = machine.gputrace()?;
        command.args([&format!("--devices=0,{item}"), "--", "touch", "started"]);
        let output = Process::spawn(&mut command)?.finish(125)?.to_string();
        assert!(output.contains(&format!("--devices names {item},")), "{output}");
        assert!(!machine.scratch.path().join("started").exists());
    }
    Ok(())
}

/// Nothing tells which of two unlike cards is the first ordinal.
fn memory_of_an_unknown_device_is_left_out_and_admitted() -> Result<()> {
    let machine = Machine::new()?.with("GPUSIM_NAMES", "Slow GPU,Fast GPU").with("GPUSIM_FASTEST", "1");
    let job = machine.script("device 1 device 0 alloc a 1G");
    let report = machine.launch(&["--devices", "0"], &job)?.finish()?;
    report.tree().peak("gpu_allocations").assert_bytes(0).assert_quality("partial");
    Ok(())
}

fn only_their_tensors_are_listed(machine: Machine) -> Result<()> {
    let job =
        machine.tensors(&format!("alloc a 512M overflow 20G device 1 alloc b 64M sleep {POLLS_MS} exit"));
    let report = machine.launch(&["--stacks", "--devices", "1"], &job)?.finish()?;
    report.tree().peak("torch_allocated").assert_exact(64 * MIB);
    assert_eq!(total(report.list("holders"), "bytes"), 64 * MIB);
    assert_eq!(total(report.list("holders_at_end"), "bytes"), 64 * MIB);
    assert_eq!(report.list("failed_allocations").len(), 0);
    Ok(())
}
