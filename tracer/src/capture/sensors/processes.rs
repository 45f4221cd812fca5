//! Follows processes through procfs: their resident memory always, and the tree itself where the
//! kernel programs do not.

use std::fs;

use procfs::{
    FromRead,
    process::{Stat, StatFlags},
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    capture::{
        clock::{now_ns, read_ns},
        program,
        sink::Sink,
    },
    model::{
        Pid,
        event::{ProcessChange, ResidentSample, What},
    },
};

/// Memory can pass from one process to another in this time, and be counted in both.
const MAX_SWEEP_SKEW_NS: u64 = 5_000_000;
const SWEEP_NS_A_PROCESS: u64 = 200_000;

/// None once the process has ended. A zombie whose other threads still run has not.
pub fn stat(pid: Pid) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat"))
        .ok()
        .filter(|stat| !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1)
}

pub fn has_not_exec_since_fork(stat: &Stat) -> bool {
    stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0
}

/// Whether the process is a vfork child, which shows its parent's memory as its own.
pub fn borrows_memory(stat: &Stat) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: the call takes only integers.
    has_not_exec_since_fork(stat)
        && unsafe { libc::syscall(libc::SYS_kcmp, stat.pid, stat.ppid, KCMP_VM, 0, 0) } == 0
}

/// The `kB` fields with these names, in bytes. procfs's parsers refuse a name that is not UTF-8.
pub fn read_sizes<const N: usize>(pid: Pid, file: &str, names: [&str; N]) -> Option<[u64; N]> {
    let text = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let mut sizes = [0; N];
    for (size, name) in sizes.iter_mut().zip(names) {
        let value =
            text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.strip_suffix("kB"))?;
        *size = value.trim().parse::<u64>().ok()? * 1024;
    }
    Some(sizes)
}

/// Reports each live process's resident memory, and returns how much code each has mapped.
pub fn sweep_resident(sink: &Sink) -> FxHashMap<Pid, u64> {
    let pids = sink.live_pids();
    let began_ns = now_ns();
    let (mut samples, mut code_bytes, mut ended) = (Vec::new(), FxHashMap::default(), Vec::new());
    for &pid in &pids {
        let Some(stat) = stat(pid) else {
            ended.push(pid);
            continue;
        };
        if !borrows_memory(&stat)
            && let Some([bytes, high_water_bytes, library_bytes]) =
                read_sizes(pid, "status", ["VmRSS", "VmHWM", "VmLib"])
        {
            samples.push(ResidentSample { pid, bytes, high_water_bytes });
            code_bytes.insert(pid, library_bytes);
        }
    }
    if samples.len() <= 1 || now_ns() - began_ns <= MAX_SWEEP_SKEW_NS + SWEEP_NS_A_PROCESS * pids.len() as u64
    {
        sink.submit(What::ResidentSweep(samples));
    }
    // With the kernel programs this finds only an exit whose record was lost.
    for pid in ended.into_iter().filter(|&pid| stat(pid).is_none()) {
        sink.process(pid, ProcessChange::Exited);
    }
    code_bytes
}

/// Finds the tree by looking. A process that starts and ends between two looks is missed, and so
/// is one whose parent does.
#[derive(Default)]
pub struct TreeScanner {
    /// What tells each member from a later process with its pid, and from its own next program.
    members: FxHashMap<Pid, (u64, u64)>,
    strangers: FxHashSet<Pid>,
}

impl TreeScanner {
    pub fn start(&mut self, root: Pid, sink: &Sink) {
        match stat(root) {
            Some(stat) => self.join(&stat, sink),
            // It ran and ended before the first look.
            None => {
                let name = program::read_name(root).unwrap_or_default();
                sink.process(
                    root,
                    ProcessChange::Started { parent: std::process::id(), name, host_pid: None },
                );
                sink.process(root, ProcessChange::Exited);
            }
        }
    }

    /// Takes in a process that is no descendant of the others.
    pub fn adopt(&mut self, pid: Pid, sink: &Sink) {
        if let Some(stat) = stat(pid).filter(|_| !self.members.contains_key(&pid)) {
            self.strangers.remove(&pid);
            self.join(&stat, sink);
        }
    }

    /// Returns the processes that have exited or exec'd.
    pub fn scan(&mut self, sink: &Sink) -> Vec<Pid> {
        let mut gone = Vec::new();
        self.members.retain(|&pid, (started, stack)| {
            let stat = stat(pid).filter(|stat| stat.starttime == *started);
            match &stat {
                None => sink.process(pid, ProcessChange::Exited),
                // An exiting process shows no stack.
                Some(stat) if stat.startstack != *stack && stat.startstack != 0 => {
                    *stack = stat.startstack;
                    sink.process(pid, ProcessChange::Executed(program::read(pid).unwrap_or_default()));
                }
                Some(_) => return true,
            }
            gone.push(pid);
            stat.is_some()
        });

        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let present: FxHashSet<Pid> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        self.strangers.retain(|pid| present.contains(pid));
        let is_new = |pid: &&Pid| {
            !self.strangers.contains(pid) && !self.members.contains_key(pid) && **pid != std::process::id()
        };
        let mut new: Vec<Stat> = present.iter().filter(is_new).filter_map(|&pid| stat(pid)).collect();
        new.sort_by_key(|stat| (stat.starttime, stat.pid));
        for stat in new {
            if self.members.contains_key(&(stat.ppid as Pid)) {
                self.join(&stat, sink);
            } else {
                self.strangers.insert(stat.pid as Pid);
            }
        }
        gone
    }

    fn join(&mut self, stat: &Stat, sink: &Sink) {
        let pid = stat.pid as Pid;
        self.members.insert(pid, (stat.starttime, stat.startstack));
        sink.process(
            pid,
            ProcessChange::Started { parent: stat.ppid as Pid, name: stat.comm.clone(), host_pid: None },
        );
        if let Some(program) = program::read(pid) {
            sink.process(pid, ProcessChange::Described(program));
        }
    }
}

/// The unit in which procfs gives a process's start.
pub fn tick_ns() -> u64 {
    1_000_000_000 / rustix::param::clock_ticks_per_second()
}

/// Since the boot.
pub fn started_ticks(pid: Pid) -> Option<u64> {
    Some(stat(pid)?.starttime)
}

/// When the process started, on our clock, or up to a tick before.
pub fn started_ns(pid: Pid) -> Option<u64> {
    let since_boot_ns = started_ticks(pid)? * tick_ns();
    // In this order, a delay between the two clocks makes the start earlier and never later.
    let now_ns = now_ns();
    Some(now_ns.saturating_sub(read_ns(rustix::time::ClockId::Boottime).saturating_sub(since_boot_ns)))
}
