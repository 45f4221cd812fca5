//! Facts about the machine, and about the software that a job runs.

use std::{io::Read, os::unix::fs::MetadataExt};

use procfs::{CpuInfo, Current, Meminfo};

use crate::{
    capture::discover::{Loaded, mapping::open_regular},
    model::host::Host,
};

pub fn describe() -> Host {
    let system = rustix::system::uname();
    let memory = Meminfo::current().ok();
    // The first processor's entry is enough, and reading them all wakes each one.
    let mut cpu_info = Vec::new();
    let _ = std::fs::File::open("/proc/cpuinfo").and_then(|file| file.take(512).read_to_end(&mut cpu_info));
    let cpu_info: Option<CpuInfo> = procfs::FromRead::from_read(&cpu_info[..]).ok();
    Host {
        name: system.nodename().to_string_lossy().into_owned(),
        kernel: system.release().to_string_lossy().into_owned(),
        architecture: system.machine().to_string_lossy().into_owned(),
        cpu_model: cpu_info.and_then(|info| info.model_name(0).map(str::to_owned)),
        cpus: aya::util::online_cpus().map_or(1, |cpus| cpus.len() as u32),
        ram_total_bytes: memory.as_ref().map(|memory| memory.mem_total),
        ram_used_bytes: memory
            .as_ref()
            .and_then(|memory| memory.mem_total.checked_sub(memory.mem_available?)),
        ram_free_bytes: memory.as_ref().map(|memory| memory.mem_free),
        ..Host::default()
    }
}

/// The kernel gives that one the same inode on every host. One built without namespaces has no link.
pub fn is_in_first_pid_namespace() -> bool {
    std::fs::metadata("/proc/self/ns/pid").ok().is_none_or(|namespace| namespace.ino() == 0xefff_fffc)
}

/// The kernel keeps three resident counters, and each CPU may hold back up to a batch of each.
pub fn resident_error_bytes(cpus: u32) -> u64 {
    let batch_pages = u64::from((2 * cpus).max(32));
    3 * u64::from(cpus) * batch_pages * rustix::param::page_size() as u64
}

/// Before Linux 6.2 a thread reports at every 66th fault, and a fault on a file maps up to 16 pages.
pub fn thread_error_bytes() -> u64 {
    66 * 16 * rustix::param::page_size() as u64
}

pub fn python_version(interpreter: &Loaded) -> Option<String> {
    if let Some(version) = interpreter.library.python_version {
        let [.., major, minor, patch, _] = version.to_be_bytes();
        return Some(format!("{major}.{minor}.{patch}"));
    }
    let (_, rest) = interpreter.mapping.file.path.file_name()?.to_str()?.split_once("python3.")?;
    Some(format!("3.{}", rest.split(|character: char| !character.is_ascii_digit()).next()?))
}

/// From `version.py`, which lies beside the folder of PyTorch's libraries.
pub fn torch_version(library: &Loaded) -> Option<String> {
    let path = library.mapping.file.path.parent()?.with_file_name("version.py");
    let mut source = String::new();
    open_regular(&library.mapping.seen_from_outside(&path))?.take(4096).read_to_string(&mut source).ok()?;
    let version =
        source.lines().find_map(|line| line.strip_prefix("__version__ = "))?.trim_matches(['\'', '"']);
    let is_version = version.len() <= 64
        && version.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".+-_".contains(&byte));
    is_version.then(|| version.to_owned())
}

/// Our own CPU seconds, resident bytes and open descriptors.
pub fn own_cost() -> (f64, u64, u64) {
    let spent = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    let resident_bytes =
        super::processes::read_sizes(std::process::id(), "status", ["VmRSS"]).map_or(0, |[bytes]| bytes);
    let descriptors = std::fs::read_dir("/proc/self/fd").map_or(0, |entries| entries.count() as u64);
    (spent.tv_sec as f64 + spent.tv_nsec as f64 / 1e9, resident_bytes, descriptors)
}
