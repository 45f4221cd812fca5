//! Packs everything that the checks on a real GPU need, so that they run with no network.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use testbed::{MIB, RealRuntime, Torch, Workloads, gputrace_binary};

use crate::{host, repository};

const NAME: &str = "gpu-check";
const MAX_UNPACKED_BYTES: u64 = 60 * MIB;

#[derive(clap::Args)]
pub struct Options {
    /// Also unpack it and run it against the simulated GPU
    #[arg(long)]
    simulated: bool,
}

pub fn run(options: &Options) -> Result<()> {
    host::install(&[host::VENV])?;
    let target = repository().join("target");
    let archive = pack(&target)?;
    println!("Packed {} ({:.1} MiB).", archive.display(), archive.metadata()?.len() as f64 / MIB as f64);
    println!("On a GPU host, with the Python that has PyTorch if there is one:");
    println!("    tar xf {NAME}.tar.gz && python3 {NAME}/check.py\n");
    let reports = target.join(format!("{NAME}-reports"));
    if options.simulated {
        simulate(&archive, &reports)
    } else if host::has_gpu() {
        crate::run(Command::new("python3").arg(target.join(NAME).join("check.py")).arg("--out").arg(reports))
    } else {
        Ok(())
    }
}

/// Leaves a directory and an archive of it in `destination`, and gives the archive.
fn pack(destination: &Path) -> Result<PathBuf> {
    let directory = destination.join(NAME);
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    fs::create_dir_all(&directory)?;
    let runtime = RealRuntime::install()?;
    let mut files =
        vec![gputrace_binary()?, Workloads::scripted_with_real_runtime(&runtime)?, runtime.library];
    for source in [Workloads::build()?.directory, repository().join("tests").join(NAME)] {
        for entry in fs::read_dir(source)? {
            let entry = entry?;
            if entry.file_type()?.is_file() && !entry.file_name().as_encoded_bytes().starts_with(b".") {
                files.push(entry.path());
            }
        }
    }
    let mut total_bytes = 0;
    for (index, file) in files.iter().enumerate() {
        // GPUTRACE_BIN may call the binary anything.
        let name = file.file_name().filter(|_| index > 0).unwrap_or("gputrace".as_ref());
        total_bytes += fs::copy(file, directory.join(name))?;
    }
    ensure!(total_bytes < MAX_UNPACKED_BYTES, "the pack has grown to {} MiB", total_bytes / MIB);
    let archive = destination.join(format!("{NAME}.tar.gz"));
    crate::run(Command::new("tar").arg("-czf").arg(&archive).arg("-C").arg(destination).arg(NAME))?;
    Ok(archive)
}

/// Runs what is in the archive, so that a file missing from it shows.
fn simulate(archive: &Path, reports: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(testbed::cache_directory()?)?;
    crate::run(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(scratch.path()))?;
    let torch = Torch::install(&crate::torch_version()?)?;
    let gpu = torch.gpu()?;
    let mut command = gpu.command(&torch.python);
    crate::run(command.arg(scratch.path().join(NAME).join("check.py")).arg("--out").arg(reports))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pack_passes_on_the_simulator() -> Result<()> {
        let scratch = tempfile::tempdir_in(testbed::cache_directory()?)?;
        let reports = scratch.path().join("reports");
        simulate(&pack(scratch.path())?, &reports)?;
        let results: Vec<serde_json::Value> =
            serde_json::from_slice(&fs::read(reports.join("results.json"))?)?;
        assert!(results.iter().any(|result| result["verdict"] == "pass"), "every check was skipped");
        Ok(())
    }
}
