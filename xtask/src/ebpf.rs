//! Builds the eBPF objects that are committed, so that users need no BPF toolchain.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

use crate::{cargo, repository};

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
/// The last release that borrows rustc's own LLVM.
const LINKER_VERSION: &str = "0.10.4";
/// Atomics that return a value need CPU level 3.
const FLAGS: [&str; 2] = ["-Ctarget-cpu=v3", "-Zlocation-detail=none"];
const OBJECTS: &str = "tracer/ebpf";
const INPUT_HASH: &str = "tracer/ebpf/inputs.sha256";

#[derive(clap::Args)]
pub struct Options {
    /// Write nothing; run clippy on the programs, and fail if the committed objects differ
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let tools = Toolchain::install()?;
    for architecture in ARCHITECTURES {
        let built = tools.build(architecture)?;
        let committed = repository().join(OBJECTS).join(format!("{architecture}.o"));
        if options.check {
            crate::run(tools.cargo("clippy", architecture).args(["--", "--deny", "warnings"]))?;
            ensure!(
                fs::read(&committed)? == built,
                "{} is not what its sources give; run `cargo xtask build-ebpf` and commit the result",
                committed.display()
            );
        } else {
            fs::write(committed, built)?;
        }
    }
    if !options.check {
        fs::write(repository().join(INPUT_HASH), input_hash()?)?;
    }
    Ok(())
}

struct Toolchain {
    linker: PathBuf,
    library_sources: PathBuf,
}

impl Toolchain {
    fn install() -> Result<Self> {
        let cache = testbed::cache_directory()?;
        let linker_root = cache.join(format!("bpf-linker-{LINKER_VERSION}"));
        let linker = linker_root.join("bin/bpf-linker");
        if !linker.exists() {
            let install = ["install", "bpf-linker", "--locked", "--version", LINKER_VERSION, "--root"];
            crate::run(cargo().args(install).arg(&linker_root))?;
        }
        Ok(Self { linker, library_sources: library_sources(&cache)? })
    }

    fn cargo(&self, verb: &str, architecture: &str) -> Command {
        let mut flags = vec![
            format!("--cfg=bpf_target_arch=\"{architecture}\""),
            format!("-Clinker={}", self.linker.display()),
        ];
        flags.extend(FLAGS.map(String::from));
        let mut command = cargo();
        command
            .args([verb, "--locked", "--package", "tracer-ebpf", "--profile", "ebpf"])
            .args(["--target", "bpfel-unknown-none", "-Zbuild-std=core", "--target-dir"])
            .arg(target_directory(architecture))
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library_sources)
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        command
    }

    fn build(&self, architecture: &str) -> Result<Vec<u8>> {
        crate::run(&mut self.cargo("build", architecture))?;
        Ok(fs::read(target_directory(architecture).join("bpfel-unknown-none/ebpf/tracer-ebpf"))?)
    }
}

fn target_directory(architecture: &str) -> PathBuf {
    repository().join("target/ebpf").join(architecture)
}

/// The standard library's sources: rustup's component, or conda-forge's copy of it.
fn library_sources(cache: &Path) -> Result<PathBuf> {
    const INSIDE: &str = "lib/rustlib/src/rust/library";
    let rustc = |arguments: &[&str]| -> Result<String> {
        let output = Command::new("rustc").args(arguments).output().context("cannot run rustc")?;
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    };
    let own = Path::new(&rustc(&["--print", "sysroot"])?).join(INSIDE);
    if own.exists() {
        return Ok(own);
    }
    let version = rustc(&["--version"])?.split(' ').nth(1).context("rustc gave no version")?.to_owned();
    let prefix = cache.join(format!("rust-src-{version}"));
    if !prefix.join(INSIDE).exists() {
        let create = ["create", "--yes", "--quiet", "--channel", "conda-forge", "--no-deps", "--prefix"];
        crate::run(Command::new("micromamba").args(create).arg(&prefix).arg(format!("rust-src={version}")))
            .context("the standard library's sources are missing; run `rustup component add rust-src`")?;
    }
    Ok(prefix.join(INSIDE))
}

/// Covers all that the objects are made from, so that staleness shows without the BPF toolchain.
fn input_hash() -> Result<String> {
    let mut files = Vec::new();
    for package in ["tracer-common", "tracer-ebpf"] {
        files.push(repository().join(package).join("Cargo.toml"));
        for entry in WalkDir::new(repository().join(package).join("src")) {
            files.extend(Some(entry?).filter(|entry| entry.file_type().is_file()).map(DirEntry::into_path));
        }
    }
    files.sort();
    let mut hash = Sha256::new_with_prefix(FLAGS.concat() + LINKER_VERSION);
    for file in files {
        hash.update(fs::read(file)?);
    }
    let lock = fs::read_to_string(repository().join("Cargo.lock"))?;
    for package in lock.split("[[package]]").filter(|entry| entry.contains("name = \"aya-")) {
        hash.update(package.lines().take(3).collect::<String>());
    }
    Ok(format!("{:x}\n", hash.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_objects_are_not_stale() {
        let recorded = fs::read_to_string(repository().join(INPUT_HASH)).unwrap();
        assert_eq!(recorded, input_hash().unwrap(), "run `cargo xtask build-ebpf`");
    }
}
