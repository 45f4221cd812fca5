//! Runs a daemon as the first process of a PID namespace, so that it meets only the jobs put there.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::PathBuf,
};

use anyhow::{Context, Result};
use tempfile::TempDir;
use testbed::{Gpu, Process};

use super::{Rig, rig::field};

pub const DEVICES: u64 = 8;

/// Dropping it ends every process in the namespace.
pub struct Daemon {
    _unshare: Process,
    /// As this process sees it.
    pid: u32,
    address: String,
    gpu: Gpu,
    scripted: PathBuf,
    pub history: TempDir,
}

impl Daemon {
    pub fn start(rig: &Rig, options: &[&str]) -> Result<Self> {
        let gpu = rig.simulated_gpu()?.with("GPUSIM_DEVICES", DEVICES.to_string());
        let gpu = gpu.with("GPUSIM_CONTEXT_MIB", "16").with("GPUSIM_INIT_MS", "0");
        let history = tempfile::tempdir_in(testbed::cache_directory()?)?;
        let mut command = gpu.command("unshare");
        command.args(["--pid", "--mount-proc", "--kill-child"]).arg(&rig.gputrace);
        command.args(["daemon", "--listen", "127.0.0.1:0", "--history"]).arg(history.path()).args(options);
        let mut unshare = Process::spawn(&mut command)?;
        let address = unshare.expect_on_stderr("gputrace: serving http://")?.replace("/metrics", "");
        let pid =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", unshare.pid()))?.trim().parse()?;
        Ok(Self { _unshare: unshare, pid, address, gpu, scripted: rig.workloads.scripted.clone(), history })
    }

    /// Starts the scripted workload beside the daemon.
    pub fn run(&self, script: &str) -> Result<Process> {
        let mut command = self.gpu.command("nsenter");
        command.args(["--pid", "--mount", "--target", &self.pid.to_string()]);
        Process::spawn(command.arg(&self.scripted).arg(script))
    }

    pub fn scrape(&self) -> Result<Page> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        Ok(Page(reply.split_once("\r\n\r\n").context("the daemon's reply has no body")?.1.to_owned()))
    }

    /// Of its threads, to the nanosecond.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let mut cpu_ns = 0;
        for task in fs::read_dir(format!("/proc/{}/task", self.pid))? {
            let counts = fs::read_to_string(task?.path().join("schedstat"))?;
            cpu_ns += counts.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
        Ok(cpu_ns as f64 / 1e9)
    }

    /// A size in its `status` file, such as `VmRSS`.
    pub fn memory_mib(&self, name: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid))?;
        let kib = field(&status, name).with_context(|| format!("the daemon has no {name}"))?;
        Ok(kib.trim_end_matches(" kB").parse::<f64>()? / 1024.0)
    }

    pub fn descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.pid))?.count())
    }
}

pub struct Page(String);

impl Page {
    /// The value of each series whose name starts so.
    pub fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = f64> + 'a {
        let series = self.0.lines().filter(move |line| !line.starts_with('#') && line.starts_with(name));
        series.filter_map(|line| line.rsplit(' ').next()?.parse().ok())
    }

    pub fn sum(&self, name: &str) -> u64 {
        self.values(name).sum::<f64>() as u64
    }
}
