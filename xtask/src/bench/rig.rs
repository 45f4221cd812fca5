//! Gives a benchmark gputrace, its workloads and a scratch directory of its own.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;
use testbed::{Gpu, Process, RealDriver, Simulator, Torch, Workloads};

pub struct Rig {
    pub gputrace: PathBuf,
    pub workloads: Workloads,
    scratch: TempDir,
    pub is_quick: bool,
}

impl Rig {
    pub fn new(is_quick: bool) -> Result<Self> {
        Ok(Self {
            gputrace: testbed::gputrace_binary()?,
            workloads: Workloads::build()?,
            scratch: tempfile::tempdir_in(testbed::cache_directory()?)?,
            is_quick,
        })
    }

    pub fn rounds(&self, full: usize) -> usize {
        if self.is_quick { full.div_ceil(5) } else { full }
    }

    /// Copies a driver to where [`Rig::command`] finds it. Probes bind to a file, so on a copy
    /// nobody else's add to our times, and ours touch nobody else.
    pub fn use_driver(&self, library: &Path) -> Result<PathBuf> {
        let copy = self.scratch.path().join("libcuda.so.1");
        fs::copy(library, &copy)?;
        Ok(copy)
    }

    pub fn use_real_driver(&self) -> Result<PathBuf> {
        self.use_driver(&RealDriver::install()?.library)
    }

    /// A simulated machine with a copy of the driver, for the same reason.
    pub fn simulated_gpu(&self) -> Result<Gpu> {
        let mut simulator = Simulator::build()?;
        self.use_driver(&simulator.library("libcuda.so.1"))?;
        simulator.driver_directory = self.scratch.path().to_owned();
        simulator.gpu()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // With no device visible, calls fail at once on a GPU host too.
        command.env("LD_LIBRARY_PATH", self.scratch.path()).env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    /// A path in the scratch directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Returns once gputrace has attached. It leaves a report for the rig to take.
    pub fn attach(&self, gpu: &Gpu, pid: u64, options: &[&str]) -> Result<Process> {
        let mut command = gpu.command(&self.gputrace);
        command.args(self.report_options()).args(options).args(["--pid", &pid.to_string()]);
        let mut tracer = Process::spawn(&mut command)?;
        tracer.expect_on_stderr("gputrace: attached to")?;
        Ok(tracer)
    }

    /// The options that make gputrace write what [`Rig::take_report`] reads.
    pub fn report_options(&self) -> [PathBuf; 2] {
        ["--output".into(), self.scratch.path().join("report.json")]
    }

    pub fn take_unchecked_report(&self) -> Result<Value> {
        let [_, path] = self.report_options();
        let report: Value = serde_json::from_slice(&fs::read(&path).context("gputrace wrote no report")?)?;
        fs::remove_file(path)?;
        Ok(report)
    }

    /// Refuses the report of a run that was cheap because it missed something.
    pub fn take_report(&self) -> Result<Value> {
        let report = self.take_unchecked_report()?;
        let coverage = &report["coverage"];
        ensure!(coverage["lost_events"] == 0, "gputrace lost {} events", coverage["lost_events"]);
        for source in coverage["sources"].as_array().context("the report lists no sources")? {
            ensure!(source["active"] == true || source["name"] == "nvml", "a probe was off: {source}");
        }
        Ok(report)
    }
}

/// PyTorch training on a simulated GPU, for as many steps as it is told.
pub struct Training {
    pub gpu: Gpu,
    pub torch: Torch,
}

impl Training {
    pub fn prepare() -> Result<Self> {
        let torch = Torch::install(&crate::torch_version()?)?;
        Ok(Self { gpu: torch.gpu()?, torch })
    }

    /// Starts the job behind `wrapper`, and gives its pid once it has warmed up.
    pub fn start(&self, rig: &Rig, wrapper: &[PathBuf]) -> Result<(Process, u64)> {
        let job = [self.torch.python.clone(), "-B".into(), crate::repository().join("tests/bench/steps.py")];
        let words = [wrapper, &job].concat();
        let mut command = self.gpu.command(&words[0]);
        let mut process =
            Process::spawn(command.args(&words[1..]).env("PYTHONPATH", &rig.workloads.directory))?;
        let pid = process.expect("ready")?.parse()?;
        Ok((process, pid))
    }

    /// Has the job take some steps, and gives its counters and `step_seconds`.
    pub fn advance(job: &mut Process, steps: usize) -> Result<Value> {
        job.send(&steps.to_string())?;
        Ok(serde_json::from_str(&format!("{{{}", job.expect("{")?))?)
    }

    pub fn ensure_was_read(report: &Value, counters: &Value) -> Result<()> {
        let traced = &report["tree"]["peak"]["torch_allocated"];
        let own = &counters["devices"][0]["peak_allocated_bytes"];
        ensure!(traced["bytes"] == *own, "gputrace gave {traced} for PyTorch's peak of {own}");
        Ok(())
    }
}

/// The value in the first `name: value` line of a file under /proc.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}
