//! Attaches programs that do nothing, which shows what the kernel charges for a probe alone.

use std::{
    ffi::{CStr, CString},
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    thread,
};

use anyhow::{Context, Result, ensure};
use aya_obj::generated::{
    BPF_F_UPROBE_MULTI_RETURN, bpf_attach_type::BPF_TRACE_UPROBE_MULTI, bpf_attr, bpf_cmd, bpf_prog_type,
};

/// `r0 = 0`, and `exit`.
const EMPTY_PROGRAM: [u64; 2] = [0xb7, 0x95];

/// Empty probes, which stay in place until this is dropped.
pub struct Floor(Vec<OwnedFd>);

impl Floor {
    pub fn on_tracepoint(name: &CStr) -> Result<Self> {
        let program = load(bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT, 0)?;
        let link = bpf(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |request| {
            request.raw_tracepoint.name = name.as_ptr() as u64;
            request.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
        });
        Ok(Self(vec![link.context("cannot attach to the tracepoint")?]))
    }

    /// On the very instructions that `gputrace --verbose` says it probed, in the same kind of link.
    pub fn in_place_of(log: &[String]) -> Result<Self> {
        let program = load(bpf_prog_type::BPF_PROG_TYPE_KPROBE, BPF_TRACE_UPROBE_MULTI as u32)?;
        let attachments = log.iter().filter_map(|line| Some(line.split_once("attaching ")?.1));
        let links = attachments.map(|text| attach(&program, text).with_context(|| text.to_owned()));
        let floor = Self(links.collect::<Result<_>>()?);
        ensure!(!floor.0.is_empty(), "gputrace logged no probe");
        Ok(floor)
    }
}

impl Drop for Floor {
    /// Each removal waits for the kernel, and the waits can overlap.
    fn drop(&mut self) {
        thread::scope(|scope| self.0.drain(..).for_each(|link| drop(scope.spawn(|| drop(link)))));
    }
}

/// `text` is `PROGRAM for pid PID at [OFFSETS] in PATH`, where pid 0 is every process.
fn attach(program: &OwnedFd, text: &str) -> Result<OwnedFd> {
    let (name, rest) = text.split_once(" for pid ").context("no pid")?;
    let (pid, rest) = rest.split_once(" at ").context("no offsets")?;
    let (offsets, path) = rest.split_once(" in ").context("no path")?;
    let offsets: Vec<u64> = serde_json::from_str(offsets)?;
    let (pid, path) = (pid.parse()?, CString::new(path)?);
    let link = bpf(bpf_cmd::BPF_LINK_CREATE, |request| {
        request.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        request.link_create.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
        // SAFETY: the request starts as zeros, which every member of its unions accepts.
        let probes = unsafe { &mut request.link_create.__bindgen_anon_3.uprobe_multi };
        (probes.path, probes.pid) = (path.as_ptr() as u64, pid);
        (probes.offsets, probes.cnt) = (offsets.as_ptr() as u64, offsets.len() as u32);
        probes.flags = if name == "call_returned" { BPF_F_UPROBE_MULTI_RETURN } else { 0 };
    });
    link.context("cannot attach empty probes; they need Linux 6.10 or later")
}

fn load(kind: bpf_prog_type, attach_type: u32) -> Result<OwnedFd> {
    let program = bpf(bpf_cmd::BPF_PROG_LOAD, |request| {
        // SAFETY: the request starts as zeros, which every member of its unions accepts.
        let program = unsafe { &mut request.__bindgen_anon_3 };
        (program.prog_type, program.expected_attach_type) = (kind as u32, attach_type);
        let instructions: &'static [u64] = &EMPTY_PROGRAM;
        (program.insns, program.insn_cnt) = (instructions.as_ptr() as u64, instructions.len() as u32);
        program.license = c"Dual MIT/GPL".as_ptr() as u64;
    });
    program.context("the kernel refused an empty program")
}

fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the request is made of integers, the memory that it points to outlives the call, and
    // each command used here returns a new descriptor.
    unsafe {
        let mut request: bpf_attr = std::mem::zeroed();
        fill(&mut request);
        match libc::syscall(libc::SYS_bpf, command as u32, &raw const request, size_of::<bpf_attr>()) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}
