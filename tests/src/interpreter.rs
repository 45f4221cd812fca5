//! Installs real builds of CPython, from conda-forge; needs `micromamba`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cache::provision;
use crate::tools::{gcc, install_from_conda_forge, run};

const LAUNCHER: &str = "int Py_BytesMain(int, char **);
int main(int count, char **arguments) { return Py_BytesMain(count, arguments); }";

#[derive(Clone, Debug)]
pub struct Interpreter {
    /// With the interpreter linked in.
    pub python: PathBuf,
    /// The same, running it from `libpython`.
    pub python_on_library: PathBuf,
    pub headers: PathBuf,
}

impl Interpreter {
    /// The minor versions of Python 3 whose stacks are walked.
    pub const SUPPORTED: [u8; 6] = [9, 10, 11, 12, 13, 14];

    pub fn install(minor_version: u8) -> Result<Self> {
        let build = if minor_version < 13 { "cpython".into() } else { format!("cp3{minor_version}") };
        Self::install_build(&format!("3.{minor_version}"), &build)
    }

    pub fn install_free_threaded() -> Result<Self> {
        Self::install_build("3.13t", "cp313t")
    }

    fn install_build(abi: &str, build: &str) -> Result<Self> {
        let name = format!("python{abi}");
        let package = format!("python={}.*=*_{build}", abi.trim_end_matches('t'));
        let at = |root: &Path| Self {
            python: root.join("prefix/bin/python"),
            python_on_library: root.join("prefix/bin/python-on-library"),
            headers: root.join("prefix/include").join(&name),
        };
        let root = provision(&name, (&package, LAUNCHER), |root| {
            install_from_conda_forge(root, &["--no-pyc", &package])?;
            fs::write(root.join("launcher.c"), LAUNCHER)?;
            run(gcc(&at(root).python_on_library)
                .arg(root.join("launcher.c"))
                .arg(root.join(format!("prefix/lib/lib{name}.so")))
                .arg("-Wl,-rpath,$ORIGIN/../lib"))
            .map(drop)
        })?;
        Ok(at(&root))
    }
}
