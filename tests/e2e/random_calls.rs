//! Random jobs, run step by step under the real probes, peak exactly where a brute-force model does.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::Process;

use crate::harness::{Machine, Need, trial};
use crate::random_job::{
    Action, Block, Choice, DEVICES, Kind, MAX_BLOCKS, METRICS, Peaks, RandomJob, SLOTS, SPAN_BYTES, Step,
};
use crate::report::Scope;

const STEPS: u64 = 400;

pub fn trials() -> Vec<Trial> {
    let test = |seed| trial(format!("random_calls::seed_{seed}"), &[Need::Root], move || run(seed));
    (1..=3).map(test).collect()
}

fn choice(seed: u64, step: u64) -> Choice {
    let mut hasher = DefaultHasher::new();
    (seed, step).hash(&mut hasher);
    let [choice @ .., _, _] = hasher.finish().to_le_bytes();
    choice
}

fn allocation(block: Block) -> String {
    let Block { id, bytes, device, handle, .. } = block;
    let words = match block.kind {
        Kind::Plain => format!("alloc b{id} {bytes}"),
        Kind::Array => format!("array b{id} {} 1024", bytes / 1024),
        Kind::Managed => format!("managed b{id} {bytes}"),
        Kind::Pinned => format!("pinned b{id} {bytes}"),
        Kind::Registered => format!("registered b{id} {bytes}"),
        Kind::Stream => format!("thread {{ device {device} stream s }} join on-stream b{id} {bytes} s"),
        Kind::Pool => format!("from-pool b{id} {bytes} p{device}"),
        Kind::HostPool => format!("from-pool-ptsz b{id} {bytes} host"),
        Kind::Virtual => format!("create h{handle} {bytes} {device}"),
        Kind::HostVirtual => format!("create h{handle} {bytes} host"),
        Kind::Imported => format!("import h{handle} {bytes}"),
    };
    if block.is_mapped { format!("{words} map h{handle} r {}", offset_bytes(block)) } else { words }
}

fn offset_bytes(block: Block) -> u64 {
    block.id as u64 * SPAN_BYTES
}

fn script(step: Step) -> String {
    let words = match step.action {
        Action::Allocate(block) => allocation(block),
        Action::Free(block) => format!("free b{}", block.id),
        Action::Retain(block) => format!("retain h{} r {}", block.handle, offset_bytes(block) + 1),
        Action::Release(block) => format!("release h{}", block.handle),
        Action::Unmap(block) => format!("unmap r {} {}", offset_bytes(block), block.bytes),
        Action::Refuse => "try alloc refused 80G".into(),
        Action::Reset => format!("reset-device {}", step.device),
        Action::Exec => "restart".into(),
        Action::Exit => "exit 9".into(),
    };
    let words = format!("device {} {words}", step.device);
    if step.thread == 0 { words } else { format!("thread {{ {words} }} join") }
}

/// Returns the pid of the process that now reads the pipe.
fn start_cuda(pipe: &mut File, output: &mut Process) -> Result<u64> {
    let each: String = (0..DEVICES).map(|device| format!("uuid {device} pool p{device} {device} ")).collect();
    writeln!(pipe, "init {each} pool host host reserve r {} say started", MAX_BLOCKS as u64 * SPAN_BYTES)?;
    Ok(output.expect("started")?.trim().parse()?)
}

fn run(seed: u64) -> Result<()> {
    let has_arrays = seed == 1;
    let job = RandomJob::new(&(0..STEPS).map(|step| choice(seed, step)).collect::<Vec<_>>(), has_arrays);
    let machine = Machine::new()?.with("GPUSIM_DEVICES", DEVICES.to_string());
    let shell = format!(
        r#"for slot in $(seq {SLOTS}); do
            mkfifo $slot; (while "$0"; [ $? = 9 ]; do :; done) < $slot &
        done; echo ready; wait"#
    );
    let command = vec!["sh".into(), "-c".into(), shell.into(), machine.workloads.scripted.clone().into()];
    let mut tracer = machine.launch(&["--stacks"], &command)?;
    tracer.process.expect("ready")?;
    let (mut pipes, mut pids) = (Vec::new(), Vec::new());
    for slot in 0..SLOTS {
        pipes.push(File::options().write(true).open(machine.scratch.path().join((slot + 1).to_string()))?);
        pids.push(start_cuda(&mut pipes[slot], &mut tracer.process)?);
    }
    for &step in &job.steps {
        let pipe = &mut pipes[step.slot];
        writeln!(pipe, "{} say done", script(step))?;
        match step.action {
            Action::Exit => pids.push(start_cuda(pipe, &mut tracer.process)?),
            Action::Exec => drop(start_cuda(pipe, &mut tracer.process)?),
            _ => drop(tracer.process.expect("done")?),
        }
    }
    drop(pipes);
    let report = tracer.finish()?;
    let check = |scope: Scope<'_>, expected: Peaks, metrics: usize| {
        for (metric, bytes) in METRICS.into_iter().zip(expected).take(metrics) {
            let figure = scope.peak(metric);
            let is_padded = has_arrays && figure.json["quality"] == "approximate";
            figure.assert_bytes(bytes).assert_quality(if is_padded { "approximate" } else { "exact" });
        }
    };
    check(report.tree(), job.tree, METRICS.len());
    // Pinned memory is on no device.
    (0..DEVICES).for_each(|device| check(report.device(device), job.devices[device], METRICS.len() - 1));
    for (pid, expected) in pids.into_iter().zip(job.processes) {
        check(report.process(pid), expected, METRICS.len());
    }
    assert_eq!(crate::report::total(report.list("allocation_holders"), "bytes"), job.tree[0]);
    Ok(())
}
