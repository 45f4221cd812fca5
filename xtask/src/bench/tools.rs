//! Attaches gputrace or one of its peers to a running job, and takes its answer and its cost.

use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;
use testbed::{Gpu, Peers, Process};

use super::{
    Rig,
    footprint::{children, cpu_seconds},
    scale::{await_usage, used_cpu_seconds},
};

#[derive(Clone, Copy, PartialEq)]
pub struct Tool {
    pub name: &'static str,
    /// For `tests/bench/peers.py`: the peer, and its interval in seconds.
    arguments: [&'static str; 2],
}

pub const GPUTRACE: Tool = Tool { name: "gputrace", arguments: ["", ""] };
pub const LOOP: Tool = Tool { name: "psutil and NVML loop, 10 ms", arguments: ["loop", "0.01"] };
/// The packaged peers run at their default and at a faster interval; gpu_tracker refuses any below 0.1 s.
pub const TOOLS: [Tool; 6] = [
    GPUTRACE,
    LOOP,
    Tool { name: "nvitop, 1 s", arguments: ["nvitop", "1"] },
    Tool { name: "nvitop, 10 ms", arguments: ["nvitop", "0.01"] },
    Tool { name: "gpu_tracker, 1 s", arguments: ["gpu_tracker", "1"] },
    Tool { name: "gpu_tracker, 0.1 s", arguments: ["gpu_tracker", "0.1"] },
];

pub struct Watcher<'a> {
    rig: &'a Rig,
    tool: Tool,
    process: Process,
}

pub struct Answer {
    /// gputrace's report, or a peer's `gpu_bytes` and `host_bytes`.
    pub json: Value,
    /// From its start to its exit.
    pub cpu_seconds: f64,
}

impl Tool {
    /// Returns once the tool is watching.
    pub fn attach<'a>(self, rig: &'a Rig, peers: &Peers, gpu: &Gpu, pid: u64) -> Result<Watcher<'a>> {
        if self == GPUTRACE {
            return Ok(Watcher { rig, tool: self, process: rig.attach(gpu, pid, &[])? });
        }
        let mut command = gpu.command(&peers.python);
        command
            .arg(crate::repository().join("tests/bench/peers.py"))
            .args(self.arguments)
            .arg(pid.to_string());
        // gpu_tracker keeps a file in its working directory.
        let mut process =
            Process::spawn(command.env("PATH", &peers.smi_directory).current_dir(rig.path("")))?;
        process.expect("watching")?;
        Ok(Watcher { rig, tool: self, process })
    }
}

impl Watcher<'_> {
    /// So far, with that of the processes that it has started.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let pid = self.process.pid();
        [pid]
            .into_iter()
            .chain(children(pid)?)
            .map(|pid| Ok(cpu_seconds(pid)? + reaped_cpu_seconds(pid)?))
            .sum()
    }

    pub fn stop(mut self) -> Result<Answer> {
        if self.tool == GPUTRACE { self.process.signal(Signal::INT) } else { self.process.send("") }?;
        let cpu_seconds = used_cpu_seconds(&await_usage(self.process.pid())?);
        let output = self.process.finish(0)?;
        if self.tool == GPUTRACE {
            return Ok(Answer { json: self.rig.take_report()?, cpu_seconds });
        }
        // A peer that logs an error and goes on would be shown as cheap or wrong through our fault.
        ensure!(!output.to_string().contains("Traceback"), "{} met an error:\n{output}", self.tool.name);
        let json = output.json_lines().pop().with_context(|| format!("{} gave no peaks", self.tool.name))?;
        Ok(Answer { json, cpu_seconds })
    }
}

/// Of the children that it has waited for, such as each `nvidia-smi`.
fn reaped_cpu_seconds(pid: u64) -> Result<f64> {
    /// `cutime` and `cstime` are the 16th and 17th fields, and the name is the second.
    const FIELDS_BETWEEN: usize = 13;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    let ticks = fields.skip(FIELDS_BETWEEN).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
    Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
}
