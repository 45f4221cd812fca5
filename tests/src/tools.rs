//! Runs the outside programs that provisioning needs, and finds the sources they are given.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The first file of that name on `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}

/// Runs a command and gives its output; what it said on standard error becomes the error.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}; is it installed?"))?;
    ensure!(
        output.status.success(),
        "{program} failed ({}):\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Makes an environment at `root/prefix`, from packages and options of `micromamba create`.
pub(crate) fn install_from_conda_forge(root: &Path, arguments: &[&str]) -> Result<()> {
    run(Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--always-copy"])
        .args(["--override-channels", "--channel", "conda-forge"])
        .arg("--prefix")
        .arg(root.join("prefix"))
        .args(arguments))
    .map(drop)
}

pub(crate) const C_FLAGS: &[&str] = &[
    "-O2",
    "-std=gnu11",
    "-D_GNU_SOURCE",
    "-Wall",
    "-Wextra",
    "-Wno-unused-parameter",
    "-pthread",
    "-fvisibility=hidden",
    // Out-parameters are written through both pointer and integer types, as CUDA's callers do.
    "-fno-strict-aliasing",
    // No two of NVIDIA's exports share an address, and none begins with a landing pad.
    "-fno-ipa-icf",
    "-fcf-protection=none",
];

pub(crate) fn gcc(output: &Path) -> Command {
    let mut command = Command::new("gcc");
    command.args(C_FLAGS).arg("-o").arg(output);
    command
}

pub(crate) fn source_path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

/// The files directly in `directory`, sorted.
pub(crate) fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(directory)
        .with_context(|| format!("cannot list {}", directory.display()))?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    files.retain(|path| path.is_file());
    files.sort();
    Ok(files)
}

/// This crate's files with that extension, directly in the given directories.
pub(crate) fn sources(directories: &[&str], extension: &str) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for directory in directories {
        files.extend(files_in(&source_path(directory))?);
    }
    files.retain(|path| path.extension() == Some(OsStr::new(extension)));
    Ok(files)
}

/// The content of every file directly in the given directories, to tell when one changes.
pub(crate) fn contents(directories: &[&str]) -> Result<Vec<Vec<u8>>> {
    let mut contents = Vec::new();
    for directory in directories {
        for file in files_in(&source_path(directory))? {
            contents.push(fs::read(file)?);
        }
    }
    Ok(contents)
}
