//! The daemon's history is whole, bounded and private, and `gputrace report` opens it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB, Process, eventually};

use crate::fleet_host::{Daemon, FleetHost, NEEDS};
use crate::harness::{Job, Machine, Need, gputrace_path, trials};
use crate::report::Report;
use crate::turnover::{shell, with_stopped};

const HISTORY: &str = "/var/lib/gputrace";
const CHARGED: &str = "gputrace_gpu_process_bytes";

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![NEEDS;
        a_failed_job_leaves_a_summary_and_a_recording,
        jobs_that_have_one_pid_in_turn_have_a_summary_each,
        the_oldest_files_make_room,
        a_restart_after_sigkill_loses_no_job_and_no_file,
        a_stopped_daemon_summarises_running_jobs_as_partial,
        a_job_that_ends_unseen_may_have_used_pytorch,
        two_daemons_cannot_share_a_history,
    ];
    trials.extend(trials![&[NEEDS, &[Need::Program("setpriv")]].concat(); only_the_owner_opens_a_job]);
    trials
}

/// Oldest first.
fn files(host: &FleetHost) -> Result<Vec<String>> {
    let names = fs::read_dir(host.path(HISTORY))?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

fn await_file(host: &FleetHost, pid: &str, extension: &str) -> Result<()> {
    let is_it = |name: &String| name.contains(&format!("_{pid}_")) && name.ends_with(extension);
    eventually(&format!("{pid} has a {extension} file"), || Ok(files(host)?.iter().any(is_it).then_some(())))
}

fn as_user(uid: u32, job: Job) -> Job {
    let words = format!("setpriv --reuid={uid} --regid={uid} --clear-groups");
    words.split(' ').map(Into::into).chain(job).collect()
}

fn ask(host: &FleetHost, user: Option<u32>, options: &[&str]) -> Result<Process> {
    let mut job: Job = vec![gputrace_path()?.into(), "report".into(), "--format".into(), "json".into()];
    job.extend(options.iter().map(Into::into));
    let Some(uid) = user else { return host.start(&job) };
    job[0] = host.machine.copy_in(job[0].as_ref(), "gputrace")?.into();
    host.start(&as_user(uid, job))
}

fn open(host: &FleetHost, user: Option<u32>, options: &[&str]) -> Result<Report> {
    let output = ask(host, user, options)?.finish(0)?;
    Report::parse(&output.stdout.join("\n"), output)
}

fn assert_refused(mut process: Process, phrase: &str) -> Result<()> {
    let output = process.finish(125)?;
    assert!(output.to_string().contains(phrase), "no {phrase:?} in:\n{output}");
    Ok(())
}

/// Runs a job that holds this much until the driver has listed it, and returns its pid once it is kept.
fn keep(host: &FleetHost, daemon: &Daemon, user: u32, bytes: u64) -> Result<String> {
    let job = host.machine.script(&format!("device 0 alloc a {bytes} wait ready"));
    let (mut job, pid) = host.start_ready(&if user == 0 { job } else { as_user(user, job) })?;
    daemon.await_value(CHARGED, &[("workload", &pid)], bytes + Gpu::CONTEXT_BYTES)?;
    job.finish(0)?;
    await_file(host, &pid, ".json")?;
    Ok(pid)
}

fn a_failed_job_leaves_a_summary_and_a_recording() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let script = "device 0 alloc a 10G wait ready alloc b 2G free b try alloc c 8G wait refused";
    let (mut job, pid) = host.start_ready(&host.machine.script(script))?;
    daemon.await_value(CHARGED, &[], 10 * GIB + Gpu::CONTEXT_BYTES)?;
    job.advance_to("refused")?;
    await_file(&host, &pid, ".gputrace")?;
    let recording = open(&host, None, &["--job", &pid, "--oom"])?;
    assert_refused(ask(&host, None, &["--job", &pid])?, "has no summary")?;
    job.finish(0)?;
    await_file(&host, &pid, ".json")?;
    for report in [recording, open(&host, None, &["--job", &pid, "--history", HISTORY])?] {
        report.device(0).peak("gpu_allocations").assert_exact(12 * GIB);
        report.tree().peak("gpu_process").assert_bytes(12 * GIB + Gpu::CONTEXT_BYTES);
        assert_eq!(report.json["attached"], false);
        let failed = report.only("failed_allocations");
        assert!(failed["bytes"] == 8 * GIB && failed["cause"] == "capacity", "{failed}");
    }
    Ok(())
}

fn jobs_that_have_one_pid_in_turn_have_a_summary_each() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let script = r#"for size in 2G 1G; do
        echo 999 >/proc/sys/kernel/ns_last_pid; "$1" device 0 alloc a $size sleep 100
    done"#;
    host.start(&shell(script, vec![host.machine.workloads.scripted.clone().into()]))?.finish(0)?;
    daemon.await_value("gputrace_traced_processes", &[], 0)?;
    host.stop(daemon, "TERM", 0)?;
    let names = files(&host)?;
    assert_eq!(names.len(), 2, "{names:?}");
    for (name, bytes) in names.iter().zip([2 * GIB, GIB]) {
        open(&host, None, &[&format!("{HISTORY}/{name}")])?
            .tree()
            .peak("gpu_allocations")
            .assert_exact(bytes);
    }
    Ok(())
}

fn the_oldest_files_make_room() -> Result<()> {
    const LIMIT_BYTES: u64 = 64 << 10;
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&["--history-size", "64KiB"])?;
    let notes = host.path(HISTORY).join("notes.json");
    fs::write(&notes, "")?;
    let first = keep(&host, &daemon, 0, GIB)?;
    for _ in 0..20 {
        host.start(&host.machine.script("device 0 alloc a 2M"))?.finish(0)?;
    }
    let last = keep(&host, &daemon, 0, 2 * GIB)?;
    let stored = |name: &String| Ok(fs::metadata(host.path(HISTORY).join(name))?.blocks() * 512);
    let stored_bytes = files(&host)?.iter().map(stored).sum::<Result<u64>>()?;
    assert!((LIMIT_BYTES / 2..=LIMIT_BYTES).contains(&stored_bytes), "{stored_bytes} bytes");
    daemon.await_value("gputrace_history_bytes", &[], stored_bytes)?;
    open(&host, None, &["--job", &last])?.tree().peak("gpu_allocations").assert_exact(2 * GIB);
    assert!(notes.exists(), "a file that is not the daemon's was removed");
    assert_refused(ask(&host, None, &["--job", &first])?, "has no summary")
}

fn only_the_owner_opens_a_job() -> Result<()> {
    let (owner, other) = (60_001, 60_002);
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let pid = keep(&host, &daemon, owner, GIB)?;
    daemon.scrape()?.assert("gputrace_gpu_allocations_peak_bytes", &[("user", "60001")], GIB);
    for user in [Some(owner), None] {
        open(&host, user, &["--job", &pid])?.tree().peak("gpu_allocations").assert_exact(GIB);
    }
    assert_refused(ask(&host, Some(other), &["--job", &pid])?, "another user's")?;
    let file = format!("{HISTORY}/{}", files(&host)?[0]);
    assert_refused(ask(&host, Some(other), &[&file])?, "Permission denied")
}

fn a_restart_after_sigkill_loses_no_job_and_no_file() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let script = "device 1 alloc a 1G wait ready alloc b 2G wait untraced alloc c 4G free c";
    let (mut job, pid) = host.start_ready(&host.machine.script(script))?;
    let earlier = keep(&host, &daemon, 0, 64 * MIB)?;
    host.stop(daemon, "KILL", 137)?;
    // As a daemon leaves it that is killed while it writes.
    fs::write(host.path(HISTORY).join(".draft"), "{")?;
    job.advance_to("untraced")?;

    let daemon = host.daemon(&[])?;
    let scrape = daemon.await_value(CHARGED, &[("workload", &pid)], 3 * GIB + Gpu::CONTEXT_BYTES)?;
    scrape.assert("gputrace_workload_partial", &[], 1);
    job.send("")?;
    job.finish(0)?;
    await_file(&host, &pid, ".json")?;
    let report = open(&host, None, &["--job", &pid])?;
    report.tree().peak("gpu_process").assert_bytes(7 * GIB + Gpu::CONTEXT_BYTES);
    report.tree().peak("gpu_allocations").assert_quality("partial");
    assert_eq!(report.json["attached"], true);
    open(&host, None, &["--job", &earlier])?.tree().peak("gpu_allocations").assert_exact(64 * MIB);
    assert_eq!(files(&host)?.len(), 2);
    Ok(())
}

fn a_stopped_daemon_summarises_running_jobs_as_partial() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let (_job, pid) = host.start_ready(&host.machine.script("device 0 alloc a 1G wait ready"))?;
    daemon.await_value(CHARGED, &[], GIB + Gpu::CONTEXT_BYTES)?;
    host.stop(daemon, "TERM", 0)?;
    let report = open(&host, None, &["--job", &pid])?;
    report.tree().peak("gpu_allocations").assert_bytes(GIB).assert_quality("partial");
    Ok(())
}

fn a_job_that_ends_unseen_may_have_used_pytorch() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let job =
        shell(&with_stopped(&daemon.pid, r#""$@""#), host.machine.script("say ready device 0 alloc a 1G"));
    let (mut job, pid) = host.start_ready(&job)?;
    job.finish(0)?;
    await_file(&host, &pid, ".json")?;
    let report = open(&host, None, &["--job", &pid])?;
    report.tree().peak("gpu_allocations").assert_right_or_partial(GIB);
    let tensors = report.tree().peak("torch_allocated");
    assert_eq!(tensors.json["reason"], "a process ended before its libraries could be seen");
    Ok(())
}

fn two_daemons_cannot_share_a_history() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let _first = host.daemon(&["--no-probes"])?;
    let refusal = host.daemon(&["--no-probes"]).err().map(|error| format!("{error:#}"));
    assert!(refusal.as_ref().is_some_and(|it| it.contains("another gputrace daemon")), "{refusal:?}");
    Ok(())
}
