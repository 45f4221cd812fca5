//! Jobs in cgroups and namespaces, gputrace inside a container, and two gputraces on one job.

use std::fs;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use serde_json::Value;
use testbed::{GIB, Gpu, MIB, Process};

use crate::cgroup::Cgroup;
use crate::harness::{Job, Machine, Need, POLLS_MS, await_polls, trials};
use crate::report::{Report, assert_mentions};

pub const CONTAINER: [&str; 5] = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];
const LIMIT_BYTES: u64 = 512 * MIB;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[]; a_path_that_is_no_cgroup_is_refused];
    trials.extend(trials![&[Need::Root, Need::MemoryCgroup];
        a_memory_cgroup_is_followed,
        a_cgroup_is_followed_without_probes,
        the_cgroups_own_figures_are_shown,
        page_cache_is_shown_apart,
        a_removed_cgroup_keeps_its_last_figures,
        an_empty_cgroup_is_refused,
    ]);
    trials.extend(trials![&[Need::Root, Need::UnifiedCgroup]; a_cgroup_of_version_2_is_followed]);
    trials.extend(trials![&[Need::Root, Need::Program("unshare")];
        attaching_reaches_into_other_namespaces,
        gputrace_runs_inside_a_container,
        another_namespaces_procfs_is_refused,
    ]);
    trials.extend(trials![&[Need::Root]; two_tracers_on_one_job_agree]);
    trials
}

/// Three unrelated processes: one in the cgroup, one beneath it, and one that is moved in later.
/// Tracing must end by itself once the last of them has.
fn follow(outer: &Cgroup, options: &[&str]) -> Result<Report> {
    let machine = Machine::new()?;
    let (inner, sibling) = (outer.child()?, outer.child()?);
    let job = |size: &str| machine.script(&format!("wait ready device 0 alloc a {size} wait held"));
    let mut first = machine.start_ready(&outer.confine(job("1G")))?;
    let mut nested = machine.start_ready(&inner.confine(job("2G")))?;
    let mut late = machine.start_ready(&job("4G"))?;
    let mut stranger = machine.start_ready(&job("512M"))?;

    let tracer = machine.attach_by(&[options, &["--cgroup", outer.path()]].concat())?;
    sibling.admit(late.pid())?;
    await_polls();
    for process in [&mut first, &mut nested, &mut late, &mut stranger] {
        process.advance_to("held")?;
    }
    await_polls();
    for process in [&mut first, &mut nested, &mut late] {
        process.finish(0)?;
    }
    let report = tracer.finish()?;
    report.tree().peak("gpu_process").assert_bytes(7 * GIB + 3 * Gpu::CONTEXT_BYTES);
    report.process(late.pid()).peak("gpu_process").assert_bytes(4 * GIB + Gpu::CONTEXT_BYTES);
    assert_eq!(report.list("processes").len(), 3);
    assert_eq!(report.json["tree"]["pid"], Value::Null);
    assert_eq!(report.json["cgroup"]["path"], outer.path());
    assert_mentions(&report.output, &[&format!("cgroup {} was traced", outer.path())]);
    Ok(report)
}

fn a_memory_cgroup_is_followed() -> Result<()> {
    follow(&Cgroup::new()?, &[])?.tree().peak("gpu_allocations").assert_exact(7 * GIB);
    Ok(())
}

fn a_cgroup_of_version_2_is_followed() -> Result<()> {
    follow(&Cgroup::unified()?, &[])?.tree().peak("gpu_allocations").assert_exact(7 * GIB);
    Ok(())
}

fn a_cgroup_is_followed_without_probes() -> Result<()> {
    follow(&Cgroup::new()?, &["--no-probes"]).map(drop)
}

/// Names the cgroup as `/proc/PID/cgroup` does.
fn trace_limited(machine: &Machine, cgroup: &Cgroup, job: Job) -> Result<Report> {
    cgroup.limit(LIMIT_BYTES)?;
    let mut job = machine.start_ready(&cgroup.confine(job))?;
    let memberships = fs::read_to_string(format!("/proc/{}/cgroup", job.pid()))?;
    let path = memberships
        .lines()
        .filter_map(|line| line.rsplit(':').next())
        .find(|it| it.contains("gputrace-test-"));
    let tracer = machine.attach_by(&["--cgroup", path.context("the job is in no test cgroup")?])?;
    job.send("")?;
    job.finish(0)?;
    tracer.finish()
}

fn the_cgroups_own_figures_are_shown() -> Result<()> {
    let (machine, cgroup) = (Machine::new()?, Cgroup::new()?);
    let report = trace_limited(&machine, &cgroup, machine.script("wait ready touch a 200M free a"))?;
    assert_eq!(report.json["cgroup"]["peak_bytes"].as_u64(), cgroup.peak_bytes());
    assert_eq!(report.json["cgroup"]["limit_bytes"], LIMIT_BYTES);
    report.tree().peak("host_rss").assert_near(200 * MIB, 4 * MIB);
    assert_mentions(&report.output, &["with a limit of 512"]);
    if let Some(bytes) = cgroup.peak_bytes() {
        assert_mentions(&report.output, &[&format!("{:.1} MiB at its own peak", bytes as f64 / MIB as f64)]);
    }
    Ok(())
}

fn page_cache_is_shown_apart() -> Result<()> {
    let (machine, cgroup) = (Machine::new()?, Cgroup::new()?);
    // On tmpfs, since the kernel may drop a disk file's pages at any moment.
    let file = tempfile::NamedTempFile::new_in("/dev/shm")?;
    let script = format!("echo ready; read _; dd if=/dev/zero of={} bs=1M count=48", file.path().display());
    let report = trace_limited(&machine, &cgroup, ["sh", "-c", &script].map(Into::into).into())?;
    report.tree().peak("host_rss").assert_near(5 * MIB, 4 * MIB);
    let cache_bytes = report.json["cgroup"]["page_cache_bytes"].as_u64().unwrap_or(0);
    assert!(cache_bytes.abs_diff(48 * MIB) < 8 * MIB, "{}", report.json["cgroup"]);
    assert_mentions(&report.output, &["is page cache"]);
    Ok(())
}

/// A container's runtime removes the cgroup as soon as it is empty.
fn a_removed_cgroup_keeps_its_last_figures() -> Result<()> {
    let (machine, cgroup) = (Machine::new()?, Cgroup::new()?);
    cgroup.limit(LIMIT_BYTES)?;
    let mut job = machine.start_ready(&cgroup.confine(machine.script("touch a 64M free a wait ready")))?;
    let tracer = machine.attach_by(&["--cgroup", cgroup.path()])?;
    await_polls();
    let peak_bytes = cgroup.peak_bytes();
    job.finish(0)?;
    drop(cgroup);
    let report = tracer.finish()?;
    assert_eq!(report.json["cgroup"]["peak_bytes"].as_u64(), peak_bytes);
    assert_eq!(report.json["cgroup"]["limit_bytes"], LIMIT_BYTES);
    Ok(())
}

fn assert_refused(path: &str, phrase: &str) -> Result<()> {
    assert_mentions(
        Process::spawn(Machine::new()?.gputrace()?.args(["--cgroup", path]))?.finish(125)?,
        &[phrase],
    );
    Ok(())
}

fn a_path_that_is_no_cgroup_is_refused() -> Result<()> {
    assert_refused("/no/such/cgroup", "/no/such/cgroup is not a cgroup")
}

fn an_empty_cgroup_is_refused() -> Result<()> {
    assert_refused(Cgroup::new()?.path(), "has no process")
}

/// The driver is on a filesystem that only the container has.
fn attaching_reaches_into_other_namespaces() -> Result<()> {
    let machine = Machine::new()?;
    let setup = r#"mkdir own && mount -t tmpfs own own && cp "$0" own/ && exec "$@""#;
    let mut words: Job = CONTAINER.iter().chain(&["sh", "-c", setup]).map(Into::into).collect();
    words.push(machine.simulator.library("libcuda.so.1").into());
    words.extend(machine.script(
        "driver own/libcuda.so.1 device 0 wait ready alloc a 1G fork { exec { device 0 alloc a 2G wait held } } join",
    ));
    let mut job = machine.start(&words)?;
    assert_eq!(job.expect("ready")?, "1");
    let pid = fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.pid()))?.trim().to_owned();
    let tracer = machine.attach_by(&["--pid", &pid])?;
    job.advance_to("held")?;
    await_polls();
    job.finish(0)?;
    let report = tracer.finish()?;
    report.process(pid.parse()?).peak("gpu_allocations").assert_bytes(GIB);
    report.tree().peak("gpu_allocations").assert_bytes(3 * GIB);
    report.tree().peak("gpu_process").assert_bytes(3 * GIB + 2 * Gpu::CONTEXT_BYTES);
    Ok(())
}

fn gputrace_runs_inside_a_container() -> Result<()> {
    let machine = Machine::new()?;
    let script =
        format!("fork {{ say child device 0 alloc a 1G touch b 128M sleep {POLLS_MS} rss }} join rss");
    let report = machine.launch_behind(&CONTAINER, &[], &machine.script(&script))?.finish()?;
    report.tree().peak("host_rss").assert_near(report.output.numbers("rss").iter().sum(), 4 * MIB);
    let child = report.process(report.output.numbers("child")[0]);
    child.peak("gpu_allocations").assert_exact(GIB);
    child.peak("gpu_process").assert_bytes(GIB + Gpu::CONTEXT_BYTES);
    Ok(())
}

fn another_namespaces_procfs_is_refused() -> Result<()> {
    let machine = Machine::new()?;
    let mut tracer = machine.launch_behind(&CONTAINER[..4], &[], &machine.script("say started"))?;
    let output = tracer.process.finish(125)?;
    assert!(output.stdout.is_empty(), "{output}");
    assert_mentions(output, &["--mount-proc"]);
    Ok(())
}

/// The second leaves first, and must take only its own probes with it.
fn two_tracers_on_one_job_agree() -> Result<()> {
    let machine = Machine::new()?;
    let script = "wait ready device 0 repeat 100 { alloc a 1G free a } wait half alloc a 2G wait done";
    let mut first = machine.launch(&[], &machine.script(script))?;
    let pid = first.process.expect("ready")?;
    let second = machine.attach_by(&["--pid", &pid])?;
    first.process.advance_to("half")?;
    second.interrupt()?.tree().peak("gpu_allocations").assert_exact(GIB);
    first.process.advance_to("done")?;
    first.finish()?.tree().peak("gpu_allocations").assert_exact(2 * GIB);
    Ok(())
}
