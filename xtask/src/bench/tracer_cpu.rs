//! Measures each tool's own CPU time while it watches a job of eight PyTorch processes.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use testbed::{Peers, Process};

use super::{
    Outcome, Rig, Row, Verdict,
    cost_page::table,
    rig::Training,
    tools::{GPUTRACE, LOOP, TOOLS, Watcher},
};

const TARGET_RATIO: f64 = 30.0;
const RANKS: usize = 8;
const PAUSE_MS: u64 = 250;
/// gputrace walks page tables once in several seconds, so its mean needs longer than a poller's.
const OUR_WINDOW_MS: usize = 25_000;
const PEER_WINDOW_MS: usize = 5000;
const SHORT_JOB_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Default)]
struct Cost {
    steady_percent: f64,
    /// To start and to report.
    fixed_seconds: f64,
}

impl Cost {
    fn short_job_percent(self) -> f64 {
        self.steady_percent + 100.0 * self.fixed_seconds / SHORT_JOB_SECONDS
    }
}

pub fn run(rig: &Rig) -> Result<Outcome> {
    let (peers, Training { gpu, torch }) = (Peers::install()?, Training::prepare()?);
    let gpu = gpu.with("GPUSIM_DEVICES", RANKS.to_string());
    let mut command = gpu.command(&torch.python);
    command
        .arg("-B")
        .arg(crate::repository().join("tests/bench/ranks.py"))
        .arg(format!("--pause-ms={PAUSE_MS}"));
    let mut job =
        Process::spawn(command.env("PYTHONPATH", &rig.workloads.directory).env_remove("LOCAL_RANK"))?;
    (0..RANKS).try_for_each(|_| job.expect("ready").map(drop))?;
    let host_processes =
        fs::read_dir("/proc")?.flatten().filter(|it| it.path().join("statm").exists()).count();

    let [our_window, peer_window] =
        [OUR_WINDOW_MS, PEER_WINDOW_MS].map(|ms| Duration::from_millis(rig.rounds(ms) as u64));
    let header = ["Tool", "Share of a core", "CPU to start and report", "Share of a minute, with those"];
    let mut rows = vec![header.map(str::to_owned).into()];
    let (mut ours, mut the_loops) = Default::default();
    for tool in TOOLS {
        let watcher = tool.attach(rig, &peers, &gpu, job.pid())?;
        let (steady_seconds, steady_percent) =
            steady_cpu(&watcher, if tool == GPUTRACE { our_window } else { peer_window })?;
        let answer = watcher.stop()?;
        let cost = Cost { steady_percent, fixed_seconds: answer.cpu_seconds - steady_seconds };
        if tool == GPUTRACE {
            let processes = answer.json["processes"].as_array().into_iter().flatten();
            let read =
                processes.filter(|it| it["peak"]["torch_allocated"]["bytes"].as_u64() > Some(0)).count();
            ensure!(read == RANKS, "gputrace read the tensors of {read} processes of {RANKS}");
            ours = cost;
        } else if tool == LOOP {
            the_loops = cost;
        }
        rows.push(vec![
            tool.name.to_owned(),
            format!("{steady_percent:.2}%"),
            format!("{:.2} s", cost.fixed_seconds),
            format!("{:.2}%", cost.short_job_percent()),
        ]);
    }
    job.finish(0)?;

    let ratio = the_loops.steady_percent / ours.steady_percent;
    Ok(Outcome {
        rows: vec![Row {
            work: "The tracer's CPU on an 8-process job, start-up left out",
            target: format!("at most 1/{TARGET_RATIO} of a 10 ms loop's"),
            measured: format!(
                "1/{ratio:.0}: {:.2}% of a core against {:.1}%; 1/{:.0} over a minute with start-up",
                ours.steady_percent,
                the_loops.steady_percent,
                the_loops.short_job_percent() / ours.short_job_percent()
            ),
            verdict: Verdict::met_if(ratio >= TARGET_RATIO),
        }],
        method: format!(
            "the tools of `accuracy` attach in turn to one job: {RANKS} PyTorch {} processes, each on a simulated \
             GPU of its own, which pause {PAUSE_MS} ms after each step. The time is user and system, helper \
             processes included, over {our_window:?} for gputrace and {peer_window:?} for each peer. Probes run in \
             the job's time, which `step` measures. Listing children reads every process of the host, here \
             {host_processes}. A real NVML adds time to every call, and GNU time takes none while the job runs.{}",
            torch.version,
            table("each tool's own CPU", &rows),
        ),
    })
}

/// In seconds, and as a percentage of a core.
fn steady_cpu(watcher: &Watcher, window: Duration) -> Result<(f64, f64)> {
    let (before_seconds, start) = (watcher.cpu_seconds()?, Instant::now());
    sleep(window);
    let seconds = watcher.cpu_seconds()? - before_seconds;
    Ok((seconds, 100.0 * seconds / start.elapsed().as_secs_f64()))
}
