//! Counts the events that `--stacks --phases` loses while a job makes tensors at a high, steady rate.

use anyhow::{Context, Result, ensure};
use testbed::Process;

use super::{Outcome, Rig, Row, Verdict, detail::OPTIONS, rig::Training};

const TARGET_EVENTS_A_SECOND: f64 = 500_000.0;
/// The job aims a little higher, so that a stall near its end does not leave it short.
const PACE: f64 = 1.05 * TARGET_EVENTS_A_SECOND;
/// With a probe at every event, one process may be too slow.
const WORKERS: usize = 2;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let training = Training::prepare()?;
    let seconds = rig.rounds(20);
    let mut command = training.gpu.command(&rig.gputrace);
    command.args(rig.report_options()).args(OPTIONS).arg("--").arg(&training.torch.python).arg("-B");
    command.arg(crate::repository().join("tests/bench/churn.py")).env("PYTHONPATH", &rig.workloads.directory);
    command.args([WORKERS.to_string(), PACE.to_string(), seconds.to_string()]);
    let workers = Process::spawn(&mut command)?.finish(0)?.json_lines();
    ensure!(workers.len() == WORKERS, "only {} workers finished", workers.len());

    let figures = |name| workers.iter().filter_map(move |worker| worker[name].as_f64());
    let events: f64 = figures("events").sum();
    let rate = events / figures("seconds").fold(0.0, f64::max);
    let report = rig.take_unchecked_report()?;
    let lost = report["coverage"]["lost_events"].as_u64().context("the report has no count of losses")?;
    let holders = report["holders_at_end"].as_array().into_iter().flatten();
    let named = holders.filter(|holder| holder["origin"] == "python");
    let (seen, kept): (f64, f64) = (named.filter_map(|it| it["count"].as_f64()).sum(), figures("kept").sum());
    ensure!(lost > 0 || seen == kept, "gputrace named {seen} of {kept} kept tensors, yet counted no loss");

    let is_resolved = lost > 0 || rate >= TARGET_EVENTS_A_SECOND;
    Ok(Outcome {
        rows: vec![Row {
            work: "Tensor events under `--stacks --phases`",
            target: format!("none lost at {TARGET_EVENTS_A_SECOND} a second"),
            measured: format!("{lost} of {events} lost at {rate:.0} a second"),
            verdict: if is_resolved { Verdict::met_if(lost == 0) } else { Verdict::Unresolved },
        }],
        method: format!(
            "{WORKERS} processes take and free blocks of PyTorch's allocator from Python, paced to last {seconds} \
             s; each is an event. They keep one block in a thousand, and where no loss is counted the holders at \
             the end must have exactly those. A job that falls short of the rate and loses nothing proves nothing."
        ),
    })
}
