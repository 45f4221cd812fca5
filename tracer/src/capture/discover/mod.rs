//! Finds the libraries that matter among those that a job maps, and probes each file once.

pub mod elf;
pub mod hooks;
pub mod library;
pub mod loads;
pub mod mapping;
pub mod search;

use std::{fs::File, path::Path, sync::Arc};

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use tracer_common::cookie::{CallCookie, HookCookie};

use super::{
    clock::now_ns,
    probes::{
        attach::{Attacher, Links, Site, Uprobe},
        catalog::{CATALOG, Layer},
    },
};
use crate::model::{Pid, event::Detail, host::Vendor};
use library::Library;
use mapping::{FileVersion, MappedFile, Mapping, open_regular};

/// Past this many examined files, those of no interest are forgotten.
const MAX_REMEMBERED_FILES: usize = 8192;

/// A library as one process has it.
#[derive(Clone)]
pub struct Loaded {
    pub library: Arc<Library>,
    pub mapping: Mapping,
}

impl Loaded {
    /// Of one of PyTorch's libraries, whose builds differ in nothing else that is exported.
    pub fn torch_vendor(&self) -> Vendor {
        let name = self.mapping.file.path.file_name().unwrap_or_default().to_string_lossy();
        if name.contains("_hip") { Vendor::Amd } else { Vendor::Nvidia }
    }

    /// Where in the process a linked address lies.
    pub fn address(&self, linked: u64) -> Option<u64> {
        Some(linked.wrapping_add(self.library.segments.load_bias(self.mapping.start, self.mapping.offset)?))
    }
}

/// When a file's probes were in place, or why they are not.
pub type Probed = Result<u64, String>;

struct Examined {
    version: Option<FileVersion>,
    library: Result<Arc<Library>, String>,
}

pub struct Discovery {
    /// None where nothing may be probed.
    attacher: Option<Attacher>,
    /// Whether the GPU libraries, which need return probes, may be.
    probes_allocators: bool,
    examined: FxHashMap<MappedFile, Examined>,
    probed_mappings: FxHashMap<MappedFile, Probed>,
    probed_files: FxHashMap<FileVersion, Probed>,
    has_driver: bool,
    links: Links,
    detail: Detail,
    /// Each process's own probes, and the files that they are on.
    process_links: FxHashMap<Pid, (Vec<MappedFile>, Links)>,
}

impl Discovery {
    pub fn new(attacher: Option<Attacher>, probes_allocators: bool, detail: Detail) -> Self {
        Self {
            attacher,
            probes_allocators,
            detail,
            process_links: FxHashMap::default(),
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
        let path = mapping.file.path.display();
        // Once its process has gone a file may be out of reach, and what was last read of it stands.
        if let Some(file) = mapping.open()
            && let version = FileVersion::of(&file)
            && self.examined.get(&mapping.file).is_none_or(|known| known.version != version)
        {
            let library = Library::read(&file, &self.detail)
                .map(Arc::new)
                .map_err(|error| format!("{path} could not be read: {error}"));
            self.examined.insert(mapping.file.clone(), Examined { version, library });
            self.probed_mappings.remove(&mapping.file);
        }
        let known = self.examined.get(&mapping.file).ok_or_else(|| format!("{path} could not be opened"))?;
        let library = known.library.clone()?;
        if library.layer.is_none() && Layer::named(&mapping.file.path).is_some() {
            return Err(format!("{path} could not be probed: its symbol table lists no allocator"));
        }
        Ok(Loaded { library, mapping })
    }

    /// Everything that a process has loaded and that can be read, lowest address first.
    pub fn libraries_of(&mut self, pid: Pid) -> Vec<Loaded> {
        Mapping::all_of(pid).into_iter().filter_map(|mapping| self.examine(mapping).ok()).collect()
    }

    /// Probes a driver before any process of the job has loaded it.
    pub fn anticipate(&mut self, path: &Path) {
        if self.probes_allocators
            && let Some(file) = open_regular(path)
            && let Ok(library) = Library::read(&file, &self.detail)
            && library.layer.is_some_and(|layer| layer != Layer::Runtime)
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
            Some(Layer::Runtime) => self.probes_allocators && !self.has_driver,
            Some(_) => self.probes_allocators,
            None => self.attacher.is_some() && !library.hooks.rare.is_empty(),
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

    /// Probes a file in one process only, so that other users of the file pay nothing.
    pub fn probe_process(&mut self, loaded: &Loaded, sites: &[Site]) -> Result<()> {
        let Mapping { pid, file, .. } = &loaded.mapping;
        if sites.is_empty() || self.process_links.get(pid).is_some_and(|(files, _)| files.contains(file)) {
            return Ok(());
        }
        let attacher = self.attacher.as_mut().context("there are no probes")?;
        let opened =
            loaded.mapping.open().with_context(|| format!("{} could not be opened", file.path.display()))?;
        let links = attacher.attach(&opened, sites, Some(*pid))?;
        let own = self.process_links.entry(*pid).or_default();
        own.0.push(file.clone());
        own.1.extend(links);
        Ok(())
    }

    /// Has the kernel programs take in processes that are no descendants of the tree's.
    pub fn adopt(&mut self, pids: &[Pid]) -> Result<()> {
        self.attacher.as_mut().context("there are no probes")?.adopt(pids)
    }

    /// The process has exited or exec'd.
    pub fn forget(&mut self, pid: Pid) {
        if let Some((_, links)) = self.process_links.remove(&pid) {
            // Removal waits on the kernel for some 50 ms, in which a library could load unprobed.
            let _ = std::thread::Builder::new().spawn(move || links.detach());
        }
    }

    pub fn take_links(&mut self) -> Links {
        let mut links = std::mem::take(&mut self.links);
        self.process_links.drain().for_each(|(_, (_, own))| links.extend(own));
        links
    }

    fn probe_file(&mut self, file: &File, library: &Library, path: &Path) -> Probed {
        let identity =
            FileVersion::of(file).ok_or_else(|| format!("{} could not be read", path.display()))?;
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
        let numbered = |site: &Site| {
            let cookie = HookCookie { value: site.cookie as u32, attachment: attachment.into() };
            Site { cookie: zerocopy::transmute!(cookie), ..*site }
        };
        let mut sites: Vec<_> = library.hooks.rare.iter().map(numbered).collect();
        for &(offset, row) in &library.calls {
            let cookie = CATALOG[row].cookie(row, attachment);
            let entry = Site { program: Uprobe::CallEntered, offset, cookie: zerocopy::transmute!(cookie) };
            sites.push(entry);
            sites.extend(
                cookie.has(CallCookie::AT_RETURN).then_some(Site { program: Uprobe::CallReturned, ..entry }),
            );
        }
        self.links.extend(attacher.attach(file, &sites, None)?);
        Ok(())
    }
}
