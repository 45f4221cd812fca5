//! gputrace attaches, detaches and is killed at random moments, and the job never notices.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::process::CommandExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rustix::process::Signal;
use testbed::{Output, Process, Torch};

use crate::harness::{Job, MODES, Machine, Need, torch_trials, trials};

/// How many times each job is attached to. The default has each ending once in each mode.
const ROUNDS_VARIABLE: &str = "GPUTRACE_HARASSMENT_ROUNDS";
const OPTIONS: [&[&str]; 2] = [&[], &["--stacks", "--phases"]];
/// The last catches gputrace as it reports and detaches.
const ENDINGS: [&[Signal]; 3] = [&[Signal::INT], &[Signal::KILL], &[Signal::INT, Signal::KILL]];
/// The longest wait once tracing is live, and between two signals.
const LONGEST_PAUSE: Duration = Duration::from_millis(150);
/// Of both workloads.
const EXIT_CODE: i32 = 3;

pub fn trials() -> Vec<Trial> {
    let mut trials = torch_trials![&Torch::versions()[..1], &MODES[..1]; a_training_loop];
    trials.extend(trials![&[Need::Root, Need::Program("g++")]; a_program_that_throws]);
    trials
}

fn a_training_loop(machine: Machine) -> Result<()> {
    harass(&machine, &machine.workload("relentless.py", ""))
}

fn a_program_that_throws() -> Result<()> {
    let machine = Machine::new()?;
    let program =
        machine.compile(&["g++", "-O2", "-std=c++17", "-pthread", "-rdynamic"], "relentless.cpp")?;
    harass(&machine, &vec![program.into()])
}

/// From 0 to 1, and the same in every run.
fn chance(round: usize, purpose: impl Hash) -> f64 {
    let mut hasher = DefaultHasher::new();
    (round, purpose).hash(&mut hasher);
    hasher.finish() as f64 / u64::MAX as f64
}

fn harass(machine: &Machine, job: &Job) -> Result<()> {
    let rounds = std::env::var(ROUNDS_VARIABLE).map_or(Ok(OPTIONS.len() * ENDINGS.len()), |it| it.parse())?;
    let untraced = run(machine, job, 1, |_, _| Ok(()))?;
    let (mut set_up, mut were_errors_seen) = ([None; OPTIONS.len()], false);
    let traced = run(machine, job, rounds, |round, job| {
        let output = attach_and_leave(machine, job, round, &mut set_up[round % OPTIONS.len()])?;
        were_errors_seen |= output.to_string().contains("Failed allocations");
        Ok(())
    })?;
    assert!(were_errors_seen, "the job's errors passed through no probe");
    assert_eq!((traced.stdout, traced.stderr), (untraced.stdout, untraced.stderr));
    Ok(())
}

fn run(
    machine: &Machine,
    job: &Job,
    rounds: usize,
    mut disturb: impl FnMut(usize, &mut Process) -> Result<()>,
) -> Result<Output> {
    let mut job = machine.start_ready(job)?;
    for round in 0..rounds {
        disturb(round, &mut job)
            .and_then(|()| job.advance_to("alive"))
            .with_context(|| format!("round {round}"))?;
    }
    let mut output = job.finish(EXIT_CODE)?;
    // These were asked for, and each has been awaited.
    output.stdout.retain(|line| line != "alive");
    Ok(output)
}

/// Half of the rounds end within `set_up`, the time that the last whole attach took.
fn attach_and_leave(
    machine: &Machine,
    job: &mut Process,
    round: usize,
    set_up: &mut Option<Duration>,
) -> Result<Output> {
    let mut command = machine.gputrace()?;
    command.args(OPTIONS[round % OPTIONS.len()]).args(["--pid", &job.pid().to_string()]);
    // SAFETY: `signal` may be called after a fork. Tests that run in the background ignore SIGINT.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    let (began, mut tracer) = (Instant::now(), Process::spawn(&mut command)?);
    let early = set_up.filter(|_| chance(round, "early") < 0.5);
    if early.is_none() {
        tracer.expect_on_stderr("gputrace: attached to")?;
        *set_up = Some(began.elapsed());
        job.advance_to("alive")?;
    }
    let signals = ENDINGS[round / OPTIONS.len() % ENDINGS.len()];
    for (index, &signal) in signals.iter().enumerate() {
        sleep(early.filter(|_| index == 0).unwrap_or(LONGEST_PAUSE).mul_f64(chance(round, index)));
        tracer.signal(signal)?;
    }
    let (exit_code, output) = tracer.end()?;
    let was_killed = signals.iter().any(|signal| exit_code == 128 + signal.as_raw());
    ensure!(exit_code == 0 || was_killed, "gputrace ended with {exit_code}:\n{output}");
    Ok(output)
}
