//! Makes the tarball and the .deb, with a binary that runs on an old glibc.

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use clap_complete::Shell;
use testbed::{OldGlibc, find_program};
use walkdir::WalkDir;

use crate::{cargo, repository};

pub const TOOLS: [&str; 2] = ["dpkg-deb", "micromamba"];

const VERSION: &str = env!("CARGO_PKG_VERSION");
const UNIT: &str = "gputrace.service";
const DEBIAN_SCRIPTS: [(&str, &str); 3] = [
    ("postinst", include_str!("package/postinst")),
    ("prerm", include_str!("package/prerm")),
    ("postrm", include_str!("package/postrm")),
];

/// What differs between a system package and a local installation.
struct Layout {
    prefix: &'static str,
    zsh_completions: &'static str,
}

const SYSTEM: Layout = Layout { prefix: "/usr", zsh_completions: "share/zsh/vendor-completions" };
const LOCAL: Layout = Layout { prefix: "/usr/local", zsh_completions: "share/zsh/site-functions" };

pub fn run() -> Result<()> {
    pack()?.iter().for_each(|package| println!("{}", package.display()));
    Ok(())
}

/// Gives the tarball and the .deb.
pub fn pack() -> Result<[PathBuf; 2]> {
    for tool in TOOLS {
        find_program(tool).with_context(|| format!("packaging needs {tool}; install it and try again"))?;
    }
    let destination = repository().join("target/package");
    fs::create_dir_all(&destination)?;
    let stage = tempfile::tempdir_in(&destination)?;
    let binary = stage.path().join("gputrace");
    link(&binary)?;
    Ok([tarball(&binary, stage.path(), &destination)?, deb(&binary, stage.path(), &destination)?])
}

/// Only the last step differs from a release build, whose libraries are reused and whose binary
/// stays. They name no symbol versions, and one that the old glibc lacks fails the link.
fn link(binary: &Path) -> Result<()> {
    let glibc = OldGlibc::install()?;
    let mut command = cargo();
    command.args(["rustc", "--locked", "--release", "--package=gputrace", "--bin=gputrace", "--"]);
    command.arg("-Cstrip=symbols").arg(format!("--emit=link={}", binary.display()));
    let sysroot = glibc.sysroot.display();
    // Without -B, gcc finds this machine's libraries and start files before the sysroot's.
    command.args([format!("-Clink-arg=--sysroot={sysroot}"), format!("-Clink-arg=-B{sysroot}/usr/lib64")]);
    crate::run(command.arg(format!("-Clink-arg=-L{}", glibc.gcc_libraries.display())))
}

fn tarball(binary: &Path, stage: &Path, destination: &Path) -> Result<PathBuf> {
    let name = format!("gputrace-{VERSION}-{ARCH}-linux");
    lay_out(binary, &stage.join(&name), &LOCAL)?;
    open_to_all(&stage.join(&name))?;
    let archive = destination.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--owner=root:0", "--group=root:0", "--sort=name", "-czf"]).arg(&archive);
    crate::run(tar.arg("-C").arg(stage).arg(name))?;
    Ok(archive)
}

fn deb(binary: &Path, stage: &Path, destination: &Path) -> Result<PathBuf> {
    let root = stage.join("deb");
    lay_out(binary, &root.join("usr"), &SYSTEM)?;
    let files = WalkDir::new(&root).into_iter();
    let size_kib = files.map(|file| Ok(file?.metadata()?.len().div_ceil(1024))).sum::<Result<u64>>()?;
    let architecture = if ARCH == "x86_64" { "amd64" } else { "arm64" };
    let control = format!(
        include_str!("package/control"),
        version = VERSION,
        architecture = architecture,
        glibc = OldGlibc::VERSION,
        size_kib = size_kib
    );
    write(&root.join("DEBIAN/control"), control)?;
    for (name, script) in DEBIAN_SCRIPTS {
        let path = root.join("DEBIAN").join(name);
        write(&path, script)?;
        crate::run(Command::new("chmod").arg("+x").arg(path))?;
    }
    open_to_all(&root)?;
    let archive = destination.join(format!("gputrace_{VERSION}_{architecture}.deb"));
    let mut dpkg = Command::new("dpkg-deb");
    // Some builds of dpkg default to zstd, which those as old as the glibc cannot read.
    dpkg.args(["--root-owner-group", "-Zgzip", "--build"]).arg(root).arg(&archive);
    crate::run(dpkg.stdout(std::io::stderr()))?;
    Ok(archive)
}

/// Fills `root` with what belongs under the layout's prefix.
fn lay_out(binary: &Path, root: &Path, layout: &Layout) -> Result<()> {
    copy(binary, &root.join("bin/gputrace"))?;

    let manual = root.join("share/man/man1");
    fs::create_dir_all(&manual)?;
    clap_mangen::generate_to(gputrace::cli::command(), &manual)?;
    crate::run(Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(manual))?;
    for (shell, directory, name) in [
        (Shell::Bash, "share/bash-completion/completions", "gputrace"),
        (Shell::Fish, "share/fish/vendor_completions.d", "gputrace.fish"),
        (Shell::Zsh, layout.zsh_completions, "_gputrace"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut gputrace::cli::command(), "gputrace", &mut script);
        write(&root.join(directory).join(name), script)?;
    }

    // Rules and dashboards are loaded from where they lie, and small systems leave out share/doc.
    let (shared, documents) = (root.join("share/gputrace"), root.join("share/doc/gputrace"));
    copy(&repository().join("deploy"), &shared)?;
    let unit = fs::read_to_string(shared.join(UNIT))?;
    fs::remove_file(shared.join(UNIT))?;
    let unit = unit.replace("=/usr/bin/", &format!("={}/bin/", layout.prefix));
    write(&root.join("lib/systemd/system").join(UNIT), unit)?;
    for name in ["README.md", "LICENSE-APACHE", "LICENSE-MIT", "docs"] {
        copy(&repository().join(name), &documents.join(name))?;
    }
    // For the manual's links.
    Ok(std::os::unix::fs::symlink("../../gputrace", documents.join("deploy"))?)
}

/// Whatever the builder's umask was.
fn open_to_all(root: &Path) -> Result<()> {
    crate::run(Command::new("chmod").args(["-R", "u=rwX,go=rX,a-s"]).arg(root))
}

fn copy(source: &Path, destination: &Path) -> Result<()> {
    make_parent(destination)?;
    crate::run(Command::new("cp").args(["--recursive", "--no-target-directory"]).arg(source).arg(destination))
}

fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    make_parent(path)?;
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
}

fn make_parent(path: &Path) -> Result<()> {
    Ok(fs::create_dir_all(path.parent().context("a file has a directory")?)?)
}
