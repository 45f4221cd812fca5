//! Tells the kernel programs how to walk each Python interpreter.

mod assembler;
mod layout;
mod lines;

use anyhow::{Context, Result};
use tracer_common::python::Interpreter;

use crate::{
    capture::{
        clock::now_ns,
        discover::{Loaded, mapping::Mapping},
        probes::maps::PidMap,
        sensors::processes::stat,
    },
    model::Pid,
};
pub use assembler::Assembler;

pub struct Interpreters(PidMap<Interpreter>);

impl Interpreters {
    pub fn new(ebpf: &mut aya::Ebpf) -> Result<Self> {
        PidMap::take(ebpf, "PYTHON_INTERPRETERS").map(Self)
    }

    /// The error says why this process will have no Python stacks.
    ///
    /// Only the file is read, since the interpreter may not have started yet.
    pub fn watch(&mut self, interpreter: &Loaded) -> Result<()> {
        let Loaded { library, mapping } = interpreter;
        if self.is_watching(mapping.pid) {
            return Ok(());
        }
        self.0.remove(mapping.pid);
        let (linked_runtime, _) = library.python_runtime.as_ref().context("it is not CPython")?;
        let entry = Interpreter {
            layout: layout::of(library)?,
            runtime: interpreter.address(*linked_runtime).context("Python is mapped in an unknown way")?,
            image: now_ns() ^ u64::from(mapping.pid).reverse_bits(),
            mapping_start: mapping.start,
            inode: mapping.file.inode,
        };
        self.0.insert(mapping.pid, entry).context("there are too many Python processes")?;
        // The programs remove an entry at the exit, unless that came first.
        if stat(mapping.pid).is_none() {
            self.0.remove(mapping.pid);
        }
        Ok(())
    }

    /// The first interpreter to be mapped is the one that runs: an extension may bring a second
    /// `libpython` with it. An entry outlives an exec, so its file must still be there.
    fn is_watching(&self, pid: Pid) -> bool {
        self.0.get(pid).is_some_and(|known| {
            Mapping::all_of(pid)
                .iter()
                .any(|mapping| (mapping.start, mapping.file.inode) == (known.mapping_start, known.inode))
        })
    }
}
