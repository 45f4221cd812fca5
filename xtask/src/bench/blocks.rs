//! Times blocks of training steps in one process, under several conditions in turn.

use anyhow::Result;
use rustix::process::Signal;
use serde_json::Value;
use testbed::{Gpu, Output, Process};

use super::{
    Rig, Row, Verdict,
    rig::Training,
    statistics::{Median, quantile},
};

/// Long enough to take in a few of gputrace's polls.
pub const STEPS_A_BLOCK: usize = 30;
/// The first steps after a pause run on cold caches.
const WARM_UP_STEPS: usize = 5;
pub const STEPS_TAKEN: usize = WARM_UP_STEPS + STEPS_A_BLOCK;
pub const LOW_QUANTILE: f64 = 0.1;

#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Baseline,
    /// What the traced block is judged beside.
    Control,
    Traced,
    /// Empty programs in place of gputrace's.
    Empty,
}
use Condition::{Baseline, Control, Traced};

pub const USUAL_CONDITIONS: &[Condition] = &[Baseline, Control, Traced];

/// Reduces a block's step times to one figure.
pub type Summary = fn(&[f64]) -> f64;

pub fn low(seconds: &[f64]) -> f64 {
    quantile(seconds, LOW_QUANTILE)
}

pub fn total(seconds: &[f64]) -> f64 {
    seconds.iter().sum()
}

/// Each round's step times, by condition.
pub struct Rounds(Vec<[Vec<f64>; 4]>);

impl Rounds {
    /// `block` has the job take [`STEPS_TAKEN`] steps, and gives what it printed.
    pub fn measure(
        count: usize,
        conditions: &[Condition],
        mut block: impl FnMut(Condition) -> Result<Value>,
    ) -> Result<Self> {
        let (mut rounds, mut order) = (Vec::new(), conditions.to_vec());
        for index in 0..count {
            // So that neither drift nor what ran just before favours one kind of block.
            order.rotate_left(1);
            if index % order.len() == 0 {
                order.reverse();
            }
            let mut round: [Vec<f64>; 4] = Default::default();
            for &condition in &order {
                let step_seconds = &mut round[condition as usize];
                *step_seconds = serde_json::from_value(block(condition)?["step_seconds"].take())?;
                step_seconds.drain(..WARM_UP_STEPS);
            }
            rounds.push(round);
        }
        Ok(Self(rounds))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn baseline_step_ms(&self) -> f64 {
        let seconds: Vec<_> = self.0.iter().map(|round| low(&round[Baseline as usize])).collect();
        1000.0 * quantile(&seconds, 0.5)
    }

    pub fn percent_slower(&self, condition: Condition, summarise: Summary) -> Median {
        self.median(|time| 100.0 * (time(condition) / time(Baseline) - 1.0), summarise)
    }

    /// What one condition adds to the baseline, as a multiple of what another adds.
    pub fn times_the_cost(&self, condition: Condition, of: Condition, summarise: Summary) -> Median {
        self.median(|time| (time(condition) - time(Baseline)) / (time(of) - time(Baseline)), summarise)
    }

    fn median(&self, figure: impl Fn(&dyn Fn(Condition) -> f64) -> f64, summarise: Summary) -> Median {
        let figures = self.0.iter().map(|round| figure(&|condition| summarise(&round[condition as usize])));
        Median::of(&figures.collect::<Vec<_>>())
    }

    /// For rounds whose control is a second baseline, and so shows the noise.
    pub fn against_baseline(&self, work: &'static str, target_percent: f64, summarise: Summary) -> Row {
        let [traced, control] = [Traced, Control].map(|it| self.percent_slower(it, summarise));
        Row {
            work,
            target: format!("at most {target_percent}% slower"),
            measured: format!("{}; untraced against untraced {}", show(&traced), show(&control)),
            verdict: at_most(&traced, target_percent),
        }
    }
}

pub fn show(percent: &Median) -> String {
    format!("{:+.2}% ({:+.2} to {:+.2})", percent.value, percent.low, percent.high)
}

pub fn at_most(figure: &Median, target: f64) -> Verdict {
    let is_resolved = figure.high <= target || figure.low > target;
    if is_resolved { Verdict::met_if(figure.high <= target) } else { Verdict::Unresolved }
}

pub fn block(job: &mut Process) -> Result<Value> {
    Training::advance(job, STEPS_TAKEN)
}

/// Does `work` with gputrace attached to `pid`, which leaves a report for the rig to take.
pub fn while_attached<T>(
    rig: &Rig,
    gpu: &Gpu,
    pid: u64,
    options: &[&str],
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, Output)> {
    let mut tracer = rig.attach(gpu, pid, options)?;
    let outcome = work()?;
    tracer.signal(Signal::INT)?;
    Ok((outcome, tracer.finish(0)?))
}
