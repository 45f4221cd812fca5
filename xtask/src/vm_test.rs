//! Runs the main end-to-end tests on Debian's older kernels, each in an emulated guest.

use std::{process::Stdio, thread, time::Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use testbed::{Guest, Simulator, Workloads};

use crate::cargo;

struct Kernel {
    version: &'static str,
    debian_release: &'static str,
    tests: &'static [&'static str],
}

const KERNELS: [Kernel; 3] = [
    Kernel { version: "5.10", debian_release: "bullseye", tests: WITHOUT_PROBES },
    Kernel { version: "6.1", debian_release: "bookworm", tests: WITH_PROBES },
    Kernel { version: "6.12", debian_release: "trixie", tests: WITH_PROBES },
];

/// The test binary takes one name at a time.
const RUN_EACH: &str = r#"for name; do "$0" --color=never --exact "$name"; done"#;

const WITHOUT_PROBES: &[&str] = &["kernels::an_old_kernel_is_sampled_and_named"];

/// One test for each thing that depends on the kernel. Emulation is too slow for them all.
const WITH_PROBES: &[&str] = &[
    "daemon::failed_allocations_are_counted_by_cause",
    "failures::a_kill_for_host_memory",
    "kernels::a_host_peak_just_before_exit",
    "kernels::a_host_peak_just_before_sigkill",
    "kernels::a_spike_of_a_millisecond",
    "kernels::counters_just_before_exit",
    "kernels::counters_just_before_sigkill",
    "kernels::every_program_passes_the_verifier",
    "kernels::pages_that_threads_hold_back_are_within_the_bound",
    "overlays::overlays_of_one_driver_count_once",
    "tree::attaching_finds_existing_and_new_descendants",
    "tree::exec_from_a_thread_is_followed",
    "tree::exit_and_sigkill_free_everything",
    "tree::overlapping_gpu_peaks_are_added",
    "turnover::a_child_that_is_born_into_a_cgroup",
];

#[derive(clap::Args)]
pub struct Options {
    /// Boot only this kernel
    #[arg(long, value_parser = KERNELS.map(|kernel| kernel.version))]
    kernel: Option<String>,
    /// The guest's processors
    #[arg(long, default_value_t = 2)]
    cpus: u32,
    /// Run the end-to-end tests with these full names, in place of the usual ones
    tests: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's programs, so it must be x86-64");
    let gputrace = format!("GPUTRACE_BIN={}", testbed::gputrace_binary()?.display());
    let launcher = &["env", &gputrace, "sh", "-c", RUN_EACH, &build_tests()?].map(String::from);
    // A guest would take minutes to compile these.
    Simulator::build()?;
    Workloads::build()?;

    let chosen = KERNELS.iter().filter(|it| options.kernel.as_ref().is_none_or(|only| only == it.version));
    let failures: Vec<_> = thread::scope(|scope| {
        let start = |kernel| scope.spawn(move || test(kernel, options, launcher));
        let guests: Vec<_> = chosen.map(start).collect();
        let outcomes = guests.into_iter().map(|guest| guest.join().expect("it does not panic"));
        outcomes.filter_map(Result::err).map(|error| format!("{error:#}")).collect()
    });
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

fn test(kernel: &Kernel, options: &Options, launcher: &[String]) -> Result<()> {
    let name = format!("Linux {}", kernel.version);
    let mut guest = Guest::install(kernel.debian_release)?;
    guest.cpus = options.cpus;
    let mut tests = options.tests.clone();
    if tests.is_empty() {
        tests.extend(kernel.tests.iter().map(ToString::to_string));
    }
    let (began, mut passed) = (Instant::now(), 0);
    let show = |line: &str| {
        // A test that is ignored or has been renamed must not pass for one that ran.
        passed += usize::from(line.starts_with("test result: ok. 1 passed;"));
        if !(line.is_empty() || line.starts_with("test result: ") || line == "running 1 test") {
            println!("[{name}, {} s] {line}", began.elapsed().as_secs());
        }
    };
    guest.run(&[launcher, &tests].concat(), show).context(name.clone())?;
    ensure!(passed == tests.len(), "{name}: only {passed} of {} tests ran and passed", tests.len());
    println!("{name}: {passed} passed");
    Ok(())
}

fn build_tests() -> Result<String> {
    let output = cargo()
        .args(["test", "--locked", "--no-run", "--test", "e2e", "--message-format=json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "cannot build the end-to-end tests");
    (String::from_utf8(output.stdout)?.lines())
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == "e2e")
        .find_map(|message| message["executable"].as_str().map(str::to_owned))
        .context("cargo named no test binary")
}
