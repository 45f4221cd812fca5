//! Reads what the kernel programs add up for themselves: resident memory and losses.

use std::{
    fs,
    os::fd::{AsRawFd, OwnedFd},
};

use aya::maps::{Array, HashMap, MapData};
use tracer_common::maps::{AddressSpace, PageGauge, State};

use super::maps::MapValue;
use crate::{
    capture::sink::Sink,
    model::event::{ProcessChange, Resident, What},
};

pub struct KernelTotals {
    pub(super) state: Array<MapData, MapValue<State>>,
    pub(super) recent_peak: Array<MapData, MapValue<PageGauge>>,
    /// None where resident memory is not probed.
    pub(super) address_spaces: Option<HashMap<MapData, u64, MapValue<AddressSpace>>>,
    /// Programs whose every run matters.
    pub(super) lifecycle_programs: Vec<OwnedFd>,
    /// What each thread may hold back, on a kernel where threads do so.
    pub thread_error_bytes: Option<u64>,
    pub(super) most_threads: i64,
    pub(super) last_resident: Option<Resident>,
    pub(super) last_lost: u64,
    pub(super) skipped_runs: u64,
}

pub fn resident(gauge: PageGauge) -> Resident {
    let bytes = |pages: i64| pages.max(0) as u64 * rustix::param::page_size() as u64;
    Resident { bytes: bytes(gauge.pages), peak_bytes: bytes(gauge.peak_pages), peak_at_ns: gauge.peak_at_ns }
}

impl KernelTotals {
    pub fn read_tree(&mut self, sink: &Sink) {
        let Ok(MapValue(state)) = self.state.get(&0, 0) else { return };
        // The peak since the last reading comes first, for the timeline. A rise between reading
        // and clearing it is lost there, but not from the peak of the whole run.
        if let Ok(MapValue(recent @ PageGauge { peak_pages: 1.., .. })) = self.recent_peak.get(&0, 0) {
            let _ = self.recent_peak.set(0, MapValue(PageGauge::default()), 0);
            sink.submit(What::TreeResident(resident(PageGauge { pages: state.resident.pages, ..recent })));
        }
        let resident = resident(state.resident);
        if self.address_spaces.is_some() && self.last_resident.replace(resident) != Some(resident) {
            sink.submit(What::TreeResident(resident));
        }
        if let Some(error_bytes) = self.thread_error_bytes
            && std::mem::replace(&mut self.most_threads, state.most_threads) != state.most_threads
        {
            sink.submit(What::ResidentHeldBack { bytes: state.most_threads as u64 * error_bytes });
        }
        self.report_lost(state.lost + self.skipped_runs, sink);
    }

    /// Processes that end send their own figures; this is for those that outlive the tracing.
    pub fn read_all(&mut self, sink: &Sink) {
        self.read_tree(sink);
        for (_, MapValue(space)) in self.address_spaces.iter().flat_map(HashMap::iter).flatten() {
            sink.process(space.pid as u32, ProcessChange::Resident(resident(space.resident)));
        }
        self.read_skipped_runs(sink);
    }

    fn report_lost(&mut self, total: u64, sink: &Sink) {
        if total > self.last_lost {
            self.last_lost = total;
            sink.submit(What::Lost { total });
        }
    }

    /// The kernel skips a tracepoint program that is already running on the same CPU.
    pub fn read_skipped_runs(&mut self, sink: &Sink) {
        let skipped = |program: &OwnedFd| {
            let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_raw_fd())).ok()?;
            info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse::<u64>().ok())
        };
        let total = self.lifecycle_programs.iter().filter_map(skipped).sum();
        let before = std::mem::replace(&mut self.skipped_runs, total);
        self.report_lost(self.last_lost + total.saturating_sub(before), sink);
    }
}
