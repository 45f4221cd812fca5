//! Puts uprobes on a file, by the best means that the kernel has.

use std::{any::Any, ffi::CString, fs::File, num::NonZeroU32, os::fd::AsRawFd};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{
        UProbe,
        uprobe::{UProbeAttachLocation, UProbeAttachPoint, UProbeScope},
    },
};

use super::multi_link::MultiPrograms;
use crate::{capture::descriptors, model::Pid};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Uprobe {
    // Returns sort first, so that a call whose entry was seen has its return seen too.
    CallReturned,
    CallEntered,
    TorchCountersEnding,
    TorchOutOfMemory,
    TensorChanged,
    // Ends sort first, so that a range whose beginning was seen has its end seen too.
    RangeEnded,
    RangeBegan,
    InterpreterFinalising,
}

/// One probe: a program, and the file offset and cookie to attach it with.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Site {
    pub program: Uprobe,
    pub offset: u64,
    pub cookie: u64,
}

impl Uprobe {
    pub fn name(self) -> &'static str {
        match self {
            Self::CallEntered => "call_entered",
            Self::CallReturned => "call_returned",
            Self::TorchCountersEnding => "torch_counters_ending",
            Self::TorchOutOfMemory => "torch_out_of_memory",
            Self::TensorChanged => "tensor_changed",
            Self::RangeBegan => "range_began",
            Self::RangeEnded => "range_ended",
            Self::InterpreterFinalising => "interpreter_finalising",
        }
    }
}

/// Probes that stay in place until this is dropped or gputrace ends, however it ends.
#[derive(Default)]
pub struct Links(Vec<Box<dyn Any + Send>>);

impl Links {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Takes in anything else that is slow to close.
    pub fn push(&mut self, other: impl Any + Send) {
        self.0.push(Box::new(other));
    }

    /// Each removal waits for the kernel's readers, and those waits can overlap.
    pub fn detach(mut self) {
        const THREADS: usize = 32;
        let share = self.0.len().div_ceil(THREADS);
        std::thread::scope(|scope| {
            while !self.0.is_empty() {
                let links = self.0.split_off(self.0.len().saturating_sub(share));
                // Without a thread, the closure and its links are dropped here instead.
                let _ = std::thread::Builder::new().spawn_scoped(scope, move || drop(links));
            }
        });
    }
}

pub struct Attacher {
    pub(super) ebpf: Ebpf,
    pub(super) multi: Option<MultiPrograms>,
}

impl Attacher {
    pub fn has_multi_links(&self) -> bool {
        self.multi.is_some()
    }

    /// With no pid, every process is probed.
    pub fn attach(&mut self, file: &File, sites: &[Site], pid: Option<Pid>) -> Result<Links> {
        let mut sites = sites.to_vec();
        sites.sort_unstable();
        let mut links = Links::default();
        for alike in sites.chunk_by(|a, b| a.program == b.program) {
            let points: Vec<_> = alike.iter().map(|site| (site.offset, site.cookie)).collect();
            let attached = self.attach_program(alike[0].program, file, &points, pid);
            links.extend(attached.map_err(descriptors::explain)?);
        }
        descriptors::ensure_spare()?;
        Ok(links)
    }

    /// `sites` are file offsets with their cookies.
    fn attach_program(
        &mut self,
        program: Uprobe,
        file: &File,
        sites: &[(u64, u64)],
        pid: Option<Pid>,
    ) -> Result<Links> {
        // By descriptor, so that the probes land in the very file whose code was decoded.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        log::debug!(
            "attaching {} for pid {} at {:?} in {}",
            program.name(),
            pid.unwrap_or(0),
            sites.iter().map(|(offset, _)| offset).collect::<Vec<_>>(),
            std::fs::read_link(&path).unwrap_or_default().display(),
        );
        let mut links = Links::default();
        if let Some(multi) =
            self.multi.as_mut().filter(|multi| pid.is_none() || multi.filters_whole_processes)
        {
            links.push(multi.attach(program.name(), &CString::new(path)?, sites, pid)?);
            return Ok(links);
        }
        let uprobe: &mut UProbe =
            self.ebpf.program_mut(program.name()).context("no such program")?.try_into()?;
        if uprobe.fd().is_err() {
            uprobe.load()?;
        }
        let scope = pid.and_then(NonZeroU32::new).map_or(UProbeScope::AllProcesses, UProbeScope::OneProcess);
        for &(offset, cookie) in sites {
            let point = UProbeAttachPoint {
                location: UProbeAttachLocation::AbsoluteOffset(offset),
                cookie: Some(cookie),
            };
            let id = uprobe.attach(point, &path, scope)?;
            links.push(uprobe.take_link(id)?);
        }
        Ok(links)
    }
}
