//! Measures how much gputrace slows a training step, in one process that it joins and leaves.

use anyhow::Result;

use super::{
    Outcome, Rig,
    blocks::{
        Condition, LOW_QUANTILE, Rounds, STEPS_A_BLOCK, USUAL_CONDITIONS, block, low, total, while_attached,
    },
    rig::Training,
};

const TARGET_PERCENT: f64 = 0.5;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let training = Training::prepare()?;
    let (mut job, pid) = training.start(rig, &[])?;
    let rounds = Rounds::measure(rig.rounds(96), USUAL_CONDITIONS, |condition| {
        if condition != Condition::Traced {
            return block(&mut job);
        }
        let (counters, _) = while_attached(rig, &training.gpu, pid, &[], || block(&mut job))?;
        Training::ensure_was_read(&rig.take_report()?, &counters)?;
        Ok(counters)
    })?;
    Ok(Outcome {
        rows: vec![
            rounds.against_baseline("A PyTorch training step with no-op kernels", TARGET_PERCENT, low),
            rounds.against_baseline("Whole blocks of those steps, stalls included", TARGET_PERCENT, total),
        ],
        method: format!(
            "one PyTorch {} process on the simulated GPU, {:.1} ms a step. Each of {} rounds has a block of \
             {STEPS_A_BLOCK} steps just after gputrace attaches and two with it gone, in rotating order. The first \
             row compares the blocks' {}th percentiles; the second, which is noisier, their totals. A figure is \
             the rounds' median with its 95% interval, all of which must meet the target.",
            training.torch.version,
            rounds.baseline_step_ms(),
            rounds.count(),
            100.0 * LOW_QUANTILE,
        ),
    })
}
