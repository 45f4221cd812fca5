//! Traces one job: a command that is started here, or a tree that is already running.

use std::io::{stderr, stdout};

use anyhow::{Result, ensure};

use super::{OWN_FAILURE, arguments::Trace, attached::Attached, outputs::Outputs, say, step_lines};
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
    let outputs = Outputs::prepare(&options.presentation, &invoker)?;
    let settings = Settings {
        interval: options.interval,
        uses_probes: !options.no_probes,
        detail: Detail {
            stacks: options.stacks,
            phases: options.phases || options.step_on.is_some(),
            step_on: options.step_on.clone(),
        },
        devices: options
            .devices
            .iter()
            .map(|item| item.trim().to_owned())
            .filter(|item| !item.is_empty())
            .collect(),
        wants_pss: options.pss,
        library_path: invoker.var("LD_LIBRARY_PATH").map(ToOwned::to_owned),
    };

    let (capture, exit_code) = if let Some(target) = running {
        let attached = Attached::catch_signals()?;
        let mut capture = Capture::prepare(target, &settings)?;
        capture.follow()?;
        while_showing_steps(&capture, &settings, options, || attached.wait(&capture, options));
        (capture, None)
    } else {
        invoker.warning().into_iter().for_each(say);
        let held = HeldJob::fork(&options.command, &invoker)?;
        let mut capture = Capture::prepare(Target::Held(held.pid()), &settings)?;
        let job = held.release()?;
        // The job is running, so from here on nothing may keep us from waiting for it.
        if let Err(error) = capture.follow() {
            say(format_args!("{error:#}"));
        }
        let exit_code = while_showing_steps(&capture, &settings, options, || job.wait())?;
        (capture, Some(exit_code))
    };

    let probes = capture.finish(exit_code);
    let report = capture.read(Report::new);
    // A command's standard output is its own.
    let is_written =
        if exit_code.is_some() { outputs.write(&report, stderr()) } else { outputs.write(&report, stdout()) };
    probes.detach();
    Ok(match exit_code.unwrap_or(0) {
        0 if !is_written => OWN_FAILURE,
        code => code,
    })
}

fn while_showing_steps<T>(
    capture: &Capture,
    settings: &Settings,
    options: &Trace,
    wait: impl FnOnce() -> T,
) -> T {
    if settings.detail.phases {
        step_lines::print_during(capture, options.presentation.unit, wait)
    } else {
        wait()
    }
}
