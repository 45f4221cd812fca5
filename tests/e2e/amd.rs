//! HIP's calls are counted once and placed, and AMD's driver is read from its files.

use std::fs;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use testbed::{GIB, MIB};

use crate::drm_host::{DrmHost, NEEDS, VRAM_BYTES, assert_reason, call, device, on_host};
use crate::harness::{Machine, Need, await_polls, trials};
use crate::report::Report;

const REAL_HIP: &[Need] = &[Need::Root, Need::Program("python3"), Need::Library("libamdhip64.so.5")];

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![NEEDS;
        nested_calls_count_once_and_both_layouts_are_placed,
        visible_lists_give_the_ordinals,
        kfd_and_fdinfo_are_never_added,
        counters_that_stand_still_are_flagged,
        a_malformed_file_costs_one_figure,
        partitions_and_apus_are_told_apart_and_sleepers_left_alone,
        an_apu_without_vram_is_read_and_its_partitions_keep_their_ids,
        host_pids_are_mapped_into_gputraces_namespace,
    ];
    trials.extend(trials![REAL_HIP; the_real_librarys_failed_calls_are_listed_once]);
    trials
}

fn nested_calls_count_once_and_both_layouts_are_placed() -> Result<()> {
    on_host(|host| {
        (1..=3).try_for_each(|node| host.add_amd(node, 127 + node))?;
        let (mut tracer, _) = host.launch(
            "hipMalloc &a 1G; hipMemAllocPitch &b &pitch 1000 1K 4; hipMallocAsync &c 2M 0; \
             hipMallocAsync &none 0 0; hipMallocManaged &m 8M 1; hipMemAllocHost &h 4M; hipFreeHost h; \
             hipHostMalloc &h 3M 0; hipMalloc &refused 99G; \
             hipMemCreate &old 64M [0,1,1,0,1] 0; hipMemCreate &new 32M [1,0,1,2] 0; \
             hipMemMap 1G 64M 0 old 0; hipMemRelease old",
        )?;
        await_polls();
        call(&mut tracer.process, "hipMemRelease new")?;
        call(&mut tracer.process, "hipSetDevice 1; hipMalloc &d 1M; hipMemUnmap 1G 64M; hipDeviceReset")?;
        let report = tracer.finish()?;
        for (index, bytes) in [(0, GIB + 3 * MIB), (1, 65 * MIB), (2, 32 * MIB)] {
            device(&report, "amd", index).peak("gpu_allocations").assert_exact(bytes);
        }
        report.tree().peak("gpu_allocations").assert_exact(GIB + 99 * MIB);
        report.tree().peak("gpu_managed").assert_exact(8 * MIB);
        report.tree().peak("host_pinned").assert_exact(4 * MIB);
        assert_eq!(report.only("failed_allocations")["bytes"], 99 * GIB);
        Ok(())
    })
}

fn visible_lists_give_the_ordinals() -> Result<()> {
    on_host(|host| {
        // KFD's order is neither the buses' nor the render nodes'.
        [(1, 130), (2, 128), (10, 129)]
            .into_iter()
            .try_for_each(|(node, minor)| host.add_amd(node, minor))?;
        for (variables, minor) in [
            ("", 130),
            ("ROCR_VISIBLE_DEVICES=1,2; HIP_VISIBLE_DEVICES=1; CUDA_VISIBLE_DEVICES=0", 129),
            ("HIP_VISIBLE_DEVICES=; CUDA_VISIBLE_DEVICES=1", 128),
            ("ROCR_VISIBLE_DEVICES=GPU-0000000000000081,0", 129),
        ] {
            let (tracer, pid) = host.launch(&format!("{variables}; hipMalloc &a 1G"))?;
            await_polls();
            let report = tracer.finish()?;
            assert_eq!(
                report.process(pid).json["devices"][0]["uuid"],
                format!("GPU-{minor:016x}"),
                "{variables}"
            );
        }
        Ok(())
    })
}

fn fdinfo(client: u32, vram_kib: u64) -> String {
    format!(
        "drm-driver:\tamdgpu\ndrm-pdev:\t0000:80:00.0\ndrm-client-id:\t{client}\n\
         drm-memory-vram:\t{vram_kib} KiB\ndrm-memory-gtt: \t2048 KiB\ndrm-resident-vram:\t{vram_kib} KiB"
    )
}

fn kfd_and_fdinfo_are_never_added() -> Result<()> {
    on_host(|host| {
        host.add_amd(1, 128)?;
        host.set(128, "power/control", "auto")?;
        let (mut tracer, pid) = host.launch("hipMalloc &a 1G")?;
        host.charge(pid, 128, GIB + 200 * MIB)?;
        host.charge(std::process::id().into(), 128, 4 * GIB)?;
        host.open(pid, &[(128, &fdinfo(7, 1 << 20))])?;
        tracer.process.send("fork")?;
        let child = tracer.process.expect("child")?.parse()?;
        tracer.process.expect("done")?;
        // The child has its parent's client, and one of its own for graphics.
        host.open(child, &[(128, &fdinfo(7, 1 << 20)), (128, &fdinfo(8, 50 << 10))])?;
        host.set(128, "mem_info_vram_used", 6 * GIB)?;
        host.set(128, "gpu_busy_percent", 73)?;
        await_polls();
        call(&mut tracer.process, "hipMalloc &b 2G; hipFree b")?;
        let report = tracer.finish()?;
        report.process(pid).peak("gpu_process").assert_bytes(3 * GIB + 200 * MIB);
        report.process(child).peak("gpu_process").assert_bytes(50 * MIB);
        report.tree().peak("gpu_process").assert_bytes(3 * GIB + 250 * MIB).assert_quality("sampled");
        report.tree().peak("gpu_device").assert_bytes(6 * GIB);
        let card = device(&report, "amd", 0).json;
        assert_eq!(card["free_bytes"], VRAM_BYTES - 6 * GIB);
        assert_eq!(card["utilisation"]["max_percent"], 73);
        assert_eq!(report.only("outsiders")["gained_bytes"], 4 * GIB);
        Ok(())
    })
}

fn counters_that_stand_still_are_flagged() -> Result<()> {
    on_host(|host| {
        host.add_amd(1, 128)?;
        host.set(128, "mem_info_vram_used", 2 * GIB)?;
        let (mut tracer, pid) = host.launch("hipMalloc &a 2G")?;
        host.charge(pid, 128, 2 * GIB)?;
        await_polls();
        call(&mut tracer.process, "hipMalloc &b 1G")?;
        await_polls();
        await_polls();
        let report = tracer.finish()?;
        let tree = report.tree();
        tree.peak("gpu_allocations").assert_exact(3 * GIB);
        tree.peak("gpu_process").assert_bytes(3 * GIB);
        tree.peak("gpu_device").assert_bytes(3 * GIB).assert_quality("partial");
        assert_eq!(device(&report, "amd", 0).json["used_bytes"], 2_147_483_648_u64);
        assert_reason(&tree, "gpu_process", "reported less");
        assert_reason(&tree, "gpu_device", "reported less");
        Ok(())
    })
}

fn a_malformed_file_costs_one_figure() -> Result<()> {
    on_host(|host| {
        (1..=3).try_for_each(|node| host.add_amd(node, 127 + node))?;
        host.set_node(1, "properties", "\0\u{fffd}")?;
        host.set(129, "mem_info_vram_used", "N/A")?;
        host.set(129, "gpu_busy_percent", 40)?;
        host.set(130, "mem_info_vram_used", GIB)?;
        host.set(130, "gpu_busy_percent", 65535)?;
        let (tracer, pid) = host.launch("hipSetDevice 1; hipMalloc &a 1G")?;
        host.charge(pid, 129, u64::MAX)?;
        await_polls();
        let report = tracer.finish()?;
        let [second, third] = [1, 2].map(|index| device(&report, "amd", index));
        second.peak("gpu_allocations").assert_exact(GIB);
        second.peak("gpu_device").assert_unavailable();
        assert_reason(&second, "gpu_device", "mem_info_vram_used");
        assert_reason(&report.tree(), "gpu_device", "mem_info_vram_used");
        second.peak("gpu_process").assert_bytes(GIB).assert_quality("partial");
        assert_eq!(second.json["utilisation"]["max_percent"], 40);
        third.peak("gpu_device").assert_bytes(GIB).assert_quality("sampled");
        assert!(third.json["utilisation"].is_null());
        assert!(report.json["coverage"]["unsupported"].to_string().contains("gpu_busy_percent"));
        Ok(())
    })
}

fn add_partitioned_card_and_sleeping_apu(host: &DrmHost) -> Result<()> {
    host.add_amd(1, 128)?;
    host.add_card(129, "amdgpu_xcp", None)?;
    host.add_node(2, 129, 128 << 8 | 1, "unique_id 128")?;
    host.set(128, "mem_info_vram_used", 5 * GIB)?;
    host.add_amd(3, 140)?;
    host.add_node(3, 140, 140 << 8, "gfx_target_version 110700\nunique_id 0")?;
    host.set(140, "mem_info_vram_used", MIB)?;
    host.set(140, "mem_info_gtt_used", GIB)?;
    host.set(140, "mem_info_gtt_total", 8 * GIB)?;
    host.set(140, "power/runtime_status", "suspended")?;
    host.set(140, "gpu_busy_percent", 99)
}

fn partitions_and_apus_are_told_apart_and_sleepers_left_alone() -> Result<()> {
    on_host(|host| {
        add_partitioned_card_and_sleeping_apu(host)?;
        let (tracer, pid) = host.launch("hipSetDevice 1; hipMalloc &a 1G")?;
        host.charge(pid, 128, 0)?;
        host.charge(pid, 129, GIB + MIB)?;
        await_polls();
        let report = tracer.finish()?;
        let [first, second, apu] = [0, 1, 2].map(|index| device(&report, "amd", index));
        first.peak("gpu_process").assert_nothing();
        first.peak("gpu_device").assert_unavailable();
        second.peak("gpu_allocations").assert_exact(GIB);
        second.peak("gpu_process").assert_bytes(GIB + MIB);
        assert_eq!(whole_card(&report)?["used_bytes"], 5 * GIB);
        apu.peak("gpu_device").assert_bytes(GIB + MIB);
        assert_eq!(apu.json["shares_host_memory"], true);
        assert_eq!(apu.json["utilisation"]["max_percent"], 0);
        let host_name = report.json["host"]["name"].as_str().context("no host name")?;
        assert_eq!(apu.json["uuid"], format!("GPU-0000:8c:00.0@{host_name}"));
        Ok(())
    })
}

/// The MI300A, under a kernel that gives each partition an id.
fn an_apu_without_vram_is_read_and_its_partitions_keep_their_ids() -> Result<()> {
    on_host(|host| {
        host.add_amd(1, 128)?;
        host.add_card(129, "amdgpu_xcp", None)?;
        for (partition, minor) in (0..).zip([128, 129]) {
            let properties = format!("gfx_target_version 90402\ndevice_id 29856\nunique_id {minor}");
            host.add_node(1 + partition, minor, 128 << 8 | partition, &properties)?;
        }
        ["mem_info_vram_total", "mem_info_vram_used"].iter().try_for_each(|file| host.remove(128, file))?;
        host.set(128, "mem_info_gtt_total", 96 * GIB)?;
        host.set(128, "mem_info_gtt_used", 3 * GIB)?;
        let (tracer, _) = host.launch("ROCR_VISIBLE_DEVICES=GPU-0000000000000080; hipMalloc &a 1G")?;
        await_polls();
        let report = tracer.finish()?;
        device(&report, "amd", 0).peak("gpu_allocations").assert_exact(GIB);
        assert_eq!(whole_card(&report)?["used_bytes"], 3 * GIB);
        Ok(())
    })
}

fn whole_card(report: &Report) -> Result<&serde_json::Value> {
    let whole = report.list("devices").iter().find(|it| it["vendor"] == "amd" && it["index"].is_null());
    whole.context("no whole card")
}

fn descendants(pid: u64) -> Vec<u64> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    let children = children.split_whitespace().filter_map(|child| child.parse().ok());
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

fn host_pids_are_mapped_into_gputraces_namespace() -> Result<()> {
    on_host(|host| {
        host.add_amd(1, 128)?;
        let wrapper = ["unshare", "--pid", "--fork", "--mount-proc"];
        let mut tracer = host.machine.launch_behind(&wrapper, &[], &host.job())?;
        let pid = call(&mut tracer.process, "hipMalloc &a 1G")?;
        let is_job =
            |pid: &u64| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "python3\n");
        let host_pid = descendants(tracer.process.pid()).into_iter().find(is_job).context("no job")?;
        host.charge(host_pid, 128, GIB + MIB)?;
        // A stranger whose pid on the host is the job's in the namespace.
        host.charge(pid, 128, 9 * GIB)?;
        await_polls();
        let report = tracer.finish()?;
        report.process(pid).peak("gpu_process").assert_bytes(GIB + MIB);
        report.assert_none("outsiders");
        Ok(())
    })
}

fn the_real_librarys_failed_calls_are_listed_once() -> Result<()> {
    let machine = Machine::new()?;
    let job = vec!["python3".into(), "-BS".into(), machine.workloads.directory.join("calls.py").into()];
    let mut tracer = machine.launch(&[], &job)?;
    // No device holds these, so they fail on any host.
    let calls =
        "hipMalloc &a 9000G; hipMemAllocPitch &b &pitch 1G 8000 4; hipMemAllocHost &c 7000G; hipFree 0";
    call(&mut tracer.process, calls)?;
    let report = tracer.finish()?;
    let expected = [("hipMalloc", 9000), ("hipMemAllocPitch", 8000), ("hipMemAllocHost", 7000)];
    let failures = report.list("failed_allocations");
    assert_eq!(failures.len(), expected.len(), "{failures:?}");
    for ((failure, (function, gib)), status) in
        failures.iter().zip(expected).zip(report.output.numbers("status"))
    {
        assert_eq!(failure["call"], function);
        assert_eq!(failure["bytes"], gib * GIB);
        assert_eq!(failure["error_code"], status);
    }
    report.tree().peak("gpu_allocations").assert_exact(0);
    Ok(())
}
