//! Measures how much gputrace slows a training step, in one process that it joins and leaves.

use anyhow::Result;
use rustix::process::Signal;
use serde_json::Value;

use super::{
    Outcome, Rig, Row, Verdict,
    rig::Training,
    statistics::{Median, quantile},
};
use crate::process::Process;

const TARGET_PERCENT: f64 = 1.0;
/// Long enough to take in a few of gputrace's polls.
const STEPS_A_BLOCK: usize = 30;
/// The first steps after a pause run on cold caches.
const WARM_UP_STEPS: usize = 5;
const LOW_QUANTILE: f64 = 0.1;

const BASELINE: usize = 0;
const CONTROL: usize = 1;
const TRACED: usize = 2;
/// Every order, so that neither drift nor what ran just before favours one kind of block.
const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0], [1, 0, 2], [0, 2, 1]];

pub fn run(rig: &Rig) -> Result<Outcome> {
    let training = Training::prepare()?;
    let (mut job, _) = training.start(rig, &[])?;
    let mut rounds = Vec::new();
    for order in ORDERS.iter().cycle().take(rig.rounds(120)) {
        let mut step_seconds: [Vec<f64>; 3] = Default::default();
        for &kind in order {
            let mut block =
                if kind == TRACED { traced_block(rig, &training, &mut job)? } else { block(&mut job)? };
            step_seconds[kind] = serde_json::from_value(block["step_seconds"].take())?;
            step_seconds[kind].drain(..WARM_UP_STEPS);
        }
        rounds.push(step_seconds);
    }

    let low = |seconds: &[f64]| quantile(seconds, LOW_QUANTILE);
    let baseline_seconds: Vec<_> = rounds.iter().map(|round| low(&round[BASELINE])).collect();
    Ok(Outcome {
        rows: vec![
            compare("A PyTorch training step with no-op kernels", &rounds, low),
            compare("Whole blocks of those steps, stalls included", &rounds, |seconds| seconds.iter().sum()),
        ],
        method: format!(
            "one PyTorch {} process on the simulated GPU, {:.1} ms a step. Each of {} rounds has a block of \
             {STEPS_A_BLOCK} steps just after gputrace attaches and two with it gone, in rotating order. The first \
             row compares the blocks' {}th percentiles; the second, which is noisier, their totals. A figure is \
             the rounds' median with its 95% interval, all of which must meet the target.",
            training.torch.version,
            1000.0 * quantile(&baseline_seconds, 0.5),
            rounds.len(),
            100.0 * LOW_QUANTILE,
        ),
    })
}

fn compare(work: &'static str, rounds: &[[Vec<f64>; 3]], summarise: fn(&[f64]) -> f64) -> Row {
    let [traced, control] = [TRACED, CONTROL].map(|kind| {
        let ratios = rounds.iter().map(|round| summarise(&round[kind]) / summarise(&round[BASELINE]));
        Median::of(&ratios.map(|ratio| 100.0 * (ratio - 1.0)).collect::<Vec<_>>())
    });
    let show =
        |percent: &Median| format!("{:+.2}% ({:+.2} to {:+.2})", percent.value, percent.low, percent.high);
    let is_resolved = traced.high <= TARGET_PERCENT || traced.low > TARGET_PERCENT;
    Row {
        work,
        target: format!("at most {TARGET_PERCENT}% slower"),
        measured: format!("{}; untraced against untraced {}", show(&traced), show(&control)),
        verdict: if is_resolved {
            Verdict::met_if(traced.high <= TARGET_PERCENT)
        } else {
            Verdict::Unresolved
        },
    }
}

fn block(job: &mut Process) -> Result<Value> {
    Training::advance(job, WARM_UP_STEPS + STEPS_A_BLOCK)
}

fn traced_block(rig: &Rig, training: &Training, job: &mut Process) -> Result<Value> {
    let mut gputrace = training.gpu.command(&rig.gputrace);
    let mut tracer =
        Process::spawn(gputrace.args(rig.report_options()).args(["--pid", &job.pid().to_string()]))?;
    tracer.expect_on_stderr("gputrace: attached to")?;
    let counters = block(job)?;
    tracer.signal(Signal::INT)?;
    tracer.finish(0)?;
    Training::ensure_was_read(&rig.take_report()?, &counters)?;
    Ok(counters)
}
