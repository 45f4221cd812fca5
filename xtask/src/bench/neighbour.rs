//! Measures how much `--stacks --phases` on one job slows another that runs the same PyTorch files.

use anyhow::Result;

use super::{
    Outcome, Rig,
    blocks::{Condition, Rounds, USUAL_CONDITIONS, block, low, while_attached},
    detail::{OPTIONS, ensure_was_detailed},
    rig::Training,
};

/// Less than this cannot be told from noise; a trap at each tensor would cost over ten times as much.
const TARGET_PERCENT: f64 = 1.0;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let training = Training::prepare()?;
    let (mut neighbour, _) = training.start(rig, &[])?;
    let (mut job, pid) = training.start(rig, &[])?;
    let rounds = Rounds::measure(rig.rounds(48), USUAL_CONDITIONS, |condition| {
        let mut take_turns = || Ok((Training::advance(&mut job, 1)?, block(&mut neighbour)?));
        if condition != Condition::Traced {
            return take_turns().map(|(_, timed)| timed);
        }
        let ((counters, timed), _) = while_attached(rig, &training.gpu, pid, OPTIONS, take_turns)?;
        ensure_was_detailed(&rig.take_report()?, &counters, 1)?;
        Ok(timed)
    })?;
    let work = "A training step beside a job under `--stacks --phases`";
    Ok(Outcome {
        rows: vec![rounds.against_baseline(work, TARGET_PERCENT, low)],
        method: format!(
            "as `step`, in {} rounds at {:.1} ms a step, but gputrace attaches to a second process on the same \
             PyTorch install. That one takes a step, which shows that the probes are live, and then waits, so \
             that the two do not compete for a CPU.",
            rounds.count(),
            rounds.baseline_step_ms(),
        ),
    })
}
