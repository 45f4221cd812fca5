//! Runs the real gputrace binary on workloads whose true figures are known.

mod allocations;
mod allocators;
mod amd;
mod cgroup;
mod chosen_devices;
mod containers;
mod daemon;
mod daemon_groups;
mod daemon_safety;
mod damage;
mod degraded;
mod devices;
mod dialogue;
mod drm_host;
mod estimate;
mod failures;
mod findings;
mod fixtures;
mod fleet_host;
mod formats;
mod fragmentation;
mod gate;
mod harassment;
mod harness;
mod history;
mod holders;
mod hosts;
mod intel;
mod kernels;
mod launch;
mod launch_signals;
mod libraries;
mod native_stacks;
mod nvml;
mod nvml_versions;
mod output_files;
mod outputs;
mod overlays;
mod packages;
mod page;
mod phases;
mod prometheus;
mod python_stacks;
mod random_calls;
mod random_job;
mod recordings;
mod report;
mod return_probes;
mod safety;
mod scarcity;
mod scratch;
mod shared_pages;
mod simulator;
mod sudo;
mod top;
mod torch;
mod tree;
mod turnover;
mod vendor_calls;
mod verbs;
mod windows;

use std::process::ExitCode;

use libtest_mimic::Arguments;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Tests wait for polls about half of the time, and each may hold gigabytes of memory.
    arguments.test_threads.get_or_insert(3);
    let modules = [
        launch::trials(),
        launch_signals::trials(),
        output_files::trials(),
        simulator::trials(),
        allocations::trials(),
        devices::trials(),
        libraries::trials(),
        tree::trials(),
        kernels::trials(),
        shared_pages::trials(),
        nvml::trials(),
        nvml_versions::trials(),
        chosen_devices::trials(),
        allocators::trials(),
        random_calls::trials(),
        amd::trials(),
        intel::trials(),
        vendor_calls::trials(),
        torch::trials(),
        fragmentation::trials(),
        failures::trials(),
        findings::trials(),
        holders::trials(),
        phases::trials(),
        native_stacks::trials(),
        python_stacks::trials(),
        containers::trials(),
        overlays::trials(),
        return_probes::trials(),
        damage::trials(),
        degraded::trials(),
        outputs::trials(),
        page::trials(),
        recordings::trials(),
        fixtures::trials(),
        windows::trials(),
        gate::trials(),
        hosts::trials(),
        formats::trials(),
        estimate::trials(),
        prometheus::trials(),
        packages::trials(),
        daemon::trials(),
        daemon_groups::trials(),
        daemon_safety::trials(),
        history::trials(),
        top::trials(),
        safety::trials(),
        harassment::trials(),
        scarcity::trials(),
        turnover::trials(),
        sudo::trials(),
    ];
    libtest_mimic::run(&arguments, modules.into_iter().flatten().collect()).exit_code()
}
