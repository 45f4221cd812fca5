//! Compiles the C workload, and puts the Python ones where any user can read them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::RealRuntime;
use crate::cache::provision;
use crate::tools::{C_FLAGS, contents, gcc, run, source_path, sources};

const SOURCE_DIRECTORIES: &[&str] = &["workloads", "workloads/scripted", "sim/common", "sim/runtime"];

/// Programs to trace. Each explains itself with `--help`, and none depends on the simulator.
#[derive(Clone, Debug)]
pub struct Workloads {
    /// Holds all of them, and nothing that is tied to this machine.
    pub directory: PathBuf,
    /// Runs a script of memory and process operations.
    pub scripted: PathBuf,
    /// The same, stripped, with the simulated runtime linked in.
    pub scripted_static: PathBuf,
    /// Holds counters like PyTorch's, and starts in an instant.
    pub counters: PathBuf,
    /// Trains a small transformer.
    pub train_py: PathBuf,
    /// Runs a script of tensor operations.
    pub tensors_py: PathBuf,
}

impl Workloads {
    pub fn build() -> Result<Self> {
        let directory = provision("workloads", inputs()?, |directory| {
            let workloads = Self::at(directory);
            run(compile(&workloads.scripted)?.arg("-ldl"))?;
            run(compile(&workloads.scripted_static)?
                .args(["-s", "-DSTATIC_RUNTIME", "-DRUNTIME_MAJOR=13"])
                .args(sources(&["sim/runtime"], "c")?)
                .arg("-ldl"))?;
            run(gcc(&workloads.counters).arg("-rdynamic").arg(source_path("workloads/counters.c")))?;
            for script in sources(&["workloads"], "py")? {
                fs::copy(&script, directory.join(script.file_name().unwrap_or_default()))?;
            }
            Ok(())
        })?;
        Ok(Self::at(&directory))
    }

    /// The scripted workload, stripped, with NVIDIA's own runtime linked in.
    pub fn scripted_with_real_runtime(runtime: &RealRuntime) -> Result<PathBuf> {
        const PROGRAM: &str = "workload-cudart";
        let inputs = (inputs()?, &runtime.static_archive);
        let directory = provision(PROGRAM, inputs, |directory| {
            run(compile(&directory.join(PROGRAM))?
                .args(["-s", "-DSTATIC_RUNTIME"])
                .arg(&runtime.static_archive)
                .args(["-ldl", "-lrt"]))
            .map(drop)
        })?;
        Ok(directory.join(PROGRAM))
    }

    fn at(directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
            scripted: directory.join("workload"),
            scripted_static: directory.join("workload-static"),
            counters: directory.join("counters"),
            train_py: directory.join("train.py"),
            tensors_py: directory.join("tensors.py"),
        }
    }
}

fn inputs() -> Result<impl std::hash::Hash> {
    let recipe = (C_FLAGS, include_str!("workloads.rs"));
    Ok((contents(SOURCE_DIRECTORIES)?, recipe))
}

fn compile(program: &Path) -> Result<Command> {
    let mut command = gcc(program);
    command.args(sources(&["workloads/scripted"], "c")?);
    Ok(command)
}
