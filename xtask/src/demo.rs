//! Traces a small training run, as a user would.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use testbed::{MIB, Torch, Workloads, gputrace_binary};

use crate::host;

/// The pauses make the run long enough for the polled figures too.
const TRAINING: [&str; 6] = ["--steps", "20", "--workers", "2", "--pause-ms", "100"];
const SIMULATED: &str = "SIMULATED GPU: PyTorch, its allocator, the probes and host memory are real; \
    the driver and NVML are stand-ins.";

#[derive(clap::Args)]
pub struct Options {
    /// Use the simulated GPU even if there is a real one
    #[arg(long)]
    simulated: bool,
}

pub fn run(options: &Options) -> Result<()> {
    host::install(&[host::VENV])?;
    let gputrace = gputrace_binary()?;
    let train_py = Workloads::build()?.train_py;
    let version = crate::torch_version()?;
    let (python, simulated_gpu) = if options.simulated || !host::has_gpu() {
        let torch = Torch::install(&version)?;
        (torch.python.clone(), Some(torch.gpu()?))
    } else {
        (python_for_gpu(&version)?, None)
    };

    let mut words = vec![gputrace.as_os_str(), OsStr::new("--"), python.as_os_str(), train_py.as_os_str()];
    if !host::is_root() && host::can_sudo() {
        words.insert(0, OsStr::new("sudo"));
    }
    let mut command = match &simulated_gpu {
        Some(gpu) => gpu.command(words[0]),
        None => Command::new(words[0]),
    };
    let label = if simulated_gpu.is_some() { SIMULATED } else { "Real GPU." };
    println!("$ gputrace -- python train.py {}\n{label}\n", TRAINING.join(" "));
    let output = command.args(&words[1..]).args(TRAINING).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the traced run failed: {}", output.status);

    let own: Value = serde_json::from_slice(&output.stdout).context("the job printed no counters")?;
    let mib =
        |name: &str| own["devices"][0][name].as_f64().map(|bytes| bytes / MIB as f64).context("no peak");
    println!(
        "\nPyTorch's own peaks, from inside the job: {:.1} MiB allocated, {:.1} MiB reserved.\n{label}",
        mib("peak_allocated_bytes")?,
        mib("peak_reserved_bytes")?
    );
    Ok(())
}

/// The user's Python if its PyTorch reaches the GPU, or else a new one with NVIDIA's own libraries.
fn python_for_gpu(torch_version: &str) -> Result<PathBuf> {
    let reaches_gpu =
        |python: &Path| host::succeeds(Command::new(python).args(["-c", "import torch; torch.cuda.init()"]));
    let environment = testbed::cache_directory()?.join(format!("torch-{torch_version}-for-gpu"));
    let python = environment.join("bin/python");
    if let Some(ready) = [Path::new("python3"), &python].into_iter().find(|python| reaches_gpu(python)) {
        return Ok(ready.to_owned());
    }
    eprintln!("xtask: installing PyTorch {torch_version} and its CUDA libraries, a few gigabytes");
    crate::run(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
    let package = format!("torch=={torch_version}");
    crate::run(Command::new(&python).args(["-m", "pip", "install", "--quiet", &package]))?;
    ensure!(
        reaches_gpu(&python),
        "PyTorch {torch_version} cannot use this GPU or driver; name a version that can in \
         GPUTRACE_TORCH_VERSIONS, or pass --simulated"
    );
    Ok(python)
}
