//! Jobs that return probes are known to break run as they do untraced.

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::MIB;

use crate::harness::{Machine, Need, trials};
use crate::report::Report;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root]; under_a_seccomp_allow_list];
    trials.extend(trials![&[Need::Root, Need::Program("g++")]; with_an_allocator_that_throws]);
    trials.extend(trials![&[Need::Root, Need::Program("go")]; from_go_through_cgo]);
    trials
}

/// Each workload is refused once, and then holds 64 MiB at a time.
fn assert_unharmed(compiler: &[&str], source: &str) -> Result<()> {
    let machine = Machine::new()?;
    let job = vec![machine.compile(compiler, source)?.into()];
    let untraced = machine.start(&job)?.finish(0)?;
    assert_eq!(untraced.stdout, ["refused", "allocated"]);
    let report = machine.trace(&job)?;
    assert_eq!(report.output.stdout, untraced.stdout);
    if !withheld_probes(&report) {
        report.tree().peak("gpu_allocations").assert_exact(64 * MIB);
        assert_eq!(report.only("failed_allocations")["count"], 1);
    }
    Ok(())
}

/// As gputrace must on a kernel where they would kill a filtered process.
fn withheld_probes(report: &Report) -> bool {
    report.tree().peak("gpu_allocations").json["reason"].as_str().is_some_and(|it| it.contains("seccomp"))
}

fn under_a_seccomp_allow_list() -> Result<()> {
    assert_unharmed(&["gcc", "-O2"], "sandboxed.c")
}

fn with_an_allocator_that_throws() -> Result<()> {
    assert_unharmed(&["g++", "-O2"], "throwing.cpp")
}

fn from_go_through_cgo() -> Result<()> {
    assert_unharmed(&["go", "build"], "goroutines.go")
}
