//! Finds the longest that each tool holds up a large process's `mmap`.

use std::{process::Command, thread::sleep, time::Duration};

use anyhow::Result;
use testbed::{Peers, Process};

use super::{
    Outcome, Rig, Row, Verdict,
    cost_page::table,
    statistics::quantile,
    tools::{GPUTRACE, TOOLS},
};

const TARGET_EXTRA_MS: f64 = 5.0;
const RESIDENT_GIB: u64 = 8;
/// Takes in two looks of the slowest tool.
const WINDOW: Duration = Duration::from_millis(1500);

pub fn run(rig: &Rig) -> Result<Outcome> {
    let (peers, gpu) = (Peers::install()?, rig.simulated_gpu()?);
    let mut job = Process::spawn(&mut gpu.command(&rig.workloads.scripted))?;
    job.send(&format!("device 0 alloc a 1G touch pages {RESIDENT_GIB}G say ready"))?;
    // Or the figure would be how long the scheduler lent the job's CPU to something else.
    crate::run(Command::new("chrt").args(["--fifo", "--pid", "1", &job.expect("ready")?]))?;

    let rounds = rig.rounds(3);
    let mut samples_ms: Vec<_> =
        [None].into_iter().chain(TOOLS.map(Some)).map(|it| (it, Vec::new())).collect();
    for _ in 0..rounds {
        for (tool, samples_ms) in &mut samples_ms {
            job.send("say timing time-mmap")?;
            job.expect("timing")?;
            let watcher = tool.map(|tool| tool.attach(rig, &peers, &gpu, job.pid())).transpose()?;
            sleep(WINDOW);
            watcher.map(|watcher| watcher.stop()).transpose()?;
            job.send("")?;
            samples_ms.push(job.expect("slowest")?.parse::<f64>()? / 1e6);
        }
    }
    job.finish(0)?;

    let mut rows = vec![["Tool", "Slowest, median round", "Slowest, worst round"].map(str::to_owned).into()];
    let (mut bare_ms, mut our_ms) = ([0.0; 2], [0.0; 2]);
    for (tool, samples_ms) in &samples_ms {
        let [median_ms, worst_ms] = [0.5, 1.0].map(|fraction| quantile(samples_ms, fraction));
        let name = tool.map_or("untraced", |tool| tool.name);
        rows.push(vec![name.to_owned(), format!("{median_ms:.2} ms"), format!("{worst_ms:.2} ms")]);
        match *tool {
            None => bare_ms = [median_ms, worst_ms],
            Some(GPUTRACE) => our_ms = [median_ms, worst_ms],
            Some(_) => {}
        }
    }
    let [extra_ms, worst_extra_ms] = [0, 1].map(|at| our_ms[at] - bare_ms[at]);
    Ok(Outcome {
        rows: vec![Row {
            work: "The slowest `mmap` of a process with 8 GiB resident",
            target: format!("at most {TARGET_EXTRA_MS} ms more"),
            measured: format!("{extra_ms:+.2} ms in the median round, {worst_extra_ms:+.2} ms in the worst"),
            verdict: match (extra_ms <= TARGET_EXTRA_MS, worst_extra_ms <= TARGET_EXTRA_MS) {
                (true, true) => Verdict::Met,
                (false, false) => Verdict::Missed,
                _ => Verdict::Unresolved,
            },
        }],
        method: format!(
            "a C program with a GPU context and {RESIDENT_GIB} GiB in small pages maps and unmaps a page every \
             0.1 ms at real-time priority, and keeps the longest wall time of a pair. In each of {rounds} rounds the \
             tools of `accuracy` in turn attach, watch for {WINDOW:?} and detach, all of which counts. gpu_tracker \
             walks the page tables through `smaps`, which on Linux 7.3 holds up no other mapping. gputrace has its \
             defaults; [with `--pss` or forked workers](figures.md#host-memory) it does hold up the job.{}",
            table("stalls under each tool", &rows),
        ),
    })
}
