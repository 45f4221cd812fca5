//! What the live view shows, and how each key changes that.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::{
    fleet::snapshot::{Level, ProcessView, Snapshot, WorkloadView},
    model::{
        Pid,
        figure::Metric,
        units::Unit,
        workload::{Identity, Kind},
    },
};

const HISTORY_POINTS: usize = 120;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Order {
    #[default]
    Memory,
    Peak,
    Host,
    Name,
}

/// Tensors, cache and the rest, which add up to what the driver charges.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parts(pub [u64; 3]);

impl Parts {
    pub fn of(levels: &BTreeMap<Metric, Level>) -> Self {
        let now = |metric| levels.get(&metric).map_or(0, |level| level.bytes);
        let (tensors, reserved) =
            (now(Metric::TorchAllocated), now(Metric::TorchReserved).max(now(Metric::TorchAllocated)));
        Self([
            tensors,
            reserved - tensors,
            now(Metric::GpuProcess).max(now(Metric::GpuAllocations)).saturating_sub(reserved),
        ])
    }

    pub fn total(self) -> u64 {
        self.0.iter().sum()
    }
}

impl std::iter::Sum for Parts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, more| Self([0, 1, 2].map(|part| sum.0[part] + more.0[part])))
    }
}

fn gpu_levels(levels: &BTreeMap<Metric, Level>) -> impl Iterator<Item = &Level> {
    levels.iter().filter(|(metric, _)| metric.is_per_device()).map(|(_, level)| level)
}

/// That of the outermost GPU metric that is known.
pub fn highest_peak(levels: &BTreeMap<Metric, Level>) -> Option<&Level> {
    gpu_levels(levels).max_by_key(|level| level.peak_bytes)
}

pub fn parts(workload: &WorkloadView) -> Parts {
    workload.gpus.iter().map(|gpu| Parts::of(&gpu.levels)).sum()
}

/// On its fullest device: the devices' peaks need not have come together.
pub fn peak(workload: &WorkloadView) -> Option<&Level> {
    workload.gpus.iter().filter_map(|gpu| highest_peak(&gpu.levels)).max_by_key(|level| level.peak_bytes)
}

/// Those that hold most first.
pub fn processes(workload: &WorkloadView) -> Vec<&ProcessView> {
    let mut processes: Vec<_> = workload.processes.iter().collect();
    processes.sort_by_key(|process| Reverse(Parts::of(&process.levels).total()));
    processes
}

#[derive(Debug, Eq, PartialEq)]
pub enum Outcome {
    GoOn,
    Quit,
}

#[derive(Default)]
pub struct Top {
    pub snapshot: Snapshot,
    pub unit: Unit,
    pub has_colour: bool,
    pub order: Order,
    pub filter: String,
    pub is_typing_filter: bool,
    /// It stays selected as the rows move.
    selected: Option<Arc<Identity>>,
    /// The selected workload's processes are shown.
    pub is_open: bool,
    selected_pid: Option<Pid>,
    /// How often the list of GPUs has been turned. Only the screen knows how many pages it has.
    pub device_turns: usize,
    /// Recent utilisation by device UUID, and recent memory by workload.
    pub busy: BTreeMap<String, VecDeque<u64>>,
    pub memory: BTreeMap<String, VecDeque<u64>>,
    /// By workload. A finished one has no process left to say what it ran.
    scripts: BTreeMap<String, String>,
}

fn extend(old: &mut BTreeMap<String, VecDeque<u64>>, points: impl Iterator<Item = (String, u64)>) {
    let extended = points.map(|(key, value)| {
        let mut history = old.remove(&key).unwrap_or_default();
        history.push_back(value);
        history.drain(..history.len().saturating_sub(HISTORY_POINTS));
        (key, history)
    });
    *old = extended.collect::<BTreeMap<_, _>>();
}

impl Top {
    pub fn new(unit: Unit, has_colour: bool) -> Self {
        Self { unit, has_colour, ..Self::default() }
    }

    pub fn update(&mut self, snapshot: Snapshot) {
        let busy = snapshot
            .devices
            .iter()
            .filter_map(|view| Some((view.device.uuid.clone(), view.utilisation_percent?.into())));
        extend(&mut self.busy, busy);
        // The recent maximum, so that a spike between two screens is drawn.
        let recent = |workload: &WorkloadView| {
            workload
                .gpus
                .iter()
                .filter_map(|gpu| gpu_levels(&gpu.levels).map(|level| level.recent_bytes).max())
                .sum()
        };
        extend(
            &mut self.memory,
            snapshot.workloads.iter().map(|workload| (workload.identity.label(), recent(workload))),
        );
        let script = |workload: &WorkloadView| {
            let label = workload.identity.label();
            let running = workload.processes.iter().find_map(|process| process.script.as_ref());
            running.or(self.scripts.get(&label)).cloned().map(|script| (label, script))
        };
        self.scripts = snapshot.workloads.iter().filter_map(script).collect();
        self.snapshot = snapshot;
        self.is_open &= self.rows().iter().any(|row| Some(&row.identity) == self.selected.as_ref());
    }

    /// The kind goes without saying where room is short.
    pub fn short_name(&self, workload: &WorkloadView) -> String {
        let identity = &workload.identity;
        match (identity.kind, self.scripts.get(&identity.label()).or(identity.name.as_ref())) {
            (Kind::Process, Some(name)) => format!("{name} {}", identity.id),
            (Kind::Slurm, _) => identity.label(),
            _ => identity.pod.as_ref().or(identity.name.as_ref()).unwrap_or(&identity.id).clone(),
        }
    }

    /// Filtered and sorted.
    pub fn rows(&self) -> Vec<&WorkloadView> {
        let wanted = self.filter.to_lowercase();
        let matches = |workload: &&WorkloadView| {
            let scripts = workload.processes.iter().filter_map(|process| process.script.clone());
            let mut texts = [workload.identity.label(), self.short_name(workload)]
                .into_iter()
                .chain(workload.identity.user.clone())
                .chain(scripts);
            texts.any(|text| text.to_lowercase().contains(&wanted))
        };
        let mut rows: Vec<_> = self.snapshot.workloads.iter().filter(matches).collect();
        match self.order {
            Order::Memory => rows.sort_by_key(|row| Reverse(parts(row).total())),
            Order::Peak => rows.sort_by_key(|row| Reverse(peak(row).map(|level| level.peak_bytes))),
            Order::Host => rows.sort_by_key(|row| Reverse(row.host_rss.map(|level| level.bytes))),
            Order::Name => rows.sort_by_cached_key(|row| self.short_name(row)),
        }
        rows
    }

    pub fn selected_row(&self) -> usize {
        self.rows().iter().position(|row| Some(&row.identity) == self.selected.as_ref()).unwrap_or(0)
    }

    pub fn selected_process(&self, processes: &[&ProcessView]) -> usize {
        processes.iter().position(|process| Some(process.pid) == self.selected_pid).unwrap_or(0)
    }

    pub fn press(&mut self, key: KeyEvent) -> Outcome {
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Outcome::Quit,
            KeyCode::Char(character) if self.is_typing_filter => self.filter.push(character),
            KeyCode::Backspace if self.is_typing_filter => drop(self.filter.pop()),
            KeyCode::Enter if self.is_typing_filter => self.is_typing_filter = false,
            KeyCode::Char('q') => return Outcome::Quit,
            KeyCode::Esc | KeyCode::Left | KeyCode::Enter if self.is_open => self.is_open = false,
            KeyCode::Esc => (self.filter, self.is_typing_filter) = Default::default(),
            KeyCode::Enter | KeyCode::Right => {
                self.step(0);
                (self.is_open, self.selected_pid) = (self.selected.is_some(), None);
            }
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-10),
            KeyCode::PageDown => self.step(10),
            KeyCode::Tab => self.device_turns += 1,
            KeyCode::Char('/') => (self.is_typing_filter, self.is_open) = (true, false),
            KeyCode::Char('s') => {
                self.order = match self.order {
                    Order::Memory => Order::Peak,
                    Order::Peak => Order::Host,
                    Order::Host => Order::Name,
                    Order::Name => Order::Memory,
                }
            }
            _ => {}
        }
        Outcome::GoOn
    }

    /// Moves the selection, among the open workload's processes or else among the workloads.
    fn step(&mut self, by: isize) {
        let moved =
            |position: usize, count: usize| position.saturating_add_signed(by).min(count.saturating_sub(1));
        let (rows, row) = (self.rows(), self.selected_row());
        if let Some(workload) = rows.get(row).filter(|_| self.is_open) {
            let processes = processes(workload);
            let position = moved(self.selected_process(&processes), processes.len());
            self.selected_pid = processes.get(position).map(|process| process.pid);
        } else {
            self.selected = rows.get(moved(row, rows.len())).map(|row| row.identity.clone());
        }
    }
}
