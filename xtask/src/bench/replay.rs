//! Replays real recordings: how fast, in how much memory, and from how many bytes.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use testbed::Process;

use super::{Outcome, Rig, Row, Verdict, detail::OPTIONS, rig::Training};

const TARGET_EVENTS_A_SECOND: f64 = 2e6;
const TARGET_BYTES_AN_EVENT: f64 = 16.0;
/// The timeline and the list of steps fill up to a fixed size.
const ALLOWED_GROWTH_MIB: f64 = 8.0;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let training = Training::prepare()?;
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("run.gputrace");
    let tracer = |options: &[&str]| -> Vec<PathBuf> {
        let words = [rig.gputrace.clone(), "-o".into(), file.clone()];
        words.into_iter().chain(options.iter().chain(&["--"]).map(PathBuf::from)).collect()
    };
    let (steps, pairs) = (rig.rounds(2000), rig.rounds(500_000));
    let train = |options| -> Result<()> {
        let (mut job, _) = training.start(rig, &tracer(options))?;
        // In blocks, since a line is waited for only so long.
        (0..steps / 100).try_for_each(|_| Training::advance(&mut job, 100).map(drop))?;
        job.finish(0).map(drop)
    };

    train(OPTIONS)?;
    let mut rows = vec![row("Replay of training under `--stacks --phases`", rig, &file)?];
    let mut command = training.gpu.command(&rig.gputrace);
    command.args(&tracer(&[])[1..]).arg(&rig.workloads.scripted).arg(format!("device 0 pairs {pairs} 1M"));
    Process::spawn(&mut command)?.finish(0)?;
    rows.push(row("Replay of driver calls, default mode", rig, &file)?);
    train(&[])?;
    rows.push(row("Replay of training, default mode: nearly all polls", rig, &file)?);
    Ok(Outcome {
        rows,
        method: format!(
            "`gputrace report` on recordings of {steps} training steps and of {pairs} allocations and frees. The \
             rate is the best of five whole commands, start-up and summary included, which dominate for a few \
             thousand events. Memory is the peak resident size, and grows from that for the file's first quarter."
        ),
    })
}

fn row(work: &'static str, rig: &Rig, file: &Path) -> Result<Row> {
    let (mut best, mut events) = (Duration::MAX, 0.0);
    for _ in 0..5 {
        let start = Instant::now();
        let output = rig.command(&rig.gputrace).args(["report", "-v"]).arg(file).output()?;
        best = best.min(start.elapsed());
        let log = String::from_utf8(output.stderr)?;
        let count = log.split_once("replayed ").and_then(|(_, rest)| rest.split(' ').next());
        events = count.with_context(|| format!("no count of events in: {log}"))?.parse()?;
    }
    let bytes = fs::read(file)?;
    let whole_mib = resident_mib(rig, file)?;
    fs::write(file, &bytes[..bytes.len() / 4])?;
    let growth_mib = whole_mib - resident_mib(rig, file)?;
    let (rate, event_bytes) = (events / best.as_secs_f64(), bytes.len() as f64 / events);
    Ok(Row {
        work,
        target: format!(
            "{} million events a second, {TARGET_BYTES_AN_EVENT} bytes each, in steady memory",
            TARGET_EVENTS_A_SECOND / 1e6
        ),
        measured: format!(
            "{events} events at {:.2} million a second, {event_bytes:.1} bytes each, in {whole_mib:.1} MiB \
             ({growth_mib:+.1})",
            rate / 1e6
        ),
        verdict: Verdict::met_if(
            rate >= TARGET_EVENTS_A_SECOND
                && event_bytes <= TARGET_BYTES_AN_EVENT
                && growth_mib <= ALLOWED_GROWTH_MIB,
        ),
    })
}

fn resident_mib(rig: &Rig, file: &Path) -> Result<f64> {
    let mut command = rig.command(&rig.gputrace);
    command.args(rig.report_options()).arg("--").arg(&rig.gputrace).arg("report").arg(file);
    Process::spawn(&mut command)?.finish(0)?;
    let bytes = rig.take_report()?["tree"]["peak"]["host_rss"]["bytes"].as_f64();
    Ok(bytes.context("no resident size")? / testbed::MIB as f64)
}
