//! Tracing every GPU process of the host, sorted into workloads.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;

use super::{
    Capture, Settings,
    clock::now_ns,
    sensors::{identity, processes},
    target::Target,
};
use crate::{
    fleet::{self, Keepsake, snapshot::Snapshot},
    model::host::Source,
};

/// The inspector and each driver's thread come round once an interval, unless something holds them.
const STALL_NS: u64 = 60_000_000_000;

pub struct HostSettings {
    pub interval: Duration,
    pub uses_probes: bool,
    /// Every page fault on the host pays for this.
    pub traces_faults: bool,
    /// The span of each recent maximum.
    pub window: Duration,
    /// How long a finished workload is still shown.
    pub linger: Duration,
    pub keeps_history: bool,
}

impl Capture {
    pub fn whole_host(settings: &HostSettings) -> Result<Self> {
        let fleet = fleet::Settings {
            window_ns: settings.window.as_nanos() as u64,
            linger_ns: settings.linger.as_nanos() as u64,
            silence_ns: STALL_NS + settings.interval.as_nanos() as u64,
            keeps_history: settings.keeps_history,
            locate: identity::locate,
            describe: identity::describe,
            started_ns: processes::started_ns,
            started_ticks: processes::started_ticks,
        };
        let mut capture = Self::prepare(
            Target::Host,
            &Settings {
                interval: settings.interval,
                uses_probes: settings.uses_probes,
                skips_faults: !settings.traces_faults,
                fleet: Some(fleet),
                library_path: std::env::var_os("LD_LIBRARY_PATH"),
                ..Settings::default()
            },
        )?;
        capture.follow()?;
        // Or a job that starts the moment we are ready could be taken for one that was already running.
        std::thread::sleep(Duration::from_nanos(processes::tick_ns()));
        Ok(capture)
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot =
            self.sink.with_fleet(|fleet, host| fleet.snapshot(host, now_ns())).unwrap_or_default();
        // The fleet hears of such a file only once a driver lists a process that uses it.
        if self.vitals.has_unprobed_file.load(Relaxed) {
            snapshot.mark_down(Source::AllocatorProbes);
        }
        snapshot
    }

    /// To be called at least once a second.
    pub fn tick(&self) -> Vec<Keepsake> {
        if let Some(totals) = &self.kernel_totals {
            totals.lock().read_skipped_runs(&self.sink);
        }
        self.sink.with_fleet(|fleet, host| fleet.tick(host, now_ns())).unwrap_or_default()
    }

    pub fn close_workloads(&self) -> Vec<Keepsake> {
        self.sink.with_fleet(|fleet, _| fleet.close()).unwrap_or_default()
    }

    pub fn probed_files(&self) -> u64 {
        self.vitals.probed_files.load(Relaxed)
    }

    pub fn is_stalled(&self) -> bool {
        now_ns().saturating_sub(self.vitals.inspected_ns.load(Relaxed))
            > STALL_NS + self.interval.as_nanos() as u64
    }
}
