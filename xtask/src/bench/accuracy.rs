//! Gives each tool jobs whose peaks are known, and sees how far off its answers are.

use std::{fs, path::Path, thread::sleep, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use testbed::{GIB, Gpu, MIB, Peers, Process};

use super::{
    Outcome, Rig, Row, Verdict,
    cost_page::table,
    tools::{GPUTRACE, TOOLS, Tool},
};

const TARGET_HOST_PERCENT: f64 = 1.0;

struct Case {
    name: &'static str,
    /// Each `rss` prints the kernel's count at that process's peak.
    script: &'static str,
    /// How many processes end by saying `held`, and for how long the tool then goes on watching.
    holders: usize,
    hold_ms: u64,
    allocated_bytes: u64,
    contexts: u64,
    /// The peak, from those counts in order.
    host_bytes: fn(&[u64]) -> u64,
}

const CASES: [Case; 4] = [
    Case {
        name: "A spike",
        script: "device 0 alloc base 1G touch floor 64M sleep 650 alloc spike 2G sleep 1 free spike \
                 touch pages 256M rss free pages wait held",
        holders: 1,
        hold_ms: 600,
        allocated_bytes: 3 * GIB,
        contexts: 1,
        host_bytes: |counts| counts[0],
    },
    Case {
        name: "Children in turn",
        script: "rss fork { exec { device 0 alloc a 1G touch b 128M rss sleep 300 } } join \
                 fork { exec { device 0 alloc a 3G touch b 256M rss sleep 300 } } join \
                 fork { exec { device 0 alloc a 2G touch b 192M rss sleep 300 } } join wait held",
        holders: 1,
        hold_ms: 0,
        allocated_bytes: 3 * GIB,
        contexts: 1,
        host_bytes: |counts| counts[0] + counts[2],
    },
    Case {
        name: "Children together",
        script: "repeat 4 { fork { exec { device 0 alloc a 1G touch b 128M rss wait held } } } rss join",
        holders: 4,
        hold_ms: 1300,
        allocated_bytes: 4 * GIB,
        contexts: 4,
        host_bytes: |counts| counts.iter().sum(),
    },
    Case {
        name: "Forked workers",
        script: "device 0 alloc a 1G touch b 256M rss repeat 4 { fork { rewrite b 32M wait held } } join",
        holders: 4,
        hold_ms: 3000,
        allocated_bytes: GIB,
        contexts: 1,
        host_bytes: |counts| counts[0] + 4 * 32 * MIB,
    },
];

impl Case {
    fn gpu_bytes(&self) -> u64 {
        self.allocated_bytes + self.contexts * Gpu::CONTEXT_BYTES
    }
}

struct Run {
    answer: Value,
    true_host_bytes: u64,
    gnu_time_bytes: u64,
}

pub fn run(rig: &Rig) -> Result<Outcome> {
    let (peers, gnu_time) = (Peers::install()?, Peers::install_gnu_time()?);
    let names =
        ["Case", "Memory", "Truth"].into_iter().chain(TOOLS.map(|tool| tool.name)).chain(["GNU time"]);
    let (mut gpu_rows, mut host_rows) = (vec![names.map(str::to_owned).collect()], Vec::new());
    let (mut worst_gpu_bytes, mut worst_host_percent) = (0, 0.0_f64);
    for case in &CASES {
        let runs = TOOLS.iter().map(|&tool| watch(rig, &peers, &gnu_time, tool, case));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        let opening =
            |memory: &str, bytes| vec![case.name.into(), memory.into(), format!("{} MiB", bytes / MIB)];
        let (mut gpu_row, mut host_row) =
            (opening("GPU", case.gpu_bytes()), opening("host", runs[0].true_host_bytes));
        for (tool, run) in TOOLS.into_iter().zip(&runs) {
            let [gpu_bytes, host_bytes] = peaks(tool, &run.answer)?;
            gpu_row.push(show(gpu_bytes, case.gpu_bytes()));
            host_row.push(show(host_bytes, run.true_host_bytes));
            if tool == GPUTRACE {
                let allocated_bytes = bytes(&run.answer["tree"]["peak"]["gpu_allocations"]["bytes"])?;
                worst_gpu_bytes = worst_gpu_bytes
                    .max(gpu_bytes.abs_diff(case.gpu_bytes()))
                    .max(allocated_bytes.abs_diff(case.allocated_bytes));
                worst_host_percent =
                    worst_host_percent.max(percent_off(host_bytes, run.true_host_bytes).abs());
            } else {
                let is_blind = case.holders > 1 && gpu_bytes.min(host_bytes) == 0;
                ensure!(!is_blind, "{} saw nothing of a steady job, so it is set up wrongly", tool.name);
            }
        }
        gpu_row.push("no figure".to_owned());
        host_row.push(show(runs[0].gnu_time_bytes, runs[0].true_host_bytes));
        gpu_rows.push(gpu_row);
        host_rows.push(host_row);
    }
    Ok(Outcome {
        rows: vec![
            Row {
                work: "Known peaks on the GPU",
                target: "0 bytes off".to_owned(),
                measured: format!("{worst_gpu_bytes} bytes off in the worst of {} cases", CASES.len()),
                verdict: Verdict::met_if(worst_gpu_bytes == 0),
            },
            Row {
                work: "Known peaks on the host",
                target: format!("under {TARGET_HOST_PERCENT}% off"),
                measured: format!("{worst_host_percent:.2}% off in the worst case"),
                verdict: Verdict::met_if(worst_host_percent < TARGET_HOST_PERCENT),
            },
        ],
        method: describe() + &table("each tool's error", &[gpu_rows, host_rows].concat()),
    })
}

fn describe() -> String {
    format!(
        "each tool watches one run of each case, a C program on the simulated GPU, so a poller may catch a spike \
         by luck. The spike lasts 1 ms on the GPU, and on the host as long as its pages take to touch. Three \
         children in turn last 0.3 s each, four together 1.3 s, and four workers that each rewrite an eighth of \
         their parent's pages 3 s. The GPU's truth is arithmetic, contexts included, and is held against \
         gputrace's `gpu_process`, the loop's and gpu_tracker's sums over the tree, and nvitop's peak for the \
         card; `gpu_allocations` must be exact too. The host's truth is from the job's page tables, with the \
         workers' shared pages counted once. gputrace gives the figure that its summary leads with; the loop the \
         summed RSS; nvitop each GPU process's own peak RSS, added up here; gpu_tracker private pages and an \
         estimate of shared ones; GNU time the largest single process. The peers are `{}` from PyPI and `{}` \
         from Debian, driven by `tests/bench/peers.py` over the simulated NVML; 1 s is their default. \
         gpu_tracker runs a simulated `nvidia-smi`, and a real one is far slower.",
        Peers::PACKAGES.join("`, `"),
        Peers::GNU_TIME_PACKAGE,
    )
}

/// GNU time cannot attach, so it is the parent of every job, outside the tree that is watched.
fn watch(rig: &Rig, peers: &Peers, gnu_time: &Path, tool: Tool, case: &Case) -> Result<Run> {
    let (gpu, time_file) = (rig.simulated_gpu()?, rig.path("time"));
    let mut command = gpu.command(gnu_time);
    command.args(["--format=%M", "--output"]).arg(&time_file).arg(&rig.workloads.scripted);
    let mut job = Process::spawn(command.args(["wait ready", case.script]))?;
    let watcher = tool.attach(rig, peers, &gpu, job.expect("ready")?.parse()?)?;
    job.send("")?;
    (0..case.holders).try_for_each(|_| job.expect("held").map(drop))?;
    sleep(Duration::from_millis(case.hold_ms));
    Ok(Run {
        answer: watcher.stop()?.json,
        true_host_bytes: (case.host_bytes)(&job.finish(0)?.numbers("rss")),
        gnu_time_bytes: 1024 * fs::read_to_string(time_file)?.trim().parse::<u64>()?,
    })
}

/// On the GPU, and on the host.
fn peaks(tool: Tool, answer: &Value) -> Result<[u64; 2]> {
    if tool != GPUTRACE {
        return Ok([bytes(&answer["gpu_bytes"])?, bytes(&answer["host_bytes"])?]);
    }
    let tree = &answer["tree"];
    let host = if tree["rss_misleads"] == true { "host_pss" } else { "host_rss" };
    Ok([bytes(&tree["peak"]["gpu_process"]["bytes"])?, bytes(&tree["peak"][host]["bytes"])?])
}

fn bytes(figure: &Value) -> Result<u64> {
    figure.as_u64().context("a tool gave no figure")
}

fn percent_off(bytes: u64, true_bytes: u64) -> f64 {
    100.0 * (bytes as f64 / true_bytes as f64 - 1.0)
}

fn show(bytes: u64, true_bytes: u64) -> String {
    if bytes == true_bytes { "0".to_owned() } else { format!("{:+.1}%", percent_off(bytes, true_bytes)) }
}
