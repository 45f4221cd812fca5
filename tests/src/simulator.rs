//! Compiles the simulated NVIDIA libraries.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cache::provision;
use crate::gpu::Gpu;
use crate::stand_ins::{Imports, StandIns, stem};
use crate::tools::{C_FLAGS, contents, gcc, run, sources};

const DRIVER: &str = "libcuda.so.1";
const NVML: &str = "libnvidia-ml.so.1";
const SOURCE_DIRECTORIES: &[&str] = &["sim/common", "sim/cublas", "sim/driver", "sim/nvml", "sim/runtime"];

/// The built libraries. They are in three directories, so that a test can leave one out.
#[derive(Clone, Debug)]
pub struct Simulator {
    /// Holds `libcuda.so.1`.
    pub driver_directory: PathBuf,
    /// Holds `libnvidia-ml.so.1`.
    pub nvml_directory: PathBuf,
    /// Holds the runtime, and whatever else a PyTorch wheel links to.
    pub toolkit_directory: PathBuf,
}

impl Simulator {
    /// The driver, NVML, and the runtimes `libcudart.so.12` and `libcudart.so.13`.
    pub fn build() -> Result<Self> {
        let runtimes = ["libcudart.so.12", "libcudart.so.13"];
        let stand_ins = runtimes.map(|soname| (soname.to_owned(), Imports::default()));
        Self::build_with("simulator", stand_ins.into())
    }

    /// The driver, NVML and `stand_ins`; an import that is not simulated just succeeds.
    pub(crate) fn build_with(name: &str, mut stand_ins: StandIns) -> Result<Self> {
        for soname in [DRIVER, NVML] {
            stand_ins.entry(soname.to_owned()).or_default();
        }
        let inputs = (contents(SOURCE_DIRECTORIES)?, &stand_ins, C_FLAGS, include_str!("simulator.rs"));
        let root = provision(name, inputs, |root| {
            let simulator = Self::at(root);
            stand_ins
                .iter()
                .try_for_each(|(soname, imports)| compile(simulator.directory_of(soname), soname, imports))
        })?;
        Ok(Self::at(&root))
    }

    /// A new simulated machine, with nothing running on its devices.
    pub fn gpu(&self) -> Result<Gpu> {
        Gpu::new(vec![
            self.driver_directory.clone(),
            self.nvml_directory.clone(),
            self.toolkit_directory.clone(),
        ])
    }

    /// The path of the library with that soname.
    pub fn library(&self, soname: &str) -> PathBuf {
        self.directory_of(soname).join(soname)
    }

    fn at(root: &Path) -> Self {
        Self {
            driver_directory: root.join("driver"),
            nvml_directory: root.join("nvml"),
            toolkit_directory: root.join("toolkit"),
        }
    }

    fn directory_of(&self, soname: &str) -> &Path {
        match soname {
            DRIVER => &self.driver_directory,
            NVML => &self.nvml_directory,
            _ => &self.toolkit_directory,
        }
    }
}

fn compile(directory: &Path, soname: &str, imports: &Imports) -> Result<()> {
    fs::create_dir_all(directory)?;
    let mut command = gcc(&directory.join(soname));
    command.args(["-shared", "-fPIC", &format!("-Wl,-soname,{soname}")]);
    let source_directories: &[&str] = match stem(soname) {
        "libcuda" => {
            // NVIDIA's has no symbol table but the dynamic one.
            command.arg("-s");
            &["sim/driver", "sim/common"]
        }
        "libcudart" => {
            let major = soname.rsplit('.').next().unwrap_or_default();
            command.arg(format!("-DRUNTIME_MAJOR={major}"));
            &["sim/runtime"]
        }
        "libnvidia-ml" => &["sim/nvml", "sim/common"],
        "libcublas" | "libcublasLt" => &["sim/cublas"],
        _ => &[],
    };
    command.args(sources(source_directories, "c")?);

    let generated = tempfile::tempdir()?;
    let stubs = generated.path().join("stubs.c");
    fs::write(&stubs, stub_source(imports))?;
    command.arg(stubs);
    if let Some(version) = &imports.version {
        let script = generated.path().join("versions");
        fs::write(&script, format!("{version} {{ global: *; }};\n"))?;
        command.arg(format!("-Wl,--version-script={}", script.display()));
    }
    run(command.arg("-ldl")).map(drop)
}

/// The stubs are weak, so that the simulator's own definitions replace them.
fn stub_source(imports: &Imports) -> String {
    let attributes = r#"__attribute__((weak, visibility("default")))"#;
    imports
        .symbols
        .iter()
        .map(|symbol| format!("{attributes} long {symbol}(void) {{ return 0; }}\n"))
        .collect()
}
