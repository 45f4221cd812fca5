//! What a file is to gputrace, judged by what it exports and never by its name.

use std::fs::File;

use anyhow::Result;
use tracer_common::records::TorchTrigger;

use super::elf::{Elf, Segments, Symbol, Table};
use crate::capture::probes::catalog::{CATALOG, Layer};

const TORCH_ALLOCATOR: &str = "_ZN3c104cuda20CUDACachingAllocator9allocatorE";
/// The parameter's type, which ends the name, differs between versions.
const TORCH_PEAK_RESET: &str =
    "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator14resetPeakStatsE";

/// The C library's ways out of a program. `exit` matters because it destroys PyTorch's counters.
const EXITS: [(&str, TorchTrigger); 4] = [
    ("exit", TorchTrigger::Exit),
    ("_exit", TorchTrigger::Exit),
    ("execve", TorchTrigger::Exec),
    ("fexecve", TorchTrigger::Exec),
];

/// Addresses are as linked, and sites are file offsets.
#[derive(Debug, Default)]
pub struct Library {
    pub segments: Segments,
    pub layer: Option<Layer>,
    /// The site and catalog row of each function of its layer.
    pub calls: Vec<(u64, usize)>,
    /// The pointer to PyTorch's CUDA allocator.
    pub torch_allocator: Option<u64>,
    pub torch_reset_site: Option<u64>,
    /// Sites in the C library, with their cookies.
    pub exit_sites: Vec<(u64, u64)>,
    pub environ: Option<u64>,
    pub is_python: bool,
    /// `PY_VERSION_HEX`, which is exported from 3.11 on.
    pub python_version: Option<u64>,
}

impl Library {
    pub fn read(file: &File) -> Result<Self> {
        let Some(elf) = Elf::open(file)? else { return Ok(Self::default()) };
        let mut library = Self::default();
        let mut calls: Vec<(usize, Symbol)> = Vec::new();
        let mut exits = Vec::new();
        elf.symbols(Table::Exported, |name, symbol| {
            if name.starts_with("cu") {
                calls.extend(
                    CATALOG.iter().position(|function| name.is(function.symbol)).map(|row| (row, symbol)),
                );
            } else if name.starts_with("_Z") {
                if name.is(TORCH_ALLOCATOR) {
                    library.torch_allocator = Some(symbol.address);
                }
            } else if name.is("environ") || name.is("__environ") {
                library.environ = Some(symbol.address);
            } else if name.is("_PyRuntime") {
                library.is_python = true;
            } else if name.is("Py_Version") {
                library.python_version = elf.constant(symbol);
            } else if let Some(&(_, trigger)) = EXITS.iter().find(|(exit, _)| name.is(exit)) {
                exits.push((symbol, trigger));
            }
        })?;

        let exports = |layer: &Layer| calls.iter().any(|(row, _)| CATALOG[*row].symbol == layer.hallmark());
        library.layer = [Layer::Driver, Layer::Runtime].into_iter().find(exports);
        let own = calls.iter().filter(|(row, _)| Some(CATALOG[*row].layer()) == library.layer);
        library.calls = own.filter_map(|&(row, symbol)| Some((elf.probe_site(symbol)?, row))).collect();
        // Two names for one function are one probe.
        library.calls.sort_unstable();
        library.calls.dedup_by_key(|(site, _)| *site);

        if exits.len() >= EXITS.len() {
            library.exit_sites = exits
                .into_iter()
                .filter_map(|(symbol, trigger)| Some((elf.probe_site(symbol)?, trigger as u64)))
                .collect();
        }
        if library.torch_allocator.is_some() {
            elf.symbols(Table::Internal, |name, symbol| {
                if name.is_function_from(TORCH_PEAK_RESET) {
                    library.torch_reset_site = elf.probe_site(symbol);
                }
            })?;
        }
        library.segments = elf.segments;
        Ok(library)
    }
}
