//! Fetches NVIDIA's own driver library and runtime, which load anywhere and fail without a GPU.

use std::path::PathBuf;

use anyhow::Result;

use crate::cache::provision;
use crate::python;
use crate::tools::install_from_conda_forge;

/// NVIDIA's `libcuda.so.1`, from conda-forge; needs `micromamba`.
///
/// In a process that has `CAP_MKNOD`, its `cuInit` creates `/dev/nvidiactl`, even with no GPU.
#[derive(Clone, Debug)]
pub struct RealDriver {
    /// For `LD_LIBRARY_PATH`.
    pub directory: PathBuf,
    pub library: PathBuf,
}

impl RealDriver {
    pub fn install() -> Result<Self> {
        const PACKAGE: &str = "cuda-compat-impl=595.45.04";
        let root = provision("nvidia-driver", PACKAGE, |root| {
            install_from_conda_forge(root, &["--no-deps", PACKAGE])
        })?;
        let directory = root.join("prefix/cuda-compat");
        Ok(Self { library: directory.join("libcuda.so.1"), directory })
    }
}

/// NVIDIA's CUDA 12 runtime, from PyPI.
#[derive(Clone, Debug)]
pub struct RealRuntime {
    /// For `LD_LIBRARY_PATH`.
    pub directory: PathBuf,
    pub library: PathBuf,
    pub static_archive: PathBuf,
}

impl RealRuntime {
    pub fn install() -> Result<Self> {
        const PACKAGE: &str = "nvidia-cuda-runtime-cu12==12.9.79";
        let interpreter = python::base_interpreter()?;
        let root = provision("nvidia-runtime", (PACKAGE, &interpreter), |root| {
            python::create_environment(&interpreter, root)?;
            python::pip_install(root, &["--no-deps", PACKAGE])
        })?;
        let directory = python::site_packages(&root)?.join("nvidia/cuda_runtime/lib");
        Ok(Self {
            library: directory.join("libcudart.so.12"),
            static_archive: directory.join("libcudart_static.a"),
            directory,
        })
    }
}
