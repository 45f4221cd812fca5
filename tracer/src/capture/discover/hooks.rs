//! The functions other than allocators that are probed: PyTorch's, Python's, NVTX's and libc's.

use anyhow::{Result, ensure};
use tracer_common::records::{RangeKind, TorchTrigger};

use super::elf::{Elf, Name, Symbol, Table};
use crate::{
    capture::probes::attach::{Site, Uprobe},
    model::event::Detail,
};

// C++ names are matched up to their parameters, whose types differ between versions.
const PEAK_RESETS: [&str; 2] = [
    "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator14resetPeakStatsE",
    "_ZN3c103hip19HIPCachingAllocator6Native22NativeCachingAllocator14resetPeakStatsE",
];
const OUT_OF_MEMORY: &str = "_ZN3c1027reportOutOfMemoryToProfilerE";
const TENSOR: &str = "_ZN3c1027reportMemoryUsageToProfilerE";
const RECORD_ENTER: &str = "_ZN5torch8autograd8profiler25record_function_enter_newE";
const RECORD_EXIT: &str = "_ZN5torch8autograd8profilerL24record_function_exit_newE";
const BACKWARD: &str = "_ZN5torch8autograd6Engine7executeE";
/// A backward pass that fails never returns: its error is thrown again on the thread that began it.
const RETHROW: &str = "_ZSt17rethrow_exceptionNSt15__exception_ptr13exception_ptrE";
/// Exported by the library that holds PyTorch's own unexported copy of NVTX.
const TORCH_PYTHON: &str = "THPVariableClass";

/// The C library's ways out of a program. `exit` matters because it destroys PyTorch's counters.
const EXITS: [(&str, TorchTrigger); 4] = [
    ("exit", TorchTrigger::Exit),
    ("_exit", TorchTrigger::Exit),
    ("execve", TorchTrigger::Exec),
    ("fexecve", TorchTrigger::Exec),
];

const NVTX: [(&str, Uprobe, RangeKind); 4] = [
    ("nvtxRangePushA", Uprobe::RangeBegan, RangeKind::Nvtx),
    ("nvtxRangePushEx", Uprobe::RangeBegan, RangeKind::NvtxAttributes),
    ("nvtxRangePushW", Uprobe::RangeBegan, RangeKind::NvtxWide),
    ("nvtxRangePop", Uprobe::RangeEnded, RangeKind::Nvtx),
];

/// In one file, where each may be defined any number of times. A driver has about a tenth of this.
const MAX_FUNCTIONS: usize = 1024;

#[derive(Debug, Default)]
pub struct Hooks {
    /// Seldom hit, and so attached once for all processes.
    pub rare: Vec<Site>,
    /// Attached to each process of the job alone.
    pub hot: Vec<Site>,
    /// Attached to each process that uses PyTorch. The C library is in every process on the host.
    pub exits: Vec<Site>,
    /// What was asked for that this file cannot give.
    pub problem: Option<&'static str>,
}

impl Hooks {
    pub fn has(&self, program: Uprobe) -> bool {
        self.rare.iter().any(|site| site.program == program)
    }
}

type Found = Vec<(Symbol, Uprobe, u64)>;

pub struct HookSearch<'a> {
    detail: &'a Detail,
    rare: Found,
    hot: Found,
    exits: Found,
    record_enter: Option<Symbol>,
    backward: Option<Symbol>,
    has_own_nvtx: bool,
}

impl<'a> HookSearch<'a> {
    pub fn new(detail: &'a Detail) -> Self {
        Self {
            detail,
            rare: Vec::new(),
            hot: Vec::new(),
            exits: Vec::new(),
            record_enter: None,
            backward: None,
            has_own_nvtx: false,
        }
    }

    /// Takes each exported symbol.
    pub fn visit(&mut self, name: Name<'_>, symbol: Symbol) {
        let Detail { stacks, phases, .. } = *self.detail;
        if name.is_function_from(OUT_OF_MEMORY) {
            self.rare.push((symbol, Uprobe::TorchOutOfMemory, 0));
        } else if let Some(&(_, trigger)) = EXITS.iter().find(|(exit, _)| name.is(exit)) {
            self.exits.push((symbol, Uprobe::TorchCountersEnding, trigger as u64));
        } else if (stacks || phases) && name.is_function_from(TENSOR) {
            self.hot.push((symbol, Uprobe::TensorChanged, 0));
        } else if stacks && name.is("Py_FinalizeEx") {
            self.hot.push((symbol, Uprobe::InterpreterFinalising, 0));
        } else if (stacks || phases) && name.is_function_from(BACKWARD) {
            self.backward = self.backward.or(Some(symbol));
        } else if (stacks || phases) && name.is(RETHROW) {
            self.hot.push((symbol, Uprobe::RangeEnded, RangeKind::Backward as u64));
        } else if phases {
            self.visit_nvtx(name, symbol);
            self.has_own_nvtx |= name.is(TORCH_PYTHON);
            self.record_enter = self.record_enter.or(name.is_function_from(RECORD_ENTER).then_some(symbol));
        }
    }

    /// `calls` is how many of the file's allocators are to be probed as well.
    pub fn ensure_few(&self, calls: usize) -> Result<()> {
        let functions = calls + self.rare.len() + self.hot.len() + self.exits.len();
        ensure!(functions <= MAX_FUNCTIONS, "it is past the limit of {MAX_FUNCTIONS} functions to probe");
        Ok(())
    }

    fn visit_nvtx(&mut self, name: Name<'_>, symbol: Symbol) {
        let found = NVTX.iter().find(|(function, ..)| name.is(function));
        self.hot.extend(found.map(|&(_, program, kind)| (symbol, program, kind as u64)));
    }

    pub fn finish(mut self, elf: &Elf<'_>, has_torch_allocator: bool) -> Result<Hooks> {
        if has_torch_allocator || self.has_own_nvtx {
            elf.symbols(Table::Internal, |name, symbol| {
                if PEAK_RESETS.iter().any(|reset| name.is_function_from(reset)) {
                    self.rare.push((symbol, Uprobe::TorchCountersEnding, TorchTrigger::PeakReset as u64));
                } else if self.has_own_nvtx {
                    self.visit_nvtx(name, symbol);
                }
                self.ensure_few(0)
            })?;
        }
        let mut hooks = Hooks::default();
        if let Some(enter) = self.record_enter {
            let kind = RangeKind::RecordFunction as u64;
            match elf.function_near(enter, RECORD_EXIT) {
                Some(exit) => {
                    self.hot.extend([(enter, Uprobe::RangeBegan, kind), (exit, Uprobe::RangeEnded, kind)])
                }
                None => {
                    hooks.problem = Some(
                        "this PyTorch is stripped, so record_function ranges and optimizer steps cannot be seen",
                    )
                }
            }
        }
        if let Some((backward, returns)) =
            self.backward.and_then(|backward| Some((backward, elf.return_sites(backward)?)))
        {
            let cookie = RangeKind::Backward as u64;
            self.hot.push((backward, Uprobe::RangeBegan, cookie));
            hooks.hot.extend(returns.into_iter().map(|offset| Site {
                program: Uprobe::RangeEnded,
                offset,
                cookie,
            }));
        }
        // Another file may define one of these names for its own ends.
        if self.exits.len() < EXITS.len() {
            self.exits.clear();
        }
        for (found, sites) in
            [(self.rare, &mut hooks.rare), (self.hot, &mut hooks.hot), (self.exits, &mut hooks.exits)]
        {
            sites.extend(found.into_iter().filter_map(|(symbol, program, cookie)| {
                Some(Site { program, offset: elf.probe_site(symbol)?, cookie })
            }));
            sites.sort_unstable();
            sites.dedup();
        }
        Ok(hooks)
    }
}
