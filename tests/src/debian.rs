//! Fetches Debian packages from this machine's own archive, and unpacks them without installing.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::tools::{files_in, run};

/// One release's packages, with lists of its own, so that the machine's apt is left as it was.
pub(crate) struct Suite {
    state: TempDir,
}

impl Suite {
    /// The release that this machine runs.
    pub(crate) fn own() -> Result<Self> {
        Self::open(&own_codename()?)
    }

    pub(crate) fn open(codename: &str) -> Result<Self> {
        let suite = Self { state: tempfile::tempdir_in(crate::cache_directory()?)? };
        for directory in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(suite.path(directory))?;
        }
        let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
        let source = format!("deb [signed-by={keyring} target=Packages] {} {codename} main\n", archive()?);
        fs::write(suite.path("sources.list"), source)?;
        run(suite.apt("apt-get").args(["update", "--error-on=any"]))?;
        Ok(suite)
    }

    /// The package that a metapackage stands for.
    pub(crate) fn resolve(&self, metapackage: &str) -> Result<String> {
        let relations = run(self.apt("apt-cache").args(["depends", metapackage]))?;
        let dependency = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        dependency.map(str::to_owned).with_context(|| format!("{metapackage} depends on nothing"))
    }

    pub(crate) fn unpack(self, package: &str, into: &Path) -> Result<()> {
        run(self.apt("apt-get").args(["download", package]).current_dir(self.path("archives")))?;
        self.unpack_downloads(into)
    }

    /// The packages, and those of their dependencies that this machine lacks.
    pub(crate) fn unpack_with_dependencies(self, packages: &[&str], into: &Path) -> Result<()> {
        let options = ["install", "--download-only", "--reinstall", "--no-install-recommends", "--yes"];
        run(self.apt("apt-get").args(options).args(packages))?;
        self.unpack_downloads(into)
    }

    fn unpack_downloads(self, into: &Path) -> Result<()> {
        for file in files_in(&self.path("archives"))? {
            if file.extension().is_some_and(|extension| extension == "deb") {
                run(Command::new("dpkg-deb").arg("--extract").arg(file).arg(into))?;
            }
        }
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.state.path().join(name)
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C").args(["-oDir::Etc::SourceParts=-", "-oDebug::NoLocking=1"]);
        for (option, name) in [("Etc::SourceList", "sources.list"), ("State::Lists", "lists"), ("Cache", "")]
        {
            command.arg(format!("-oDir::{option}={}", self.path(name).display()));
        }
        command
    }
}

fn own_codename() -> Result<String> {
    let release = fs::read_to_string("/etc/os-release")?;
    let codename = release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    codename.map(str::to_owned).context("/etc/os-release names no release; this needs Debian")
}

/// Where apt gets this machine's release from. Debian keeps its other releases there too.
fn archive() -> Result<String> {
    let release = format!("Release: {}", own_codename()?);
    let arguments = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)", &release];
    let addresses = run(Command::new("apt-get").args(arguments))?;
    let is_debian = |address: &&str| address.contains("debian");
    let address = addresses.lines().find(is_debian).or(addresses.lines().next());
    address.map(str::to_owned).context("apt has no source for this release; add Debian's archive to it")
}
