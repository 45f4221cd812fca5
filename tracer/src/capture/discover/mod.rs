//! Finds the libraries that matter among those that a job maps, and probes each file once.

pub mod elf;
#[cfg(test)]
mod fuzz;
pub mod hooks;
pub mod library;
pub mod loads;
pub mod mapping;
#[cfg(test)]
pub mod sample;
pub mod search;
mod writes;

use std::{collections::VecDeque, fs::File, os::fd::BorrowedFd, path::Path, sync::Arc};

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
use writes::{Watch, Writes};

/// Past this many examined files, all are forgotten, and read again as they are met.
const MAX_REMEMBERED_FILES: usize = 4096;
const MAX_MAPPERS: usize = 64;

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

struct ProbedFile {
    probed: Probed,
    is_driver: bool,
    links: Links,
    /// The latest processes that were seen to map it, and as what.
    mappers: VecDeque<(Pid, MappedFile)>,
    /// None for one that is kept for jobs to come.
    seen_ns: Option<u64>,
    watch: Option<Watch>,
}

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
    probed_files: FxHashMap<FileVersion, ProbedFile>,
    writes: Option<Writes>,
    attachments: u16,
    detail: Detail,
    /// Each process's own probes, and the files that they are on.
    process_links: FxHashMap<Pid, (Vec<MappedFile>, Links)>,
}

impl Discovery {
    pub fn new(attacher: Option<Attacher>, probes_allocators: bool, detail: Detail) -> Self {
        Self {
            writes: attacher.as_ref().and_then(|_| Writes::listen()),
            attacher,
            probes_allocators,
            detail,
            process_links: FxHashMap::default(),
            examined: FxHashMap::default(),
            probed_files: FxHashMap::default(),
            attachments: 0,
        }
    }

    pub fn examine(&mut self, mapping: Mapping) -> Result<Loaded, String> {
        if self.examined.len() >= MAX_REMEMBERED_FILES {
            self.examined.clear();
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
            let _ = self.probe_file(&file, &library, path, None);
        }
    }

    /// None if the library needs no probes, or none are to be had.
    pub fn probe(&mut self, loaded: &Loaded) -> Option<Probed> {
        let Loaded { library, mapping } = loaded;
        let is_wanted = match library.layer {
            Some(Layer::Runtime) => {
                self.probes_allocators && !self.probed_files.values().any(|file| file.is_driver)
            }
            Some(_) => self.probes_allocators,
            None => self.attacher.is_some() && !library.hooks.rare.is_empty(),
        };
        if !is_wanted {
            return None;
        }
        let Some(file) = mapping.open() else {
            // Its process has gone, and the file with it, but an earlier one may have mapped it too.
            let known = self
                .probed_files
                .values()
                .find(|file| file.mappers.iter().any(|(_, mapped)| *mapped == mapping.file));
            return Some(
                known.map_or(Err(format!("{} could not be opened", mapping.file.path.display())), |file| {
                    file.probed.clone()
                }),
            );
        };
        Some(self.probe_file(&file, library, &mapping.file.path, Some(mapping)))
    }

    pub fn probed_files(&self) -> usize {
        self.probed_files.values().filter(|file| file.probed.is_ok()).count()
    }

    pub fn has_unprobed_file(&self) -> bool {
        self.probed_files.values().any(|file| file.probed.is_err())
    }

    /// Removes the probes from files that no process has mapped since `before_ns`. A process that
    /// only inherited a mapping is not known as a mapper, so `members` are looked at too.
    pub fn remove_unused(&mut self, before_ns: u64, members: &[Pid]) {
        let mut mapped = FxHashMap::<Pid, Vec<Mapping>>::default();
        let mut unused = Links::default();
        self.probed_files.retain(|_, file| {
            if file.seen_ns.is_none_or(|seen_ns| seen_ns > before_ns) {
                return true;
            }
            let is_this = |mapping: &&Mapping| {
                file.mappers.iter().any(|(_, known)| {
                    (known.device, known.inode) == (mapping.file.device, mapping.file.inode)
                })
            };
            let mut suspects = file.mappers.iter().rev().map(|(pid, _)| pid).chain(members);
            let holder = suspects.find_map(|&pid| {
                mapped.entry(pid).or_insert_with(|| Mapping::all_of(pid)).iter().find(is_this).cloned()
            });
            match &holder {
                Some(mapping) => file.note(mapping),
                None => {
                    unused.extend(std::mem::take(&mut file.links));
                    self.writes.iter().zip(file.watch).for_each(|(writes, watch)| writes.forget(watch));
                }
            }
            holder.is_some()
        });
        detach_later(unused);
    }

    /// Readable when [`Self::remove_overwritten`] has work.
    pub fn write_bell(&self) -> Option<BorrowedFd<'_>> {
        self.writes.as_ref().map(Writes::descriptor)
    }

    /// Removes the probes from files that have been written to, and says whether there were any.
    pub fn remove_overwritten(&mut self) -> bool {
        let written = self.writes.as_ref().map(Writes::take).unwrap_or_default();
        let mut stale = Links::default();
        self.probed_files
            .extract_if(|_, file| file.watch.is_some_and(|watch| written.contains(&watch)))
            .for_each(|(_, file)| stale.extend(file.links));
        let were_any = !stale.is_empty();
        // Not later: a new probe at the same offset would take over the old one's instruction.
        stale.detach();
        were_any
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
            detach_later(links);
        }
    }

    pub fn take_links(&mut self) -> Links {
        let mut links = Links::default();
        self.probed_files.drain().for_each(|(_, file)| links.extend(file.links));
        self.process_links.drain().for_each(|(_, (_, own))| links.extend(own));
        links.push(self.writes.take());
        links
    }

    /// With no mapping, the probes stay whether the file is used or not.
    fn probe_file(
        &mut self,
        file: &File,
        library: &Library,
        path: &Path,
        mapping: Option<&Mapping>,
    ) -> Probed {
        let identity =
            FileVersion::of(file).ok_or_else(|| format!("{} could not be read", path.display()))?;
        if !self.probed_files.contains_key(&identity) {
            // If it was overwritten in place, the old probes may now be inside instructions.
            self.probed_files.retain(|known, _| !known.is_same_inode(&identity));
            let watch = self.writes.as_ref().and_then(|writes| writes.watch(file));
            let (probed, links) = match self.attach(file, library) {
                Ok(links) => (Ok(now_ns()), links),
                Err(error) => {
                    (Err(format!("{} could not be probed: {error:#}", path.display())), Links::default())
                }
            };
            log::debug!("probing {}: {probed:?}", path.display());
            let is_driver = probed.is_ok() && library.layer == Some(Layer::Driver);
            let seen_ns = mapping.map(|_| now_ns());
            self.probed_files.insert(
                identity,
                ProbedFile { probed, is_driver, links, mappers: VecDeque::new(), seen_ns, watch },
            );
        }
        let known = self.probed_files.get_mut(&identity).ok_or("it has gone")?;
        mapping.into_iter().for_each(|mapping| known.note(mapping));
        known.probed.clone()
    }

    fn attach(&mut self, file: &File, library: &Library) -> Result<Links> {
        let attacher = self.attacher.as_mut().context("there are no probes")?;
        self.attachments = self.attachments.wrapping_add(1);
        let attachment = self.attachments;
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
        attacher.attach(file, &sites, None)
    }
}

impl ProbedFile {
    fn note(&mut self, mapping: &Mapping) {
        self.seen_ns = self.seen_ns.map(|_| now_ns());
        self.mappers.retain(|(pid, _)| *pid != mapping.pid);
        self.mappers.push_back((mapping.pid, mapping.file.clone()));
        if self.mappers.len() > MAX_MAPPERS {
            self.mappers.pop_front();
        }
    }
}

/// Removal waits on the kernel for some 50 ms, in which a library could load unprobed.
fn detach_later(links: Links) {
    if !links.is_empty() {
        let _ = std::thread::Builder::new().spawn(move || links.detach());
    }
}
