//! Attaches many uprobes as one link, which aya 0.14 cannot. Removing 40 probes takes 0.09 s this
//! way and 3.8 s one by one. Delete this file once the toolchain allows aya 0.16.

use std::{
    collections::{HashMap, HashSet},
    ffi::CStr,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use anyhow::{Context, Result};
use aya::{Ebpf, maps::Map};
use aya_obj::{
    Object, ProgramSection,
    generated::{BPF_F_UPROBE_MULTI_RETURN, bpf_attach_type::BPF_TRACE_UPROBE_MULTI, bpf_cmd, bpf_prog_type},
};

use crate::model::Pid;

/// The kernel's `bpf_attr` for loading a program, as far as it is used.
#[derive(Default)]
#[repr(C)]
struct LoadRequest {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log_and_version: [u32; 6],
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
}

/// The kernel's `bpf_attr` for a multi-uprobe link.
#[derive(Default)]
#[repr(C)]
struct LinkRequest {
    program: u32,
    target: u32,
    attach_type: u32,
    flags: u32,
    path: u64,
    offsets: u64,
    semaphores: u64,
    cookies: u64,
    count: u32,
    uprobe_flags: u32,
    pid: u32,
    zero: u32,
}

fn bpf<T>(command: bpf_cmd, request: &T) -> io::Result<OwnedFd> {
    // SAFETY: both requests have the kernel's layout with no padding, the memory that they point
    // to outlives the call, and both commands return a new descriptor.
    unsafe {
        match libc::syscall(libc::SYS_bpf, command as u32, std::ptr::from_ref(request), size_of::<T>()) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}

pub struct MultiPrograms {
    /// Relocated onto the maps that aya made.
    object: Object,
    /// The instructions name these by number, and are loaded long after another owner may have gone.
    _maps: Vec<OwnedFd>,
    loaded: HashMap<String, OwnedFd>,
    /// Before Linux 6.10 a link's pid filter could pass over the process's other threads.
    pub filters_whole_processes: bool,
}

impl MultiPrograms {
    /// None on a kernel without such links. `known_good` names a program to try that with.
    pub fn new(bytes: &[u8], ebpf: &Ebpf, known_good: &str) -> Result<Option<Self>> {
        let mut object = Object::parse(bytes)?;
        let maps = std::mem::take(&mut object.maps);
        let (mut descriptors, mut held) = (Vec::new(), Vec::new());
        for (name, definition) in &maps {
            let Some(
                Map::Array(map)
                | Map::PerCpuArray(map)
                | Map::HashMap(map)
                | Map::LruHashMap(map)
                | Map::RingBuf(map),
            ) = ebpf.map(name)
            else {
                anyhow::bail!("map {name} is of a kind that cannot be shared");
            };
            let descriptor = map.fd().as_fd().try_clone_to_owned()?;
            descriptors.push((name.as_str(), descriptor.as_raw_fd(), definition));
            held.push(descriptor);
        }
        let sections: HashSet<_> = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(descriptors.into_iter(), &sections)?;
        object.relocate_calls(&sections)?;

        let mut programs =
            Self { object, _maps: held, loaded: HashMap::new(), filters_whole_processes: false };
        let mut refusal = |pid| {
            programs
                .attach(known_good, c"/", &[(0, 0)], pid)
                .err()?
                .downcast::<io::Error>()
                .ok()?
                .raw_os_error()
        };
        // A kernel with the links gets as far as finding that "/" is not a file. The fix for the
        // pid filter came with a check for negative pids.
        if refusal(None) != Some(libc::EBADF) {
            return Ok(None);
        }
        programs.filters_whole_processes = refusal(Some(u32::MAX)) == Some(libc::EINVAL);
        Ok(Some(programs))
    }

    /// `sites` are file offsets with their cookies. With no pid, every process is probed.
    pub fn attach(
        &mut self,
        program: &str,
        path: &CStr,
        sites: &[(u64, u64)],
        pid: Option<Pid>,
    ) -> Result<OwnedFd> {
        let is_return = matches!(self.object.programs[program].section, ProgramSection::URetProbe { .. });
        let (offsets, cookies): (Vec<u64>, Vec<u64>) = sites.iter().copied().unzip();
        let request = LinkRequest {
            program: self.load(program)?.as_raw_fd() as u32,
            attach_type: BPF_TRACE_UPROBE_MULTI as u32,
            path: path.as_ptr() as u64,
            offsets: offsets.as_ptr() as u64,
            cookies: cookies.as_ptr() as u64,
            count: sites.len() as u32,
            uprobe_flags: if is_return { BPF_F_UPROBE_MULTI_RETURN } else { 0 },
            pid: pid.unwrap_or(0),
            ..LinkRequest::default()
        };
        Ok(bpf(bpf_cmd::BPF_LINK_CREATE, &request)?)
    }

    pub fn load(&mut self, name: &str) -> Result<BorrowedFd<'_>> {
        if !self.loaded.contains_key(name) {
            let program = &self.object.programs[name];
            let instructions = &self.object.functions[&program.function_key()].instructions;
            let mut request = LoadRequest {
                program_type: bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32,
                instruction_count: instructions.len() as u32,
                instructions: instructions.as_ptr() as u64,
                license: program.license.as_ptr() as u64,
                attach_type: BPF_TRACE_UPROBE_MULTI as u32,
                ..LoadRequest::default()
            };
            request.name.iter_mut().take(15).zip(name.bytes()).for_each(|(slot, byte)| *slot = byte);
            let descriptor = bpf(bpf_cmd::BPF_PROG_LOAD, &request)
                .with_context(|| format!("the kernel refused program {name}"))?;
            self.loaded.insert(name.to_owned(), descriptor);
        }
        Ok(self.loaded[name].as_fd())
    }
}
