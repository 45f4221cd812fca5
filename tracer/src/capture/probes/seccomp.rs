//! Finds out whether a return probe would kill a process that runs under a seccomp filter.
//!
//! On x86-64, Linux 6.11 made such probes return through a new system call, which filters refuse.
//! Probes on a library reach every process that uses it, so this is tried on a child of our own.

use std::{
    fs::File,
    io::{Read, Write},
};

use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::attach::{Attacher, Site, Uprobe};

pub const PROBLEM: &str = "on this kernel a return probe kills any process under seccomp, so none was attached; \
    update to Linux 6.12.14, 6.13.3 or later";

/// The system call's number on x86-64.
const URETPROBE: u32 = 335;

/// The fix came in 6.14, and was taken back into some builds of these.
pub fn may_be_affected(architecture: &str, major: u8, minor: u8) -> bool {
    architecture == "x86_64" && major == 6 && (11..=13).contains(&minor)
}

#[inline(never)]
extern "C" fn probed(value: i32) -> i32 {
    std::hint::black_box(value)
}

pub fn filtered_process_survives(attacher: &mut Attacher) -> Result<bool> {
    let address = probed as *const () as u64;
    let maps = procfs::process::Process::myself()?.maps()?;
    let own = maps
        .iter()
        .find(|map| (map.address.0..map.address.1).contains(&address))
        .context("cannot find our own code")?;
    let site =
        Site { program: Uprobe::CallReturned, offset: address - own.address.0 + own.offset, cookie: 0 };
    let (mut go_reader, mut go_writer) = std::io::pipe()?;

    // SAFETY: the child makes only system calls, which is safe whatever other threads were doing.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(go_writer);
        let status = if go_reader.read_exact(&mut [0]).is_ok() && forbid_the_call() { probed(0) } else { 1 };
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(status) };
    }
    let child = Pid::from_raw(child.max(0)).context("cannot fork")?;
    let pid = child.as_raw_nonzero().get() as u32;
    let links = attacher.attach(&File::open("/proc/self/exe")?, &[site], Some(pid));
    if links.is_ok() {
        go_writer.write_all(&[0])?;
    }
    drop(go_writer);
    let status = waitpid(Some(child), WaitOptions::empty())?;
    links?;
    Ok(status.is_some_and(|(_, status)| status.exit_status() == Some(0)))
}

fn forbid_the_call() -> bool {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    // An error, not a kill: the probe's trampoline then crashes just the same, with no audit record.
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, URETPROBE, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let no_core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers are to live values of the types that these calls take.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &no_core) == 0
            && libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_between_the_change_and_its_fix_are_tried() {
        let tried: Vec<_> = (8..=15).filter(|&minor| may_be_affected("x86_64", 6, minor)).collect();
        assert_eq!(tried, [11, 12, 13]);
        assert!(!may_be_affected("aarch64", 6, 12));
        assert!(!may_be_affected("x86_64", 7, 12));
    }
}
