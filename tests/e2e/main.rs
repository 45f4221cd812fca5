//! Runs the real gputrace binary on workloads whose true figures are known.

mod allocations;
mod degraded;
mod devices;
mod dialogue;
mod harness;
mod launch;
mod libraries;
mod nvml;
mod outputs;
mod process;
mod report;
mod safety;
mod shared_pages;
mod simulator;
mod sudo;
mod torch;
mod tree;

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
        degraded::trials(),
        outputs::trials(),
        safety::trials(),
        sudo::trials(),
    ];
    libtest_mimic::run(&arguments, modules.into_iter().flatten().collect()).exit_code()
}
