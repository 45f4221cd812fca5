//! Which file lies behind each address of each process's code.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use rustc_hash::FxHashMap;
use rustix::process::{Resource, getrlimit};

use super::binary::Binary;
use crate::{
    capture::discover::mapping::{MappedFile, Mapping},
    model::Pid,
};

/// Each costs a descriptor. A PyTorch job with the usual scientific libraries maps some hundreds.
const MAX_OPEN_FILES: usize = 512;
/// Of those, this many are kept for files that a stack is known to pass through.
const RESERVED_FILES: usize = 32;
const MAX_MAPPINGS_PER_PROCESS: usize = 4096;
/// Of 16 bytes each, in all files together.
const MAX_FUNCTIONS: usize = 4 << 20;

struct Region {
    mapping: Mapping,
    binary: Option<Arc<Binary>>,
}

#[derive(Default)]
pub struct Code {
    /// Each process's regions by their starts. None overlap.
    processes: FxHashMap<Pid, BTreeMap<u64, Region>>,
    files: Files,
}

impl Code {
    pub fn add(&mut self, mapping: Mapping) {
        if mapping.start >= mapping.end {
            return;
        }
        let binary = self.files.open(&mapping, RESERVED_FILES);
        let regions = self.processes.entry(mapping.pid).or_default();
        // Unmappings are not announced, so a new mapping is the first sign that an old one has gone.
        while let Some((&start, old)) = regions.range(..mapping.end).next_back()
            && old.mapping.end > mapping.start
        {
            let Some(old) = regions.remove(&start) else { break };
            // Unless it is a part of the old one, announced because its protection changed.
            let origin = |it: &Mapping| it.start.wrapping_sub(it.offset);
            if old.mapping.file == mapping.file
                && origin(&old.mapping) == origin(&mapping)
                && old.mapping.start <= mapping.start
                && mapping.end <= old.mapping.end
            {
                regions.insert(start, Region { binary: binary.or(old.binary), ..old });
                return;
            }
        }
        if regions.len() < MAX_MAPPINGS_PER_PROCESS {
            regions.insert(mapping.start, Region { mapping, binary });
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        self.processes.remove(&pid);
    }

    /// The mapping that holds an address, and its file if that can be opened.
    pub fn find(&mut self, pid: Pid, address: u64) -> Option<(Mapping, Option<Arc<Binary>>)> {
        let (_, region) = self.processes.get_mut(&pid)?.range_mut(..=address).next_back()?;
        if address >= region.mapping.end {
            return None;
        }
        if region.binary.is_none() {
            region.binary = self.files.open(&region.mapping, 0);
        }
        Some((region.mapping.clone(), region.binary.clone()))
    }

    /// How many more functions the files' tables may hold.
    pub fn spare_functions(&self) -> usize {
        let open = self.files.all.iter().filter_map(Weak::upgrade);
        MAX_FUNCTIONS.saturating_sub(open.map(|binary| binary.function_count()).sum())
    }
}

/// A file is closed with the last process that maps it, so that the job can delete or unmount it.
#[derive(Default)]
struct Files {
    newest: FxHashMap<MappedFile, Weak<Binary>>,
    /// Also those that have been rewritten since they were opened.
    all: Vec<Weak<Binary>>,
    last_id: u64,
}

impl Files {
    fn open(&mut self, mapping: &Mapping, reserved_files: usize) -> Option<Arc<Binary>> {
        if let Some(binary) = self.newest.get(&mapping.file).and_then(Weak::upgrade)
            && binary.is_unchanged()
        {
            return Some(binary);
        }
        self.newest.retain(|_, binary| binary.strong_count() != 0);
        self.all.retain(|binary| binary.strong_count() != 0);
        // Probes need descriptors too, and matter more.
        let share = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 4);
        if self.all.len() + reserved_files >= MAX_OPEN_FILES.min(share) {
            return None;
        }
        self.last_id += 1;
        let binary = Arc::new(Binary::new(self.last_id, mapping.open()?));
        self.newest.insert(mapping.file.clone(), Arc::downgrade(&binary));
        self.all.push(Arc::downgrade(&binary));
        Some(binary)
    }
}
