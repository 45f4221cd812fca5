//! Processes, pids and libraries come and go faster than gputrace can look, even while it is stopped.

use anyhow::Result;
use libtest_mimic::Trial;
use rustix::process::Signal;
use testbed::{GIB, MIB, Torch, eventually};

use crate::cgroup::Cgroup;
use crate::containers::CONTAINER;
use crate::harness::{Job, MODES, Machine, Need, Tracer, await_polls, torch_trials, trials};
use crate::report::Report;
use crate::safety::is_patched;

/// Runs the job once the kernel's buffer of loaded libraries is full, so that its own go unheard. On one
/// CPU, since each has a buffer.
const AFTER_A_STORM: &str =
    r#"taskset -pc "$(cut -d' ' -f39 /proc/$$/stat)" $$; for _ in $(seq 100); do env true; done; "$@""#;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root];
        a_storm_of_execs,
        a_driver_that_is_hidden_by_a_storm,
        a_driver_that_is_unloaded_and_loaded_again,
    ];
    trials.extend(trials![&[Need::Root, Need::Program("unshare")]; a_pid_is_used_three_times]);
    trials.extend(trials![&[Need::Root, Need::MemoryCgroup];
        a_brief_visit_to_a_cgroup,
        a_visitor_that_brings_memory,
    ]);
    trials.extend(trials![&[Need::Root, Need::UnifiedCgroup]; a_child_that_is_born_into_a_cgroup]);
    trials.extend(torch_trials![&Torch::versions()[..1], &MODES[..1]; a_pytorch_that_ends_unseen]);
    trials
}

/// A shell script, whose arguments are a job.
pub fn shell(script: &str, job: Job) -> Job {
    ["sh", "-c", script, "sh"].map(Into::into).into_iter().chain(job).collect()
}

/// Whatever `work` waits for has shown that it does not wait for gputrace.
fn while_stopped(tracer: &mut Tracer, work: impl FnOnce(&mut Tracer) -> Result<()>) -> Result<()> {
    tracer.process.signal(Signal::STOP)?;
    let status = format!("/proc/{}/status", tracer.process.pid());
    eventually("gputrace stops", || {
        Ok(std::fs::read_to_string(&status)?.contains("(stopped)").then_some(()))
    })?;
    work(tracer)?;
    tracer.process.signal(Signal::CONT)
}

/// A script that runs `script` while every thread of that process is stopped.
pub fn with_stopped(pid: &str, script: &str) -> String {
    let await_stop = format!("while grep -L stopped /proc/{pid}/task/*/status | grep -q .; do :; done");
    format!("kill -STOP {pid}; {await_stop}; {script}; kill -CONT {pid}")
}

/// Runs the script from start to end while gputrace is stopped, and then begins the sequel.
fn run_unwatched(machine: &Machine, script: &str, job: Job, sequel: &str) -> Result<Tracer> {
    let script = format!("set -e; echo ready; read _; {script}; echo done; {sequel}");
    let mut tracer = machine.launch(&[], &shell(&script, job))?;
    tracer.process.expect("ready")?;
    while_stopped(&mut tracer, |tracer| tracer.process.advance_to("done"))?;
    Ok(tracer)
}

/// Its driver starts at once, so its processes can be brief.
fn quick_machine() -> Result<Machine> {
    Ok(Machine::new()?.with("GPUSIM_INIT_MS", "0"))
}

/// While gputrace is stopped, other tests may fill the buffer of loaded libraries, which it must admit.
#[track_caller]
fn assert_all_counted(report: &Report, bytes: u64) {
    let peak = report.tree().peak("gpu_allocations");
    let fell_behind = peak.json["reason"].as_str().is_some_and(|reason| reason.contains("fell behind"));
    peak.assert_bytes(bytes).assert_quality(if fell_behind { "partial" } else { "exact" });
}

/// Two processes at once exec 200 times each, and every program takes memory that it never frees.
fn a_storm_of_execs() -> Result<()> {
    let machine = quick_machine()?;
    let chain = (0..200)
        .fold("device 0 alloc a 1G".to_owned(), |rest, _| format!("device 0 alloc a 2M exec {{ {rest} }}"));
    let script = format!("repeat 2 {{ fork {{ {chain} }} }} join");
    let report = machine.trace(&machine.script(&script))?;
    let children: Vec<_> = report.list("processes").iter().skip(1).collect();
    assert_eq!(children.len(), 2);
    for child in children {
        report.scope("a child".into(), Some(child)).peak("gpu_allocations").assert_exact(GIB);
    }
    report.tree().assert_last("gpu_allocations", 0);
    Ok(())
}

fn a_driver_that_is_hidden_by_a_storm() -> Result<()> {
    let machine = Machine::new()?;
    machine.copy_in(&machine.simulator.library("libcuda.so.1"), "libvendored.so")?;
    let job = machine.script("driver ./libvendored.so device 0 alloc a 1G");
    run_unwatched(&machine, AFTER_A_STORM, job, "")?
        .finish()?
        .tree()
        .peak("gpu_allocations")
        .assert_right_or_partial(GIB);
    Ok(())
}

/// A smaller PyTorch that is seen must not pass for the tree's peak.
fn a_pytorch_that_ends_unseen(machine: Machine) -> Result<()> {
    let smaller = machine.workloads.counters.to_string_lossy();
    // This storm still writes to the buffer as gputrace empties it.
    let unabated = format!("{AFTER_A_STORM}; (for _ in $(seq 200); do env true; done &)");
    for script in [r#""$@""#, AFTER_A_STORM, &unabated] {
        let mut tracer = run_unwatched(&machine, script, machine.tensors("alloc a 1G exit"), &smaller)?;
        tracer.process.expect("ready")?;
        await_polls();
        let report = tracer.finish()?;
        let tensors = report.tree().peak("torch_allocated");
        // The smaller one starts no driver, so it has no second chance to be seen.
        if tensors.bytes().is_some() {
            tensors.assert_right_or_partial(GIB);
        } else {
            tensors.assert_unavailable();
        }
    }
    Ok(())
}

/// The same file twice, then a copy, and then the first again.
fn a_driver_that_is_unloaded_and_loaded_again() -> Result<()> {
    let machine = Machine::new()?;
    let driver = machine.simulator.library("libcuda.so.1");
    let copy = machine.copy_in(&driver, "libvendored.so")?;
    let program = machine.compile(&["gcc", "-O2"], "reloading.c")?;
    let job: Job = [&program, &driver, &driver, &copy, &driver].map(Into::into).into();
    let mut tracer = machine.launch(&[], &job)?;
    tracer.process.expect("loaded")?;
    tracer.process.advance_to("loaded")?;
    tracer.process.advance_to("loaded")?;
    let children = format!("/proc/{0}/task/{0}/children", tracer.process.pid());
    let pid = std::fs::read_to_string(children)?.split_whitespace().last().unwrap_or_default().parse()?;
    eventually("the copy is probed", || Ok(is_patched(pid, &copy.canonicalize()?)?.then_some(())))?;
    let report = tracer.finish()?;
    report.tree().peak("gpu_allocations").assert_exact(4 * 64 * MIB);
    report.tree().assert_last("gpu_allocations", 0);
    Ok(())
}

/// By two processes of the job, and then by a stranger. gputrace is stopped meanwhile, so it starts
/// no thread that could take the pid, and hears of all three at once.
fn a_pid_is_used_three_times() -> Result<()> {
    const AS_PID_1000: &str = "echo 999 >/proc/sys/kernel/ns_last_pid;";
    let machine = quick_machine()?;
    let hold = |size| {
        format!("{AS_PID_1000} {} say pid device 0 alloc a {size}", machine.workloads.scripted.display())
    };
    let stranger = format!(r#"mkfifo go back; (read _ <go; {}; echo >back) & "$@""#, hold("4G"));
    let wrapper = [&CONTAINER[..], &["sh", "-c", &stranger, "sh"]].concat();
    let script = with_stopped("$PPID", &format!("{}; {}; echo >go; read _ <back", hold("2G"), hold("1G")));
    let report = machine.launch_behind(&wrapper, &[], &shell(&script, Job::new()))?.finish()?;
    assert_eq!(report.output.numbers("pid"), [1000; 3]);
    assert_all_counted(&report, 2 * GIB);
    let holders = report.list("processes").iter().filter(|process| process["pid"] == 1000);
    let peaks_bytes: Vec<_> = holders.map(|process| &process["peak"]["gpu_allocations"]["bytes"]).collect();
    assert_eq!(peaks_bytes, [2 * GIB, GIB]);
    Ok(())
}

/// Traces a cgroup with one idle process in it, and is stopped while `visit` runs.
fn trace_visit(machine: &Machine, cgroup: &Cgroup, visit: impl FnOnce() -> Result<()>) -> Result<Report> {
    let mut resident = machine.start_ready(&cgroup.confine(machine.script("wait ready")))?;
    let mut tracer = machine.attach_by(&["--cgroup", cgroup.path()])?;
    while_stopped(&mut tracer, |_| visit())?;
    resident.finish(0)?;
    tracer.finish()
}

fn a_brief_visit_to_a_cgroup() -> Result<()> {
    let (machine, cgroup, elsewhere) = (quick_machine()?, Cgroup::new()?, Cgroup::new()?);
    let inner = cgroup.child()?;
    let report = trace_visit(&machine, &cgroup, || {
        machine.start(&inner.confine(machine.script("device 0 alloc a 1G touch b 64M")))?.finish(0)?;
        machine.start(&elsewhere.confine(machine.script("device 0 alloc a 2G")))?.finish(0).map(drop)
    })?;
    assert_all_counted(&report, GIB);
    report.tree().peak("host_rss").assert_near(68 * MIB, 4 * MIB);
    Ok(())
}

fn a_visitor_that_brings_memory() -> Result<()> {
    let (machine, cgroup) = (quick_machine()?, Cgroup::new()?);
    let mut visitor = machine.start_ready(&machine.script("device 0 alloc a 1G wait ready"))?;
    let report = trace_visit(&machine, &cgroup, || {
        cgroup.admit(visitor.pid())?;
        visitor.finish(0).map(drop)
    })?;
    report.tree().peak("gpu_allocations").assert_right_or_partial(GIB);
    Ok(())
}

fn a_child_that_is_born_into_a_cgroup() -> Result<()> {
    let (machine, cgroup) = (quick_machine()?, Cgroup::unified()?);
    let launcher = vec![machine.compile(&["gcc"], "clone_into.c")?.into(), cgroup.path().into()];
    let job = [launcher, machine.script("device 0 alloc a 1G")].concat();
    let report = trace_visit(&machine, &cgroup, || machine.start(&job)?.finish(0).map(drop))?;
    assert_all_counted(&report, GIB);
    Ok(())
}
