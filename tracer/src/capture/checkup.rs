//! Tries each source on this host, on nothing but our own children.

use std::{ffi::OsStr, sync::mpsc, time::Duration};

use super::{
    discover::{library::Library, loads::Loads, mapping::open_regular, search},
    probes::{self, Probes, seccomp},
    sensors::{
        drivers::{self, Opened},
        host,
    },
};
use crate::model::{event::Detail, host::Vendor, units::Unit};

/// A cold driver can take seconds to wake its devices.
const DRIVER_PATIENCE: Duration = Duration::from_secs(10);

pub struct Check {
    pub subject: &'static str,
    /// What was found, or the problem with its remedy.
    pub outcome: Result<String, String>,
}

pub fn run(library_path: Option<&OsStr>) -> Vec<Check> {
    let mut checks = Vec::new();
    let mut check = |subject, outcome| checks.push(Check { subject, outcome });
    let host = host::describe();
    let detail = Detail { stacks: true, phases: true, ..Detail::default() };
    let fullest = super::Settings { detail, ..Default::default() };
    match Probes::load(&fullest).and_then(|mut probes| probes.verify_uprobes().map(|()| probes)) {
        Ok(mut probes) => {
            check("eBPF", Ok(format!("the programs load on Linux {}", host.kernel)));
            let (error_bytes, holder) = match probes.totals.thread_error_bytes {
                Some(error_bytes) => (error_bytes, "thread"),
                None => (host::resident_error_bytes(host.cpus), "process"),
            };
            let error = Unit::Auto.format(error_bytes);
            let followed = format!("followed on every page fault, within {error} a {holder}");
            check(
                "host memory",
                probes
                    .host_memory_problem
                    .map_or(Ok(followed), |problem| Err(format!("{problem}; it will be sampled"))),
            );
            let speed = if probes.attacher.has_multi_links() {
                ""
            } else {
                "; before Linux 6.6 detaching takes some seconds"
            };
            check(
                "allocator probes",
                match seccomp::filtered_process_survives(&mut probes.attacher) {
                    Ok(true) => Ok(format!("they attach, and are safe for processes under seccomp{speed}")),
                    Ok(false) => Err(seccomp::PROBLEM.to_owned()),
                    Err(error) => {
                        Err(format!("{error:#}; the kernel must be built with CONFIG_UPROBE_EVENTS"))
                    }
                },
            );
            check(
                "library loads",
                match Loads::listen() {
                    Ok(_) => Ok("announced by the kernel as they happen".to_owned()),
                    Err(error) => Err(format!(
                        "perf_event_open failed ({error}), so they are polled for; allow that call in the container's seccomp profile"
                    )),
                },
            );
        }
        Err(_) if !probes::is_permitted() => {
            let problem = "it needs root; run gputrace with sudo. Without it PyTorch's counters are still read and the rest is sampled";
            check("eBPF", Err(problem.to_owned()));
        }
        Err(error) => check("eBPF", Err(format!("{error:#}. Until then everything is sampled"))),
    }
    check("PyTorch counters", reading_memory());
    check("GPU libraries", libraries(library_path));
    for (subject, vendor) in ["NVML", "AMD driver", "Intel driver"].into_iter().zip(Vendor::ALL) {
        driver(vendor).into_iter().for_each(|outcome| check(subject, outcome));
    }
    checks
}

fn reading_memory() -> Result<String, String> {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match (scope.trim(), rustix::process::geteuid().is_root()) {
        ("3", _) => {
            Err("kernel.yama.ptrace_scope is 3, which forbids reading any process; lower it and reboot"
                .to_owned())
        }
        (_, true) => Ok("readable in any process".to_owned()),
        ("2", _) => Err("kernel.yama.ptrace_scope is 2; run gputrace with sudo".to_owned()),
        ("1", _) => Ok("readable in commands that gputrace starts; with --pid, use sudo".to_owned()),
        _ => Ok("readable in your own processes".to_owned()),
    }
}

fn libraries(library_path: Option<&OsStr>) -> Result<String, String> {
    let describe = |path: std::path::PathBuf| {
        let library = Library::read(&open_regular(&path)?, &Detail::default())
            .ok()
            .filter(|library| library.layer.is_some())?;
        Some(format!("{} has {} functions to probe", path.display(), library.calls.len()))
    };
    let found: Vec<_> = search::likely_drivers(library_path).into_iter().filter_map(describe).collect();
    if found.is_empty() {
        let problem = "libcuda.so.1, libamdhip64 and libze_loader are not on the library path; install your GPU's driver. \
            A job's own copy is still probed as it loads";
        return Err(problem.to_owned());
    }
    Ok(found.join("; "))
}

/// None on a host with no device of this vendor's.
fn driver(vendor: Vendor) -> Option<Result<String, String>> {
    let (answer, answered) = mpsc::channel();
    std::thread::spawn(move || {
        let describe = |opened: Opened| {
            let devices = opened.devices.iter().map(|device| {
                let index = device.index.map_or(String::new(), |index| format!("{index}: "));
                format!("{index}{} ({})", device.name.as_deref().unwrap_or("unnamed"), device.uuid)
            });
            let version = opened.version.map_or(String::new(), |version| format!("driver {version} with "));
            format!("{version}{}", devices.collect::<Vec<_>>().join(", "))
        };
        answer.send(drivers::open(vendor).map(|opened| opened.map(describe)))
    });
    let outcome = answered
        .recv_timeout(DRIVER_PATIENCE)
        .unwrap_or(Err("it does not answer; see whether the vendor's own tool does".to_owned()));
    let consequence =
        "Without it gpu_process and gpu_device are unavailable for its devices, and the rest works";
    outcome.map_err(|problem| format!("{problem}. {consequence}")).transpose()
}
