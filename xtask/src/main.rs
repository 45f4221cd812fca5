//! Development commands. Each does its own set-up on a fresh machine.

mod bench;
mod demo;
mod ebpf;
mod gpu_check;
mod host;
mod package;
mod test;
mod vm_test;

use std::{
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development commands for gputrace")]
enum Task {
    /// Trace a small training run: on the GPU if there is one, else on a simulated one
    Demo(demo::Options),
    /// Run every test, the eBPF ones included
    Test(test::Options),
    /// Run the main end-to-end tests on older kernels, under QEMU
    VmTest(vm_test::Options),
    /// Measure gputrace against its speed targets
    Bench(bench::Options),
    /// Pack the checks that need a real GPU, and run them if there is one
    GpuCheck(gpu_check::Options),
    /// Make a tarball and a .deb in target/package
    Package,
    /// Rebuild the committed eBPF objects from source
    BuildEbpf(ebpf::Options),
}

fn main() -> ExitCode {
    for name in host::SUDO_VARIABLES {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::remove_var(name) };
    }
    let outcome = match Task::parse() {
        Task::Demo(options) => demo::run(&options),
        // The totals are its last line, so it adds no message of its own.
        Task::Test(options) => match test::run(&options) {
            Ok(exit_code) => return exit_code,
            Err(error) => Err(error),
        },
        Task::VmTest(options) => vm_test::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::GpuCheck(options) => gpu_check::run(&options),
        Task::Package => package::run(),
        Task::BuildEbpf(options) => ebpf::run(&options),
    };
    if let Err(error) = outcome {
        eprintln!("xtask: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(repository());
    cargo
}

/// Runs a command on our own streams, and fails if it does.
fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

/// For the commands that need only one PyTorch.
fn torch_version() -> Result<String> {
    testbed::Torch::versions().into_iter().next().context("GPUTRACE_TORCH_VERSIONS is empty")
}
