//! The daemon finds every job on its host, and its metrics are right or say that they are not.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB, Torch};

use crate::cgroup::Cgroup;
use crate::fleet_host::{FleetHost, NEEDS};
use crate::harness::{MODES, Machine, Need, torch_trials, trials};

const NOW: &str = "gputrace_gpu_allocations_bytes";
const PEAK: &str = "gputrace_gpu_allocations_peak_bytes";
const WINDOW: &str = "gputrace_gpu_allocations_window_max_bytes";
const CHARGED: &str = "gputrace_gpu_process_bytes";
const RUNNING: &str = "gputrace_workload_running";
const PARTIAL: &str = "gputrace_workload_partial";
const QUALITY: &str = "gputrace_quality_info";
const FAILURES: &str = "gputrace_failed_allocations_total";

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![NEEDS;
        a_spike_is_in_the_peak_and_passes_through_the_window,
        a_running_job_is_found_and_a_strangers_is_not,
        finished_workloads_linger_and_then_go,
        without_probes_only_the_drivers_figures_are_shown,
        a_driver_that_gives_no_figures_leaves_its_series_out,
        a_library_that_cannot_be_probed_takes_its_source_down,
        failed_allocations_are_counted_by_cause,
        a_failure_is_explained_however_rare_the_polls,
    ];
    trials.extend(trials![&[NEEDS, &[Need::MemoryCgroup]].concat(); a_kill_for_host_memory_is_counted]);
    trials.extend(torch_trials![&Torch::versions()[..1], &MODES[..1]; pytorchs_figures_are_exported]);
    trials
}

fn a_spike_is_in_the_peak_and_passes_through_the_window() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&["--window", "3s"])?;
    let script =
        "device 1 alloc other 64M device 0 alloc a 1000001 wait ready alloc b 2G sleep 1 free b wait spiked";
    let (mut job, pid) = host.start_ready(&host.machine.script(script))?;
    let (first, second) = ([("workload", &*pid), ("gpu", "0")], [("uuid", &*Gpu::uuid(1))]);
    let held_bytes = 1_000_001;
    let charged_bytes = Gpu::CONTEXT_BYTES + 1_000_001_u64.next_multiple_of(512);
    daemon.await_value(CHARGED, &first, charged_bytes)?.assert(PEAK, &first, held_bytes);

    job.advance_to("spiked")?;
    let scrape = daemon.await_value(PEAK, &first, held_bytes + 2 * GIB)?;
    scrape.assert(WINDOW, &first, held_bytes + 2 * GIB);
    scrape.assert("gputrace_gpu_process_peak_bytes", &first, charged_bytes + 2 * GIB);
    scrape.assert(PEAK, &second, 64 * MIB);
    scrape.assert(PARTIAL, &[], 0);
    scrape.assert(QUALITY, &[("gpu", "0"), ("metric", "gpu_allocations"), ("quality", "exact")], 1);
    scrape.assert(QUALITY, &[("gpu", "0"), ("metric", "gpu_process"), ("quality", "sampled")], 1);
    scrape.assert("gputrace_torch_allocated_bytes", &[], None);
    scrape.assert("gputrace_device_memory_total_bytes", &second, Gpu::CAPACITY_BYTES);

    let scrape = daemon.await_value(WINDOW, &first, held_bytes)?;
    scrape.assert(NOW, &first, held_bytes);
    scrape.assert(PEAK, &first, held_bytes + 2 * GIB);
    job.finish(0)?;
    daemon.await_value(WINDOW, &first, 0)?.assert(PEAK, &first, held_bytes + 2 * GIB);
    Ok(())
}

fn a_running_job_is_found_and_a_strangers_is_not() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let (mut job, pid) =
        host.start_ready(&host.machine.script("device 0 alloc a 1G wait ready alloc b 2G wait more"))?;
    let daemon = host.daemon(&[])?;
    // It calls the very file that the daemon has probed.
    let elsewhere = Machine::new()?;
    let _stranger = elsewhere.start_ready(&elsewhere.script("device 0 alloc a 8G wait ready"))?;
    let own = [("workload", &*pid)];
    daemon.await_value(CHARGED, &own, GIB + Gpu::CONTEXT_BYTES)?.assert(PEAK, &own, None);
    job.advance_to("more")?;
    let scrape = daemon.await_value(CHARGED, &own, 3 * GIB + Gpu::CONTEXT_BYTES)?;
    scrape.assert(PARTIAL, &[], 1);
    scrape.assert(QUALITY, &[("metric", "gpu_allocations"), ("quality", "partial")], 1);
    scrape.assert("gputrace_traced_processes", &[], 1);
    Ok(())
}

fn finished_workloads_linger_and_then_go() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&["--linger", "4s"])?;
    let idle_series =
        daemon.scrape_until("the devices are read", |it| it.text.contains("ratio{gpu"))?.series.len();
    let mut jobs = Vec::new();
    for size_mib in 1..=10 {
        // None lives long enough to be polled.
        let script = format!("say ready device 0 alloc a {}M", 2 * size_mib);
        jobs.push((host.start_ready(&host.machine.script(&script))?, 2 * size_mib * MIB));
    }
    for ((mut job, pid), bytes) in jobs {
        job.finish(0)?;
        let own = [("workload", &*pid)];
        let scrape = daemon.await_value(RUNNING, &own, 0)?;
        scrape.assert(PEAK, &own, bytes);
        scrape.assert(WINDOW, &own, bytes);
        scrape.assert(NOW, &own, 0);
    }
    let scrape = daemon.scrape_until("all have gone", |it| it.select(RUNNING, &[]).is_empty())?;
    assert_eq!(scrape.series.len(), idle_series, "{scrape}");
    scrape.assert("gputrace_traced_processes", &[], 0);
    Ok(())
}

fn without_probes_only_the_drivers_figures_are_shown() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&["--no-probes"])?;
    let (mut job, pid) = host.start_ready(&host.machine.script("device 0 alloc a 1G wait ready"))?;
    let own = [("workload", &*pid)];
    let scrape = daemon.await_value(CHARGED, &own, GIB + Gpu::CONTEXT_BYTES)?;
    for unknown in [NOW, PEAK, WINDOW, FAILURES, "gputrace_oom_kills_total"] {
        scrape.assert(unknown, &[], None);
    }
    scrape.assert(QUALITY, &[("quality", "exact")], None);
    scrape.assert("gputrace_probed_files", &[], 0);
    job.finish(0)?;
    let scrape = daemon.await_value(RUNNING, &own, 0)?;
    scrape.assert("gputrace_gpu_process_peak_bytes", &own, GIB + Gpu::CONTEXT_BYTES);
    scrape.assert(CHARGED, &own, 0);
    Ok(())
}

fn a_driver_that_gives_no_figures_leaves_its_series_out() -> Result<()> {
    let host = FleetHost::new(Machine::new()?.with("GPUSIM_NVML", "fail-at-init"))?;
    let daemon = host.daemon(&[])?;
    let _job = host.start_ready(&host.machine.script("device 0 uuid 0 alloc a 1G wait ready"))?;
    let scrape = daemon.await_value(NOW, &[], GIB)?;
    scrape.assert(CHARGED, &[], None);
    scrape.assert("gputrace_device_memory_used_bytes", &[], None);
    scrape.assert("gputrace_source_up", &[("source", "nvml")], 0);
    Ok(())
}

fn a_library_that_cannot_be_probed_takes_its_source_down() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let (up, probes) = ("gputrace_source_up", [("source", "allocator_probes")]);
    let (_other, other) = host.start_ready(&host.machine.script("device 1 alloc a 1G wait ready"))?;
    daemon.await_value(PEAK, &[], GIB)?.assert(up, &probes, 1);
    // It has a driver's name, and none of its functions.
    host.machine.copy_in(&host.machine.simulator.library("libnvidia-ml.so.1"), "libcuda.so.0")?;
    let preload = ["env", "LD_PRELOAD=./libcuda.so.0"].map(Into::into).to_vec();
    let (mut job, pid) =
        host.start_ready(&[preload, host.machine.script("device 0 alloc a 1G wait ready")].concat())?;
    let scrape = daemon.await_value(up, &probes, 0)?;
    scrape.assert(PARTIAL, &[("workload", &pid)], 1);
    scrape.assert(FAILURES, &[("workload", &other), ("cause", "capacity")], 0);
    job.finish(0)?;
    daemon.await_value(up, &probes, 1).map(drop)
}

fn failed_allocations_are_counted_by_cause() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let (_holder, holder) = host.start_ready(&host.machine.script("device 0 alloc a 8G wait ready"))?;
    let script = "device 0 wait ready try alloc a 10G wait crowded repeat 2 { try alloc b 80G } wait greedy";
    let (mut job, pid) = host.start_ready(&host.machine.script(script))?;
    let cause = |cause| [("workload", &*pid), ("cause", cause)];
    daemon.await_value(CHARGED, &[("workload", &pid)], Gpu::CONTEXT_BYTES)?.assert(
        FAILURES,
        &cause("neighbour"),
        0,
    );
    job.advance_to("crowded")?;
    daemon.await_value(FAILURES, &cause("neighbour"), 1)?;
    job.advance_to("greedy")?;
    let scrape = daemon.await_value(FAILURES, &cause("capacity"), 2)?;
    assert_eq!(scrape.select(FAILURES, &[]).iter().map(|series| series.value).sum::<f64>(), 3.0, "{scrape}");
    scrape.assert(PEAK, &[("workload", &holder)], 8 * GIB);
    Ok(())
}

fn a_failure_is_explained_however_rare_the_polls() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&["--interval", "5s"])?;
    let _holder = host.start_ready(&host.machine.script("device 0 alloc a 8G wait ready"))?;
    let (mut job, pid) =
        host.start_ready(&host.machine.script("device 0 wait ready try alloc a 10G wait crowded"))?;
    daemon.await_value(CHARGED, &[("workload", &pid)], Gpu::CONTEXT_BYTES)?;
    job.advance_to("crowded")?;
    daemon.await_value(FAILURES, &[("workload", &pid), ("cause", "neighbour")], 1).map(drop)
}

fn a_kill_for_host_memory_is_counted() -> Result<()> {
    let cgroup = Cgroup::new()?;
    cgroup.limit(128 * MIB)?;
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let job = host.inside(&host.machine.script("device 0 alloc a 1G touch b 256M"));
    host.machine.start(&cgroup.confine(job))?.finish(137)?;
    daemon.await_value("gputrace_oom_kills_total", &[], 1)?.assert(PEAK, &[], GIB);
    Ok(())
}

fn pytorchs_figures_are_exported(machine: Machine) -> Result<()> {
    let host = FleetHost::new(machine)?;
    let daemon = host.daemon(&[])?;
    let script = "alloc a 1G wait ready alloc b 2G free b wait spiked overflow 20G wait refused";
    let (mut job, _) = host.start_ready(&host.machine.tensors(script))?;
    daemon.await_value("gputrace_torch_allocated_bytes", &[], GIB)?;
    job.advance_to("spiked")?;
    let scrape = daemon.await_value("gputrace_torch_allocated_peak_bytes", &[], 3 * GIB)?;
    scrape.assert("gputrace_torch_allocated_window_max_bytes", &[], 3 * GIB);
    scrape.assert("gputrace_torch_allocated_bytes", &[], GIB);
    scrape.assert("gputrace_torch_reserved_bytes", &[], 3 * GIB);
    scrape.assert(PEAK, &[], 3 * GIB);
    scrape.assert(PARTIAL, &[], 0);
    job.advance_to("refused")?;
    daemon.await_value(FAILURES, &[("cause", "capacity")], 1)?;
    job.finish(0)?;
    let scrape = daemon.await_value(RUNNING, &[], 0)?;
    scrape.assert(QUALITY, &[("metric", "torch_allocated"), ("quality", "exact")], 1);
    scrape.assert("gputrace_torch_allocated_bytes", &[], 0);
    Ok(())
}
