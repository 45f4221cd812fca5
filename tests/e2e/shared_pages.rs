//! Pages that forked workers share are counted once in PSS, and not at all in USS.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::MIB;

use crate::harness::{Machine, Need, trials};
use crate::report::Report;

/// Covers the five processes' code and stacks.
const MARGIN_BYTES: u64 = 10 * MIB;
/// A sweep of these processes takes about 8 ms, so one is due every 1.6 s.
const SWEEPS: Duration = Duration::from_secs(5);

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root]; idle_workers_add_nothing, pages_that_workers_rewrite_are_added]
}

/// Traces a parent with 256 MiB and four workers, from before the fork until they have settled.
fn trace_workers(work: &str) -> Result<Report> {
    let machine = Machine::new()?;
    let mut job = machine.start_ready(&machine.script(&format!(
        "wait ready touch a 256M repeat 4 {{ fork {{ {work} meet sleep 60000 }} meet }} wait forked"
    )))?;
    let tracer = machine.attach(&[], &job)?;
    job.advance_to("forked")?;
    thread::sleep(SWEEPS);
    let report = tracer.interrupt()?;
    report.tree().peak("host_rss").assert_near(5 * 256 * MIB, MARGIN_BYTES);
    Ok(report)
}

fn idle_workers_add_nothing() -> Result<()> {
    let report = trace_workers("")?;
    (report.tree().peak("host_pss")).assert_near(256 * MIB, MARGIN_BYTES).assert_quality("sampled");
    let private_bytes = report.tree().json["last"]["host_uss"].as_u64();
    assert!(private_bytes.is_some_and(|it| it < MARGIN_BYTES), "{private_bytes:?}");

    let summary = report.output.to_string().to_uppercase();
    let position = |metric| summary.find(metric).unwrap_or(usize::MAX);
    assert!(position("PSS") < position("RSS"), "{}", report.output);
    Ok(())
}

fn pages_that_workers_rewrite_are_added() -> Result<()> {
    let report = trace_workers("rewrite a 32M")?;
    let tree = report.tree();
    tree.peak("host_pss").assert_near((256 + 4 * 32) * MIB, MARGIN_BYTES);
    // The originals of the rewritten pages are now the parent's alone.
    let private_bytes = tree.json["last"]["host_uss"].as_u64();
    let is_right = |bytes: u64| bytes.abs_diff(5 * 32 * MIB) < MARGIN_BYTES;
    assert!(private_bytes.is_some_and(is_right), "{private_bytes:?}");
    Ok(())
}
