//! Runs the real gputrace binary on workloads whose true figures are known.

mod dialogue;
mod harness;
mod launch;
mod process;
mod report;
mod simulator;
mod sudo;

use std::process::ExitCode;

use libtest_mimic::Arguments;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Tests hold gigabytes of memory and wait for polls, so more at once only adds noise.
    arguments.test_threads.get_or_insert(2);
    let modules = [launch::trials(), simulator::trials(), sudo::trials()];
    libtest_mimic::run(&arguments, modules.into_iter().flatten().collect()).exit_code()
}
