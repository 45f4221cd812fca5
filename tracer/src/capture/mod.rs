//! The only code that touches the kernel, the drivers or the traced processes.

pub mod checkup;
mod clock;
mod descriptors;
pub mod discover;
mod inspector;
pub mod launch;
mod memory;
mod notice;
pub mod probes;
mod program;
mod reader;
pub mod sensors;
pub mod sink;
mod stacks;
pub mod target;
mod whole_host;

use std::{
    ffi::OsString,
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;

use crate::{
    ledger::{Ledger, window::Window},
    model::{
        event::{Detail, Run, What},
        host::{Source, Vendor},
    },
    recording::Recorder,
};
use discover::{Discovery, loads::Loads};
use inspector::{Inspector, Memo, Vitals};
use notice::{Notice, Notifier};
use probes::{
    Probes,
    attach::{Attacher, Links},
    ring::Ring,
    seccomp,
    totals::KernelTotals,
};
use reader::Reader;
use sensors::{drivers::Drivers, processes::TreeScanner, torch::TorchSensor};
use sink::Sink;
use stacks::{StackNumbers, callers::Callers, unwinding::Unwinding};
use target::Target;
pub use whole_host::HostSettings;

/// How long a job's start is put off for NVML's first answer, which shows who else is on the GPUs.
const LAUNCH_PATIENCE: Duration = Duration::from_millis(200);
/// A running job loses nothing by waiting, and that answer is its baseline.
const ATTACH_PATIENCE: Duration = Duration::from_secs(3);
/// How long the report is put off for a source's last reading.
const FINISH_PATIENCE: Duration = Duration::from_secs(1);
/// Naming frames means reading the symbols of libraries of a gigabyte.
const UNWINDING_PATIENCE: Duration = Duration::from_secs(20);

const NO_THREAD: &str = "cannot start a thread; raise the limit on processes";

#[derive(Default)]
pub struct Settings {
    /// For a whole host.
    pub fleet: Option<crate::fleet::Settings>,
    /// Sample resident memory, rather than make every page fault on the host pay for a probe.
    pub skips_faults: bool,
    pub interval: Duration,
    pub uses_probes: bool,
    pub detail: Detail,
    pub window: Window,
    pub recorders: Vec<Recorder>,
    pub rank: Option<u32>,
    /// Indices and UUIDs of the only devices to count; empty for all.
    pub devices: Vec<String>,
    /// Measure sharing even where that stalls the job.
    pub wants_pss: bool,
    /// The job's `LD_LIBRARY_PATH`.
    pub library_path: Option<OsString>,
}

/// Tracing in progress. Its threads run until the process ends.
pub struct Capture {
    sink: Arc<Sink>,
    target: Target,
    interval: Duration,
    wants_pss: bool,
    notifier: Notifier,
    drivers: Drivers,
    kernel_totals: Option<Arc<Mutex<KernelTotals>>>,
    unwinding: Option<Unwinding>,
    vitals: Arc<Vitals>,
    /// Until [`Capture::follow`].
    inspector: Mutex<Option<Inspector>>,
}

impl Capture {
    /// Puts the probes in place. A held job may be released once this returns.
    pub fn prepare(target: Target, settings: &Settings) -> Result<Self> {
        descriptors::raise_limit();
        descriptors::ensure_spare()?;
        let sink = Arc::new(Sink::new(settings));
        let drivers = Drivers::start(&sink, settings.interval)?;
        let (notifier, notices) = notice::channel(drivers.clone())?;

        let host = sensors::host::describe();
        let began = || {
            What::Began(Box::new(Run {
                began_unix_ns: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
                rank: settings.rank,
                workload: None,
                root: target.root(),
                devices: settings.devices.clone(),
                is_attached: target.is_running(),
                resident_error_bytes: sensors::host::resident_error_bytes(host.cpus),
                host: host.clone(),
                detail: settings.detail.clone(),
            }))
        };
        let probes =
            if settings.uses_probes { Probes::load(settings) } else { Err(anyhow!("--no-probes was given")) };
        // Listening comes before looking, so that no library falls between the two.
        let loads = probes
            .is_ok()
            .then(Loads::listen)
            .and_then(|loads| loads.inspect_err(|error| log::debug!("{error:#}")).ok());
        let probes = probes.and_then(|probes| descriptors::ensure_spare().map(|()| probes));
        let loads = loads.filter(|_| probes.is_ok());
        if target.is_running() {
            sink.submit(began());
        }
        let probes = probes.and_then(|mut probes| probes.adopt(&target).map(|()| probes));
        let probes = probes.map_err(descriptors::explain);

        let numbers = Arc::new(StackNumbers::default());
        let unwinding =
            settings.detail.stacks.then(|| Unwinding::start(&sink, numbers.clone())).transpose()?;
        let (mut discovery, watches, interpreters, kernel_totals) = match probes {
            Err(error) if settings.detail.stacks || settings.detail.phases => {
                return Err(error.context(
                    "--stacks, --phases and --step-on need probes; run gputrace with sudo, or leave them out",
                ));
            }
            Ok(Probes {
                mut attacher,
                ring,
                totals,
                torch_watches,
                interpreters,
                logger,
                host_memory_problem,
            }) => {
                let allocators_problem = return_probe_problem(&mut attacher);
                let probes_allocators = allocators_problem.is_none();
                sink.source(Source::ProcessProbes, None);
                // Over a whole host the kernel's total is no one workload's, and only each process's is used.
                if settings.fleet.is_none() {
                    sink.source(Source::HostMemoryProbe, host_memory_problem);
                }
                sink.source(Source::AllocatorProbes, allocators_problem);
                let totals = Arc::new(Mutex::new(totals));
                let reader = Reader::new(&ring, totals.clone(), logger)?;
                sink.connect(Ring::new(ring, notifier.clone(), Callers::new(numbers, unwinding.clone())));
                spawn("ring", &sink, |sink| reader.run(sink))?;
                (
                    Discovery::new(Some(attacher), probes_allocators, settings.detail.clone()),
                    Some(torch_watches),
                    Some(interpreters),
                    Some(totals),
                )
            }
            Err(error) => {
                for source in [Source::ProcessProbes, Source::HostMemoryProbe, Source::AllocatorProbes] {
                    sink.source(source, Some(format!("{error:#}")));
                }
                (Discovery::new(None, false, Detail::default()), None, None, None)
            }
        };
        for path in discover::search::likely_drivers(settings.library_path.as_deref()) {
            discovery.anticipate(&path);
        }
        let vitals = Arc::new(Vitals { inspected_ns: clock::now_ns().into(), ..Vitals::default() });
        let scanner = kernel_totals.is_none().then(TreeScanner::default);
        let inspector = Inspector {
            sink: sink.clone(),
            discovery,
            torch: TorchSensor::new(watches),
            notices,
            interpreters,
            unwinding: unwinding.clone(),
            drivers: drivers.clone(),
            target: target.clone(),
            loads: loads.filter(|_| scanner.is_none()),
            scanner,
            memo: Memo::default(),
            vitals: vitals.clone(),
        };
        let capture = Self {
            sink,
            target: target.clone(),
            interval: settings.interval,
            wants_pss: settings.wants_pss,
            notifier,
            drivers,
            kernel_totals,
            unwinding,
            vitals,
            inspector: Mutex::new(Some(inspector)),
        };
        if !settings.devices.is_empty() {
            capture.drivers.poll(ATTACH_PATIENCE);
            let unmatched =
                capture.read(|ledger| ledger.totals.unmatched(&settings.devices).first().copied());
            if let Some(item) = unmatched {
                bail!(
                    "--devices names {item}, which is no device here; `gputrace doctor` lists their indices and UUIDs"
                );
            }
        }
        if !capture.target.is_running() {
            capture.drivers.poll(LAUNCH_PATIENCE);
            capture.sink.submit(began());
        }
        Ok(capture)
    }

    /// Starts the polling. A held job must have been released: until then it is a copy of us.
    pub fn follow(&mut self) -> Result<()> {
        let mut inspector = self.inspector.get_mut().take().context("tracing has begun already")?;
        inspector.survey();
        if self.target.is_running() {
            self.drivers.poll(ATTACH_PATIENCE);
            inspector.take_baseline();
        }
        let (interval, wants_pss) = (self.interval, self.wants_pss);
        spawn("inspector", &self.sink, move |_| inspector.run(interval))?;
        if matches!(self.target, Target::Host) {
            return Ok(());
        }
        spawn("sharing", &self.sink, move |sink| sensors::sharing::run(sink, wants_pss))
    }

    /// Whether every process of the job has ended.
    pub fn is_over(&self) -> bool {
        let has_members = || matches!(&self.target, Target::Cgroup(cgroup) if cgroup.members().into_iter().any(|pid| sensors::processes::stat(pid).is_some()));
        self.read(|ledger| ledger.tree.live.is_empty()) && !has_members()
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        self.sink.read(read)
    }

    /// For reading the ledger from another thread.
    pub fn reader(&self) -> Arc<Sink> {
        self.sink.clone()
    }

    /// Takes the last readings and closes the ledger. The probes that are returned should be
    /// detached after the report is out, since that takes a while.
    pub fn finish(&self, exit_code: Option<u8>) -> Links {
        for vendor in self.drivers.poll(FINISH_PATIENCE) {
            let name = if vendor == Vendor::Nvidia { "NVML" } else { "the driver" };
            self.sink.source(vendor.source(), Some(format!("{name} stopped answering")));
        }
        // The last sweep of procfs counts only if it is near the kernel's total, so that must be fresh.
        if let Some(totals) = &self.kernel_totals {
            totals.lock().read_tree(&self.sink);
        }
        let (answer, links) = mpsc::channel();
        self.notifier.send(Notice::Finish(answer));
        let links = links.recv_timeout(FINISH_PATIENCE * 3).unwrap_or_else(|_| {
            let problem = "the search for the job's libraries stalled, so some may have gone unprobed";
            self.sink.source(Source::AllocatorProbes, Some(problem.to_owned()));
            Links::default()
        });
        if let Some(totals) = &self.kernel_totals {
            totals.lock().read_all(&self.sink);
        }
        if let Some(unwinding) = &self.unwinding {
            unwinding.flush(UNWINDING_PATIENCE);
        }
        self.sink.submit(What::Ended { exit_code });
        links
    }
}

/// Why the GPU libraries must not be probed on this kernel, if they must not.
fn return_probe_problem(attacher: &mut Attacher) -> Option<String> {
    let kernel = procfs::KernelVersion::current().ok()?;
    let is_safe = !seccomp::may_be_affected(std::env::consts::ARCH, kernel.major, kernel.minor)
        || seccomp::filtered_process_survives(attacher).unwrap_or(false);
    (!is_safe).then(|| seccomp::PROBLEM.to_owned())
}

fn spawn(name: &str, sink: &Arc<Sink>, work: impl FnOnce(&Sink) + Send + 'static) -> Result<()> {
    let sink = sink.clone();
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || work(&sink));
    thread.map(drop).context(NO_THREAD)
}

/// glibc keeps what is freed inside its heap until it is asked for it.
fn release_free_memory() {
    // SAFETY: it has no precondition.
    unsafe { libc::malloc_trim(0) };
}
