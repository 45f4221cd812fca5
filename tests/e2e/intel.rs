//! Level Zero's calls are counted and placed, Intel's drivers are read from fdinfo, and vendors mix.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB};

use crate::drm_host::{DrmHost, NEEDS, VRAM_BYTES, assert_reason, call, device, on_host};
use crate::harness::{await_polls, trials};

pub fn trials() -> Vec<Trial> {
    trials![NEEDS;
        every_allocator_is_counted_on_its_device,
        each_client_of_xe_counts_once,
        an_integrated_gpu_counts_system_memory_and_an_old_i915_gives_the_reason,
        a_discrete_i915_has_a_size_only_in_intels_own_build,
        one_process_uses_three_vendors,
    ]
}

fn add_xe(host: &DrmHost, minor: u32, bus: u32) -> Result<()> {
    let bus_id = format!("0000:{bus:02x}:00.0");
    host.add_card(minor, "xe", Some(&bus_id))?;
    host.add_dmem(&bus_id)
}

/// A client of the card on bus 3, which has two compute engines.
fn xe_fdinfo(client: u32, vram: &str, busy_cycles: u64, cycles: u64) -> String {
    format!(
        "drm-driver:\txe\ndrm-client-id:\t{client}\ndrm-pdev:\t0000:03:00.0\ndrm-total-system:\t0\n\
         drm-total-gtt:\t192 KiB\ndrm-total-vram0:\t{vram}\ndrm-shared-vram0:\t16 MiB\n\
         drm-resident-vram0:\t{vram}\ndrm-cycles-rcs:\t0\ndrm-total-cycles-rcs:\t{cycles}\n\
         drm-cycles-ccs:\t{busy_cycles}\ndrm-total-cycles-ccs:\t{cycles}\ndrm-engine-capacity-ccs:\t2"
    )
}

fn every_allocator_is_counted_on_its_device() -> Result<()> {
    on_host(|host| {
        add_xe(host, 128, 4)?;
        add_xe(host, 129, 3)?;
        let (tracer, _) = host.launch(
            "zeInit 0; zeDevicePciGetPropertiesExt 3 &pci; zeDevicePciGetPropertiesExt 4 &pci; \
             zeMemAllocDevice 1 0 1G 64 3 &a; zeMemFree 1 a; zeMemAllocDevice 1 0 512M 64 3 &a; \
             zePhysicalMemCreate 1 4 [0,0,0,0,0,0,1073741824] &p; zePhysicalMemDestroy 1 p; \
             zeMemAllocDevice 1 0 2M 64 4 &b; zeMemAllocDevice 1 0 99G 64 4 &refused; \
             zeMemAllocShared 1 0 0 8M 64 3 &s; zeMemFreeExt 1 0 s; zeMemAllocShared 1 0 0 6M 64 3 &s; \
             zeMemAllocHost 1 0 4M 64 &h",
        )?;
        let report = tracer.finish()?;
        for index in [0, 1] {
            device(&report, "intel", index).peak("gpu_allocations").assert_exact(GIB);
        }
        report.tree().peak("gpu_allocations").assert_exact(GIB + 512 * MIB);
        device(&report, "intel", 0).peak("gpu_managed").assert_exact(8 * MIB);
        report.tree().peak("host_pinned").assert_exact(4 * MIB);
        assert_eq!(report.only("failed_allocations")["bytes"], 99 * GIB);
        assert_eq!(report.list("findings")[0]["kind"], "out_of_memory");
        Ok(())
    })
}

fn each_client_of_xe_counts_once() -> Result<()> {
    on_host(|host| {
        add_xe(host, 128, 3)?;
        let neighbour = host.machine.start_ready(&host.machine.script("wait ready"))?;
        host.open(neighbour.pid(), &[(128, &xe_fdinfo(9, "2048 MiB", 0, 0))])?;
        let (tracer, pid) = host.launch("zeInit 0; zeMemAllocDevice 1 0 1G 64 3 &a")?;
        for (busy_cycles, cycles) in [(500, 1000), (1700, 2000)] {
            let busy = xe_fdinfo(1, "1048576 KiB", busy_cycles, cycles);
            host.open(pid, &[(128, &xe_fdinfo(2, "4096", 0, cycles)), (128, &busy), (128, &busy)])?;
            await_polls();
        }
        let report = tracer.finish()?;
        report.tree().peak("gpu_process").assert_bytes(GIB + 4096).assert_quality("sampled");
        let card = device(&report, "intel", 0);
        card.peak("gpu_device").assert_bytes(3 * GIB + 4096).assert_quality("partial");
        assert_eq!(card.json["total_bytes"], VRAM_BYTES);
        assert_eq!(card.json["utilisation"]["max_percent"], 60);
        Ok(())
    })
}

fn an_integrated_gpu_counts_system_memory_and_an_old_i915_gives_the_reason() -> Result<()> {
    on_host(|host| {
        host.add_card(128, "i915", Some("0000:00:02.0"))?;
        let start = "drm-driver:\ti915\ndrm-client-id:\t4\ndrm-pdev:\t0000:00:02.0\ndrm-engine-render:\t0 ns";
        let sizes =
            "drm-total-system0:\t300 MiB\ndrm-resident-system0:\t100 MiB\ndrm-total-stolen-system0:\t0";
        let attach_to = |fdinfo: &str| {
            let mut job = host.machine.start(&host.job())?;
            host.open(call(&mut job, "")?, &[(128, fdinfo)])?;
            host.machine.attach(&[], &job)?.interrupt()
        };
        let report = attach_to(&format!("{start}\n{sizes}"))?;
        report.tree().peak("gpu_process").assert_bytes(300 * MIB);
        let card = device(&report, "intel", 0);
        assert_eq!(card.json["used_bytes"], 100 * MIB);
        assert_eq!(card.json["shares_host_memory"], true);

        let report = attach_to(start)?;
        assert_reason(&report.tree(), "gpu_process", "will not say");
        assert_reason(&device(&report, "intel", 0), "gpu_device", "no usable size");
        Ok(())
    })
}

fn a_discrete_i915_has_a_size_only_in_intels_own_build() -> Result<()> {
    on_host(|host| {
        host.add_card(128, "i915", Some("0000:03:00.0"))?;
        let mut job = host.machine.start(&host.job())?;
        let fdinfo = "drm-client-id:\t4\ndrm-total-local0:\t300 MiB\ndrm-total-system0:\t8 MiB";
        host.open(call(&mut job, "")?, &[(128, fdinfo)])?;
        let report = host.machine.attach(&[], &job)?.interrupt()?;
        report.tree().peak("gpu_process").assert_bytes(300 * MIB);
        assert_reason(&device(&report, "intel", 0), "gpu_device", "size is not published");

        host.set(128, "drm/card1/lmem_total_bytes", VRAM_BYTES)?;
        (0..2).try_for_each(|tile| host.set(128, &format!("drm/card1/gt/gt{tile}/id"), tile))?;
        let report = host.machine.attach(&[], &job)?.interrupt()?;
        assert_eq!(device(&report, "intel", 0).json["total_bytes"], 2 * VRAM_BYTES);
        Ok(())
    })
}

fn one_process_uses_three_vendors() -> Result<()> {
    on_host(|host| {
        host.add_amd(1, 128)?;
        add_xe(host, 129, 3)?;
        // The simulated HIP and Level Zero hand out the same addresses.
        let (mut tracer, pid) = host.launch(
            "cuInit 0; cuDevicePrimaryCtxRetain &context 1; cuCtxSetCurrent context; cuMemAlloc_v2 &n 1G; \
             hipMalloc &a 2G; zeInit 0; zeMemAllocDevice 1 0 4G 64 3 &i",
        )?;
        host.charge(pid, 128, 2 * GIB + MIB)?;
        host.open(pid, &[(129, &xe_fdinfo(1, "4098 MiB", 0, 0))])?;
        await_polls();
        call(&mut tracer.process, "hipFree a; zeMemAllocDevice 1 0 1G 64 3 &j")?;
        let report = tracer.finish()?;
        for (vendor, index, gib) in [("nvidia", 1, 1), ("amd", 0, 2), ("intel", 0, 5)] {
            device(&report, vendor, index).peak("gpu_allocations").assert_exact(gib * GIB);
        }
        for scope in [report.tree(), report.process(pid)] {
            scope.peak("gpu_allocations").assert_exact(7 * GIB);
            scope.peak("gpu_process").assert_bytes(7 * GIB + 3 * MIB + Gpu::CONTEXT_BYTES);
        }
        Ok(())
    })
}
