//! The ranges that a job marks, summed up by name. A range's memory is that of its own process.

use rustc_hash::FxHashMap;

use super::{
    Ledger,
    devices::mean,
    gauge::{Peak, Span},
    scope::Gauges,
    steps::Steps,
};
use crate::model::{Pid, ThreadKey, event::RangeKind, figure::Metric};

/// Later names share one entry. Jobs that number their ranges reach this.
const MAX_NAMES: usize = 4096;
const OTHER_NAMES: &str = "(other ranges)";
/// In one process. More than this means ranges that are never ended, and the oldest is dropped.
const MAX_OPEN: usize = 512;
const MAX_DRAWN: usize = 16_384;
/// The driver averages utilisation over as much as this, so a shorter range has none of its own.
const UTILISATION_WINDOW_NS: u64 = 1_000_000_000;

/// What is followed through each range and step.
pub type Levels = [u64; Metric::NESTED.len()];
pub type Peaks = [Option<Peak>; Metric::NESTED.len()];

fn levels(gauges: &Gauges) -> Levels {
    Metric::NESTED.map(|metric| gauges[metric].bytes.unwrap_or(0))
}

fn offer_levels(peaks: &mut Peaks, levels: Levels, at_ns: u64) {
    peaks.iter_mut().zip(levels).for_each(|(peak, bytes)| Peak::new(bytes, at_ns).offer_to(peak));
}

fn merge_peaks(peaks: &mut Peaks, others: Peaks) {
    peaks
        .iter_mut()
        .zip(others)
        .for_each(|(peak, other)| other.into_iter().for_each(|other| other.offer_to(peak)));
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Samples {
    pub count: u64,
    pub sum: u128,
    pub max: u64,
}

impl Samples {
    fn add(&mut self, value: Option<u64>) {
        if let Some(value) = value {
            self.merge(Self { count: 1, sum: value.into(), max: value });
        }
    }

    fn merge(&mut self, other: Self) {
        *self =
            Self { count: self.count + other.count, sum: self.sum + other.sum, max: self.max.max(other.max) };
    }
}

#[derive(Clone, Debug, Default)]
pub struct Phase {
    pub name: String,
    pub count: u64,
    pub total_ns: u64,
    /// As the first range began, and as the last ended.
    pub before: Levels,
    pub after: Levels,
    /// Summed over the ranges.
    pub change: [i64; Metric::NESTED.len()],
    pub peaks: Peaks,
    pub utilisation_percent: Samples,
    pub device_bytes: Samples,
}

#[derive(Clone, Copy, Debug)]
pub struct DrawnRange {
    pub phase: usize,
    pub pid: Pid,
    pub thread: ThreadKey,
    pub began_ns: u64,
    pub took_ns: u64,
}

#[derive(Clone, Debug)]
struct OpenRange {
    phase: usize,
    thread: ThreadKey,
    kind: RangeKind,
    began_ns: u64,
    before: Levels,
    /// From the poll before it began, which serves only if it ends before the next.
    earlier_device_bytes: Option<u64>,
    peaks: Peaks,
    utilisation_percent: Samples,
    device_bytes: Samples,
}

#[derive(Clone, Debug, Default)]
struct Ranges {
    open: Vec<OpenRange>,
    levels: Levels,
    /// Since the last edge of any range, so that a change costs the same however many are open.
    recent_peaks: Peaks,
    /// Since the last step ended.
    step_peaks: Peaks,
    step_began_ns: u64,
}

impl Ranges {
    fn pass_on_peaks(&mut self, at_ns: u64) {
        let recent = std::mem::take(&mut self.recent_peaks);
        for peaks in self.open.iter_mut().map(|range| &mut range.peaks).chain([&mut self.step_peaks]) {
            merge_peaks(peaks, recent);
        }
        offer_levels(&mut self.recent_peaks, self.levels, at_ns);
    }
}

#[derive(Clone, Debug, Default)]
pub struct Phases {
    /// In order of first appearance.
    pub named: Vec<Phase>,
    positions: FxHashMap<String, usize>,
    processes: FxHashMap<Pid, Ranges>,
    pub steps: Steps,
    /// Ranges and steps that do not lie wholly inside it are left out.
    pub span: Span,
    /// Single ranges, for drawing. Past the limit the shorter half goes.
    pub drawn: Vec<DrawnRange>,
    min_drawn_ns: u64,
}

impl Phases {
    pub fn observe(&mut self, pid: Pid, gauges: &Gauges, at_ns: u64) {
        if let Some(ranges) = self.processes.get_mut(&pid) {
            ranges.levels = levels(gauges);
            offer_levels(&mut ranges.recent_peaks, ranges.levels, at_ns);
        }
    }

    pub fn is_in_backward(&self, pid: Pid) -> bool {
        let mut open = self.processes.get(&pid).into_iter().flat_map(|ranges| &ranges.open);
        open.any(|range| range.kind == RangeKind::Backward)
    }

    /// Ends every range that the process has left open.
    pub fn close(&mut self, pid: Pid, at_ns: u64) {
        while self.processes.get(&pid).is_some_and(|ranges| !ranges.open.is_empty()) {
            self.end(pid, 0, at_ns);
        }
        self.processes.remove(&pid);
        self.steps.forget(pid);
    }

    pub fn closed(&self, span: Span, at_ns: u64) -> Self {
        let mut phases = Self { span, ..self.clone() };
        let mut pids: Vec<_> = self.processes.keys().copied().collect();
        pids.sort_unstable();
        pids.into_iter().for_each(|pid| phases.close(pid, at_ns));
        phases
    }

    fn position(&mut self, name: String) -> usize {
        let is_known = self.positions.contains_key(&name);
        let name = if is_known || self.named.len() < MAX_NAMES { name } else { OTHER_NAMES.to_owned() };
        *self.positions.entry(name).or_insert_with_key(|name| {
            self.named.push(Phase { name: name.clone(), ..Phase::default() });
            self.named.len() - 1
        })
    }

    /// Returns the range's phase, and whether it lay inside another of the same name.
    fn end(&mut self, pid: Pid, position: usize, at_ns: u64) -> Option<(usize, bool)> {
        let ranges = self.processes.get_mut(&pid)?;
        ranges.pass_on_peaks(at_ns);
        let range = ranges.open.remove(position);
        let is_nested =
            ranges.open.iter().any(|outer| (outer.phase, outer.thread) == (range.phase, range.thread));
        let (phase, took_ns) = (&mut self.named[range.phase], at_ns.saturating_sub(range.began_ns));
        if !(self.span.holds(Some(at_ns)) && self.span.holds(Some(range.began_ns))) {
            return Some((range.phase, is_nested));
        }
        if phase.count == 0 {
            phase.before = range.before;
        }
        if took_ns >= self.min_drawn_ns {
            self.drawn.push(DrawnRange {
                phase: range.phase,
                pid,
                thread: range.thread,
                began_ns: range.began_ns,
                took_ns,
            });
        }
        if self.drawn.len() >= MAX_DRAWN {
            let mut lengths: Vec<_> = self.drawn.iter().map(|drawn| drawn.took_ns).collect();
            self.min_drawn_ns = *lengths.select_nth_unstable(MAX_DRAWN / 2).1 + 1;
            self.drawn.retain(|drawn| drawn.took_ns >= self.min_drawn_ns);
        }
        phase.count += 1;
        phase.after = ranges.levels;
        merge_peaks(&mut phase.peaks, range.peaks);
        // The outer range covers this one's time and change.
        if !is_nested {
            phase.total_ns += took_ns;
            for ((change, after), before) in phase.change.iter_mut().zip(ranges.levels).zip(range.before) {
                *change = change.saturating_add(after as i64 - before as i64);
            }
            phase.device_bytes.merge(range.device_bytes);
            phase.device_bytes.add(range.earlier_device_bytes.filter(|_| range.device_bytes.count == 0));
            if took_ns >= UTILISATION_WINDOW_NS {
                phase.utilisation_percent.merge(range.utilisation_percent);
            }
        }
        Some((range.phase, is_nested))
    }

    fn latest(&self, pid: Pid, thread: ThreadKey, kind: RangeKind) -> Option<usize> {
        self.processes.get(&pid)?.open.iter().rposition(|range| (range.thread, range.kind) == (thread, kind))
    }
}

impl Ledger {
    pub(super) fn mark_range(&mut self, pid: Pid, thread: ThreadKey, kind: RangeKind, name: Option<String>) {
        // Any C++ program may rethrow an error, which looks like the end of a backward pass.
        if name.is_none() && self.phases.latest(pid, thread, kind).is_none() {
            return;
        }
        // Its ranges are closed along with its GPU state, so it must have one.
        self.with_torch(pid, |_, _, _| false);
        let Some(live) = self.tree.live.get(&pid) else { return };
        let (phases, at_ns) = (&mut self.phases, self.now_ns);
        phases.span = self.totals.span;
        let (gauges, started_ns) = (&live.process.gauges, live.process.started_ns.max(self.began_ns));
        phases.processes.entry(pid).or_insert_with(|| Ranges {
            levels: levels(gauges),
            step_peaks: Metric::NESTED.map(|metric| gauges[metric].peak),
            step_began_ns: started_ns,
            ..Ranges::default()
        });
        // Where the throw that ends a failed backward pass goes unseen, it shows by what comes next.
        let ending = phases.latest(pid, thread, kind).filter(|_| name.is_none());
        if let Some(thrown) = phases.latest(pid, thread, RangeKind::Backward)
            && (ending.is_some_and(|ending| ending < thrown)
                || (kind == RangeKind::Backward && name.is_some()))
        {
            phases.end(pid, thrown, at_ns);
        }
        match (name, ending) {
            (Some(name), _) => self.begin_range(pid, thread, kind, name),
            (None, Some(position)) => self.end_range(pid, position),
            (None, None) => {}
        }
        self.count_window_ranges();
    }

    /// Moves the window, if it is one phase's.
    pub(super) fn count_window_ranges(&mut self) {
        if let Some(phase) = self.window.asked.phase.as_ref().and_then(|name| self.phases.positions.get(name))
        {
            let open = self.phases.processes.values().flat_map(|ranges| &ranges.open);
            self.window.open_ranges = open.filter(|range| range.phase == *phase).count();
            self.move_window(self.now_ns);
        }
    }

    fn begin_range(&mut self, pid: Pid, thread: ThreadKey, kind: RangeKind, name: String) {
        let (device_bytes, _) = self.device_levels(pid);
        let (phases, at_ns) = (&mut self.phases, self.now_ns);
        let before = phases.processes[&pid].levels;
        let phase = phases.position(name);
        if phases.processes[&pid].open.len() >= MAX_OPEN {
            phases.end(pid, 0, at_ns);
        }
        let Some(ranges) = phases.processes.get_mut(&pid) else { return };
        ranges.pass_on_peaks(at_ns);
        ranges.open.push(OpenRange {
            phase,
            thread,
            kind,
            began_ns: at_ns,
            before,
            earlier_device_bytes: device_bytes,
            peaks: Peaks::default(),
            utilisation_percent: Samples::default(),
            device_bytes: Samples::default(),
        });
    }

    fn end_range(&mut self, pid: Pid, position: usize) {
        let tensors = self.gpus(pid).iter().find_map(|gpu| gpu.tensor_count());
        let (phases, at_ns) = (&mut self.phases, self.now_ns);
        if let Some((phase, false)) = phases.end(pid, position, at_ns)
            && phases.steps.is_cut_by(pid, &phases.named[phase].name)
            && let Some(ranges) = phases.processes.get_mut(&pid)
        {
            let began_ns = std::mem::replace(&mut ranges.step_began_ns, at_ns);
            let peaks = std::mem::take(&mut ranges.step_peaks);
            let is_inside = phases.span.holds(Some(began_ns)) && phases.span.holds(Some(at_ns));
            phases.steps.add(pid, (began_ns, at_ns), peaks, ranges.levels, tensors, is_inside);
        }
    }

    /// Notes the devices' latest readings in every open range.
    pub(super) fn sample_phases(&mut self) {
        for pid in self.phases.processes.keys().copied().collect::<Vec<_>>() {
            let (device_bytes, percent) = self.device_levels(pid);
            for range in self.phases.processes.get_mut(&pid).into_iter().flat_map(|ranges| &mut ranges.open) {
                range.device_bytes.add(device_bytes);
                range.utilisation_percent.add(percent.map(u64::from));
            }
        }
    }

    /// The memory in use and the mean utilisation of the devices that a process is on.
    fn device_levels(&self, pid: Pid) -> (Option<u64>, Option<u32>) {
        let devices =
            || self.gpus(pid).iter().flat_map(|gpu| gpu.devices()).map(|id| &self.totals.devices[id]);
        let used_bytes = devices().filter_map(|device| Some(device.memory?.used_bytes)).reduce(|a, b| a + b);
        (used_bytes, mean(devices().filter_map(|device| device.utilisation.last_percent)))
    }
}
