//! What a file is to gputrace, judged by what it exports and never by its name.

use std::fs::File;

use anyhow::Result;

use super::{
    elf::{Elf, Segments, Symbol, Table},
    hooks::{HookSearch, Hooks},
};
use crate::capture::probes::catalog::{CATALOG, Layer};
use crate::model::event::Detail;

/// The ROCm build had a namespace of its own before 2.11.
const TORCH_ALLOCATORS: [&str; 2] =
    ["_ZN3c104cuda20CUDACachingAllocator9allocatorE", "_ZN3c103hip19HIPCachingAllocator9allocatorE"];
/// Functions that these minor versions of Python 3 were the first to export.
const PYTHON_ADDITIONS: [(&str, u8); 2] = [("PyThreadState_GetFrame", 9), ("PyIter_Send", 10)];
/// Enough of `_PyRuntime` to hold the offsets that it publishes.
const PYTHON_RUNTIME_START_BYTES: u64 = 512;

/// Addresses are as linked, and sites are file offsets.
#[derive(Debug, Default)]
pub struct Library {
    pub segments: Segments,
    pub layer: Option<Layer>,
    /// The site and catalog row of each function of its layer.
    pub calls: Vec<(u64, usize)>,
    /// The pointer to PyTorch's CUDA allocator.
    pub torch_allocator: Option<u64>,
    pub hooks: Hooks,
    pub environ: Option<u64>,
    pub is_python: bool,
    /// `PY_VERSION_HEX`, which is exported from 3.11 on.
    pub python_version: Option<u64>,
    /// For earlier versions, the latest minor version whose additions it exports.
    pub python_minor_by_exports: Option<u8>,
    /// The address of `_PyRuntime` and, if the file gives it a value, the start of that.
    pub python_runtime: Option<(u64, Vec<u8>)>,
}

impl Library {
    pub fn read(file: &File, detail: &Detail) -> Result<Self> {
        let Some(elf) = Elf::open(file)? else { return Ok(Self::default()) };
        let mut library = Self::default();
        let mut calls: Vec<(usize, Symbol)> = Vec::new();
        let (mut runtime, mut version) = (None, None);
        let mut hooks = HookSearch::new(detail);
        elf.symbols(Table::Exported, |name, symbol| {
            if ["cu", "hip", "ze"].iter().any(|prefix| name.starts_with(prefix)) {
                calls.extend(
                    CATALOG.iter().position(|function| name.is(function.symbol)).map(|row| (row, symbol)),
                );
            } else if name.starts_with("_Z") {
                if TORCH_ALLOCATORS.iter().any(|allocator| name.is(allocator)) {
                    library.torch_allocator = Some(symbol.address);
                }
            } else if name.is("environ") || name.is("__environ") {
                library.environ = Some(symbol.address);
            } else if name.is("_PyRuntime") {
                runtime = Some(symbol);
            } else if let Some(&(_, minor)) = PYTHON_ADDITIONS.iter().find(|(added, _)| name.is(added)) {
                library.python_minor_by_exports = library.python_minor_by_exports.max(Some(minor));
            } else if name.is("Py_Version") {
                version = Some(symbol);
            }
            hooks.visit(name, symbol);
            hooks.ensure_few(calls.len())
        })?;
        library.is_python = runtime.is_some();
        library.python_version = version.and_then(|symbol| elf.constant(symbol));
        library.python_runtime = runtime.map(|symbol| {
            (symbol.address, elf.initial_value(symbol, PYTHON_RUNTIME_START_BYTES).unwrap_or_default())
        });

        let exports = |layer: &Layer| calls.iter().any(|(row, _)| CATALOG[*row].symbol == layer.hallmark());
        library.layer = Layer::ALL.into_iter().find(exports);
        let own = calls.iter().filter(|(row, _)| Some(CATALOG[*row].layer) == library.layer);
        library.calls = own.filter_map(|&(row, symbol)| Some((elf.probe_site(symbol)?, row))).collect();
        // Two names for one function are one probe.
        library.calls.sort_unstable();
        library.calls.dedup_by_key(|(site, _)| *site);

        library.hooks = hooks.finish(&elf, library.torch_allocator.is_some())?;
        library.segments = elf.segments;
        Ok(library)
    }
}
