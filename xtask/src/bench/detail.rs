//! Compares the cost of `--stacks --phases` to a training step with that of PyTorch's own history.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    Outcome, Rig, Row,
    blocks::{
        Condition::{Baseline, Control, Empty, Traced},
        Rounds, STEPS_TAKEN, Summary, at_most, block, low, total, while_attached,
    },
    floor::Floor,
    rig::Training,
};

pub const OPTIONS: &[&str] = &["--stacks", "--phases"];
const TARGET_RATIO: f64 = 0.75;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let training = Training::prepare()?;
    let (mut job, pid) = training.start(rig, &[])?;
    let (_, log) = while_attached(rig, &training.gpu, pid, &[OPTIONS, &["--verbose"]].concat(), || Ok(()))?;
    let conditions = [Baseline, Control, Traced, Empty];
    let rounds = Rounds::measure(rig.rounds(40), &conditions, |condition| match condition {
        Baseline => block(&mut job),
        Control => {
            job.send("history")?;
            block(&mut job)
        }
        Traced => {
            let (counters, _) = while_attached(rig, &training.gpu, pid, OPTIONS, || block(&mut job))?;
            ensure_was_detailed(&rig.take_report()?, &counters, STEPS_TAKEN)?;
            Ok(counters)
        }
        Empty => Floor::in_place_of(&log.stderr).and_then(|_floor| block(&mut job)),
    })?;
    let row = |work, summarise: Summary| {
        let [ours, theirs, empty] =
            [Traced, Control, Empty].map(|it| rounds.percent_slower(it, summarise).value);
        let [ratio, floor] = [Traced, Empty].map(|it| rounds.times_the_cost(it, Control, summarise));
        Row {
            work,
            target: format!("at most {TARGET_RATIO} of what `_record_memory_history()` adds"),
            measured: format!(
                "{:.2} ({:.2} to {:.2}): {ours:+.1}% against {theirs:+.1}%; empty probes {:.2}, or {empty:+.1}%",
                ratio.value, ratio.low, ratio.high, floor.value
            ),
            verdict: at_most(&ratio, TARGET_RATIO),
        }
    };
    Ok(Outcome {
        rows: vec![
            row("A training step under `--stacks --phases`", low),
            row("Whole blocks of those steps, stalls included", total),
        ],
        method: format!(
            "as `step`, at {:.1} ms a step. Each of {} rounds has a block under gputrace, one with PyTorch's \
             history on at its defaults, one with empty programs on gputrace's probe sites, and one with none of \
             these. gputrace saw every step and named the holders of the peak.",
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
