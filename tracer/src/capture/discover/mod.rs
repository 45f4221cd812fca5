//! Finds the libraries that matter among those that a job maps, and probes each file once.

mod elf;
pub mod library;
pub mod loads;
pub mod mapping;
pub mod search;

use std::{fs::File, os::unix::fs::MetadataExt, path::Path, sync::Arc};

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use tracer_common::{cookie::CallCookie, records::TorchTrigger};

use super::{
    clock::now_ns,
    probes::{
        attach::{Attacher, Links, Uprobe},
        catalog::{CATALOG, Layer},
    },
};
use crate::model::Pid;
use library::Library;
use mapping::{MappedFile, Mapping, open_regular};

/// Past this many examined files, those of no interest are forgotten.
const MAX_REMEMBERED_FILES: usize = 8192;

/// A library as one process has it.
#[derive(Clone)]
pub struct Loaded {
    pub library: Arc<Library>,
    pub mapping: Mapping,
}

impl Loaded {
    /// Where in the process a linked address lies.
    pub fn address(&self, linked: u64) -> Option<u64> {
        Some(linked.wrapping_add(self.library.segments.load_bias(self.mapping.start, self.mapping.offset)?))
    }
}

/// When a file's probes were in place, or why they are not.
pub type Probed = Result<u64, String>;

pub struct Discovery {
    /// None where nothing may be probed.
    attacher: Option<Attacher>,
    /// Whether the GPU libraries, which need return probes, may be.
    probes_allocators: bool,
    examined: FxHashMap<MappedFile, Result<Arc<Library>, String>>,
    probed_mappings: FxHashMap<MappedFile, Probed>,
    /// By device and inode.
    probed_files: FxHashMap<(u64, u64), Probed>,
    has_driver: bool,
    links: Links,
}

impl Discovery {
    pub fn new(attacher: Option<Attacher>, probes_allocators: bool) -> Self {
        Self {
            attacher,
            probes_allocators,
            examined: FxHashMap::default(),
            probed_mappings: FxHashMap::default(),
            probed_files: FxHashMap::default(),
            has_driver: false,
            links: Links::default(),
        }
    }

    pub fn examine(&mut self, mapping: Mapping) -> Result<Loaded, String> {
        if self.examined.len() >= MAX_REMEMBERED_FILES {
            self.examined.retain(|file, _| self.probed_mappings.contains_key(file));
        }
        if !self.examined.contains_key(&mapping.file) {
            let path = mapping.file.path.display();
            let file = mapping.open().ok_or_else(|| format!("{path} could not be opened"))?;
            let library = Library::read(&file)
                .map(Arc::new)
                .map_err(|error| format!("{path} could not be read: {error}"));
            self.examined.insert(mapping.file.clone(), library);
        }
        Ok(Loaded { library: self.examined[&mapping.file].clone()?, mapping })
    }

    /// Everything that a process has loaded and that can be read, lowest address first.
    pub fn libraries_of(&mut self, pid: Pid) -> Vec<Loaded> {
        Mapping::all_of(pid).into_iter().filter_map(|mapping| self.examine(mapping).ok()).collect()
    }

    /// Probes a driver before any process of the job has loaded it.
    pub fn anticipate(&mut self, path: &Path) {
        if self.probes_allocators
            && let Some(file) = open_regular(path)
            && let Ok(library) = Library::read(&file)
            && library.layer == Some(Layer::Driver)
        {
            let _ = self.probe_file(&file, &library, path);
        }
    }

    /// None if the library needs no probes, or none are to be had.
    pub fn probe(&mut self, loaded: &Loaded) -> Option<Probed> {
        let Loaded { library, mapping } = loaded;
        if let Some(probed) = self.probed_mappings.get(&mapping.file) {
            return Some(probed.clone());
        }
        let is_wanted = match library.layer {
            Some(Layer::Driver) => self.probes_allocators,
            Some(Layer::Runtime) => self.probes_allocators && !self.has_driver,
            None => self.attacher.is_some() && library.torch_reset_site.is_some(),
        };
        if !is_wanted {
            return None;
        }
        let Some(file) = mapping.open() else {
            return Some(Err(format!("{} could not be opened", mapping.file.path.display())));
        };
        let probed = self.probe_file(&file, library, &mapping.file.path);
        self.probed_mappings.insert(mapping.file.clone(), probed.clone());
        Some(probed)
    }

    /// Probes the ways out of one process. The C library is in every process on the host, so
    /// these probes must not be.
    pub fn probe_exits(&mut self, pid: Pid, libraries: &[Loaded]) -> Result<Links> {
        let attacher = self.attacher.as_mut().context("there are no probes")?;
        let libc = libraries
            .iter()
            .find(|loaded| !loaded.library.exit_sites.is_empty())
            .context("it has no C library")?;
        let file = libc.mapping.open().context("its C library could not be opened")?;
        attacher.attach(Uprobe::TorchCountersEnding, &file, &libc.library.exit_sites, Some(pid))
    }

    pub fn take_links(&mut self) -> Links {
        std::mem::take(&mut self.links)
    }

    fn probe_file(&mut self, file: &File, library: &Library, path: &Path) -> Probed {
        let identity =
            file.metadata().map(|found| (found.dev(), found.ino())).map_err(|error| error.to_string())?;
        if let Some(probed) = self.probed_files.get(&identity) {
            return probed.clone();
        }
        let probed = self
            .attach(file, library)
            .map(|()| now_ns())
            .map_err(|error| format!("{} could not be probed: {error:#}", path.display()));
        log::debug!("probing {}: {probed:?}", path.display());
        self.has_driver |= probed.is_ok() && library.layer == Some(Layer::Driver);
        self.probed_files.insert(identity, probed.clone());
        probed
    }

    fn attach(&mut self, file: &File, library: &Library) -> Result<()> {
        let attacher = self.attacher.as_mut().context("there are no probes")?;
        let attachment = self.probed_files.len() as u16;
        let cookies = library.calls.iter().map(|&(site, row)| (site, CATALOG[row].cookie(row, attachment)));
        let sites = |wanted: fn(CallCookie) -> bool| -> Vec<(u64, u64)> {
            cookies
                .clone()
                .filter(|(_, cookie)| wanted(*cookie))
                .map(|(site, cookie)| (site, zerocopy::transmute!(cookie)))
                .collect()
        };
        let resets: Vec<_> =
            library.torch_reset_site.iter().map(|&site| (site, TorchTrigger::PeakReset as u64)).collect();
        // Returns first: a call whose entry was seen must have its return seen too.
        let mut links = attacher.attach(
            Uprobe::CallReturned,
            file,
            &sites(|cookie| cookie.has(CallCookie::AT_RETURN)),
            None,
        )?;
        links.extend(attacher.attach(Uprobe::CallEntered, file, &sites(|_| true), None)?);
        links.extend(attacher.attach(Uprobe::TorchCountersEnding, file, &resets, None)?);
        self.links.extend(links);
        Ok(())
    }
}
