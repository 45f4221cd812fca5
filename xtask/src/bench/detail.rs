//! Compares the cost of `--stacks --phases` to a training step with that of PyTorch's own history.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    Outcome, Rig, Row,
    blocks::{
        Condition::{Baseline, Control, Traced},
        Rounds, STEPS_TAKEN, Summary, at_most, block, low, show, total, while_attached,
    },
    rig::Training,
};

pub const OPTIONS: &[&str] = &["--stacks", "--phases"];

pub fn run(rig: &Rig) -> Result<Outcome> {
    let training = Training::prepare()?;
    let (mut job, pid) = training.start(rig, &[])?;
    let rounds = Rounds::measure(rig.rounds(60), |condition| match condition {
        Baseline => block(&mut job),
        Control => {
            job.send("history")?;
            block(&mut job)
        }
        Traced => {
            let counters = while_attached(rig, &training, pid, OPTIONS, || block(&mut job))?;
            ensure_was_detailed(&rig.take_report()?, &counters, STEPS_TAKEN)?;
            Ok(counters)
        }
    })?;
    let row = |work, summarise: Summary| {
        let [ours, theirs] = [Traced, Control].map(|it| rounds.percent_slower(it, Baseline, summarise));
        Row {
            work,
            target: "no slower than with `_record_memory_history()`".into(),
            measured: format!("{} against {}", show(&ours), show(&theirs)),
            verdict: at_most(&rounds.percent_slower(Traced, Control, summarise), 0.0),
        }
    };
    Ok(Outcome {
        rows: vec![
            row("A training step under `--stacks --phases`", low),
            row("Whole blocks of those steps, stalls included", total),
        ],
        method: format!(
            "as `step`, at {:.1} ms a step. Each of {} rounds has a block under gputrace, one with PyTorch's \
             history on at its defaults, and one with neither, which the figures are relative to. The result \
             compares the first two round by round. gputrace saw every step and named the holders of the peak.",
            rounds.baseline_step_ms(),
            rounds.count(),
        ),
    })
}

/// Refuses a report that was cheap because its stacks or its steps are missing.
pub fn ensure_was_detailed(report: &Value, counters: &Value, steps: usize) -> Result<()> {
    Training::ensure_was_read(report, counters)?;
    let seen = &report["step_summary"]["count"];
    ensure!(*seen == steps, "gputrace saw {seen} of {steps} steps");
    let has_origin =
        |origin| report["holders"].as_array().into_iter().flatten().any(|holder| holder["origin"] == origin);
    ensure!(has_origin("python") && !has_origin("cut"), "gputrace did not name the holders");
    Ok(())
}
