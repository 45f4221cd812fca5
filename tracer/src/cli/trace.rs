//! Traces one job: a command that is started here, or a tree that is already running.

use std::io::{stderr, stdout};

use anyhow::{Context, Result, ensure};

use super::{
    arguments::Trace, attached, outputs::Outputs, placeholders::Placeholders, say, signals::Stop, step_lines,
};
use crate::{
    capture::{
        Capture, Settings,
        launch::{HeldJob, Invoker},
        target::{self, Target},
    },
    model::event::Detail,
    report::schema::Report,
};

pub fn run(options: &Trace) -> Result<u8> {
    ensure!(
        options.pid.is_some() || options.cgroup.is_some() || !options.command.is_empty(),
        "there is nothing to trace; give a command after `--`, or --pid PID"
    );
    target::ensure_own_procfs()?;
    let invoker = Invoker::detect()?;
    let running =
        options.pid.map(Target::running).or(options.cgroup.as_deref().map(Target::cgroup)).transpose()?;
    let window = options.presentation.window.validated()?;
    let held = running.is_none().then(|| HeldJob::fork(&options.command, &invoker)).transpose()?;
    let pid = held.as_ref().map(HeldJob::pid).or(running.as_ref().and_then(Target::root));
    let placeholders = Placeholders::new(pid.unwrap_or(std::process::id()), &invoker);
    let mut outputs = Outputs::prepare(&options.presentation, &invoker, &placeholders)?;
    let settings = Settings {
        interval: options.interval,
        uses_probes: !options.no_probes,
        detail: Detail {
            stacks: options.stacks,
            phases: options.wants_phases(),
            step_on: options.step_on.clone(),
        },
        devices: options
            .devices
            .iter()
            .map(|item| item.trim().to_owned())
            .filter(|item| !item.is_empty())
            .collect(),
        window,
        recorders: outputs.recorders(),
        rank: placeholders.rank,
        wants_pss: options.pss,
        library_path: invoker.var("LD_LIBRARY_PATH").map(ToOwned::to_owned),
        ..Settings::default()
    };

    let (capture, exit_code) = match (held, running) {
        (Some(held), _) => {
            invoker.warning().into_iter().for_each(say);
            let mut capture = Capture::prepare(Target::Held(held.pid()), &settings)?;
            let job = held.release()?;
            // The job is running, so from here on nothing may keep us from waiting for it.
            if let Err(error) = capture.follow() {
                say(format_args!("{error:#}"));
            }
            outputs.start_recording();
            let exit_code = while_showing_steps(&capture, options, || job.wait())?;
            (capture, Some(exit_code))
        }
        (None, target) => {
            let signals = Stop::catch()?;
            let mut capture = Capture::prepare(target.context("there is nothing to trace")?, &settings)?;
            capture.follow()?;
            outputs.start_recording();
            while_showing_steps(&capture, options, || attached::wait(signals, &capture, options));
            (capture, None)
        }
    };

    let probes = capture.finish(exit_code);
    let report = capture.read(Report::new);
    let status = match exit_code {
        // A command's standard output is its own.
        Some(code) => outputs.finish(report, stderr(), code),
        None => outputs.finish(report, stdout(), 0),
    };
    probes.detach();
    Ok(status)
}

fn while_showing_steps<T>(capture: &Capture, options: &Trace, wait: impl FnOnce() -> T) -> T {
    if options.wants_phases() {
        step_lines::print_during(capture, options.presentation.unit, wait)
    } else {
        wait()
    }
}
