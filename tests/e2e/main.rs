//! Runs the real gputrace binary on workloads whose true figures are known.

mod allocations;
mod cgroup;
mod degraded;
mod devices;
mod dialogue;
mod estimate;
mod failures;
mod findings;
mod fixtures;
mod formats;
mod fragmentation;
mod gate;
mod harness;
mod holders;
mod hosts;
mod launch;
mod libraries;
mod native_stacks;
mod nvml;
mod outputs;
mod page;
mod phases;
mod process;
mod python_stacks;
mod recordings;
mod report;
mod safety;
mod shared_pages;
mod simulator;
mod sudo;
mod torch;
mod tree;
mod verbs;
mod windows;

use std::process::ExitCode;

use libtest_mimic::Arguments;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Tests hold gigabytes of memory and wait for polls, so more at once only adds noise.
    arguments.test_threads.get_or_insert(2);
    let modules = [
        launch::trials(),
        simulator::trials(),
        allocations::trials(),
        devices::trials(),
        libraries::trials(),
        tree::trials(),
        shared_pages::trials(),
        nvml::trials(),
        torch::trials(),
        fragmentation::trials(),
        failures::trials(),
        findings::trials(),
        holders::trials(),
        phases::trials(),
        native_stacks::trials(),
        python_stacks::trials(),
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
        safety::trials(),
        sudo::trials(),
    ];
    libtest_mimic::run(&arguments, modules.into_iter().flatten().collect()).exit_code()
}
