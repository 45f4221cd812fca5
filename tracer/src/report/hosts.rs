//! Makes one report of a job whose parts were recorded separately, on one host or on several.

use std::collections::BTreeMap;

use super::schema::{self, Coverage, Device, Part, Peaks, Process, Report, shows_gpu_use};
use crate::{
    ledger::{
        Ledger,
        gauge::Peak,
        timeline::{Timeline, Track},
    },
    model::{
        figure::{Figure, Metric, Quality},
        units::seconds,
    },
};

const SUMMED: &str =
    "the best total at one moment by the hosts' own clocks; the parts' peaks add up to the upper bound";

/// One device, or with none the whole job.
type Subject = Option<String>;
type Levels = [u64; Metric::ALL.len()];

/// Adds up the parts' levels as their events are replayed in order of wall-clock time.
pub struct Sums {
    began_unix_ns: u64,
    now_unix_ns: u64,
    /// For each part, the levels that it last gave for the job and for each device.
    parts: Vec<Vec<Levels>>,
    levels: BTreeMap<Subject, Levels>,
    peaks: BTreeMap<Subject, [Option<Peak>; Metric::ALL.len()]>,
    timeline: Timeline,
}

impl Sums {
    pub fn new(parts: usize, began_unix_ns: u64) -> Self {
        let timeline = Timeline::starting_at(began_unix_ns);
        Self {
            began_unix_ns,
            now_unix_ns: began_unix_ns,
            parts: vec![Vec::new(); parts],
            levels: BTreeMap::new(),
            peaks: BTreeMap::new(),
            timeline,
        }
    }

    /// Takes a part's present levels, which are nothing once it has ended or while its window is closed.
    pub fn observe(&mut self, part: usize, ledger: &Ledger, is_over: bool, unix_ns: u64) {
        self.now_unix_ns = self.now_unix_ns.max(unix_ns);
        let totals = &ledger.totals;
        let devices =
            totals.devices.iter().map(|device| (device.uuid.as_deref().or(Some("")), &device.scope));
        let mut known = std::mem::take(&mut self.parts[part]);
        known.resize(totals.devices.len() + 1, Levels::default());
        for ((uuid, scope), old) in [(None, &totals.tree)].into_iter().chain(devices).zip(&mut known) {
            let is_counted = |metric| {
                !is_over
                    && totals.span.is_open()
                    && (metric != Metric::GpuDevice || (uuid.is_some() && scope.was_used()))
            };
            let new = Metric::ALL
                .map(|metric| scope.gauges[metric].bytes.filter(|_| is_counted(metric)).unwrap_or(0));
            if new == *old {
                continue;
            }
            let subject = uuid.map(str::to_owned);
            let sums = self.levels.entry(subject.clone()).or_default();
            for (position, sum) in sums.iter_mut().enumerate() {
                // A card's total is the same figure in every part that sees it.
                let is_shared = position == Metric::GpuDevice as usize && new[position] > 0;
                *sum = if is_shared {
                    new[position]
                } else {
                    sum.saturating_sub(old[position]).saturating_add(new[position])
                };
            }
            *old = new;
            self.note(subject, unix_ns);
        }
        self.parts[part] = known;
    }

    fn note(&mut self, subject: Subject, unix_ns: u64) {
        let cards_bytes = self
            .levels
            .iter()
            .filter(|(uuid, _)| uuid.is_some())
            .map(|(_, levels)| levels[Metric::GpuDevice as usize])
            .sum();
        self.levels.entry(None).or_default()[Metric::GpuDevice as usize] = cards_bytes;
        for subject in [subject, None] {
            let (levels, peaks) = (self.levels[&subject], self.peaks.entry(subject).or_default());
            peaks.iter_mut().zip(levels).for_each(|(peak, bytes)| Peak::new(bytes, unix_ns).offer_to(peak));
        }
        Metric::ALL
            .into_iter()
            .zip(self.levels[&None])
            .for_each(|(metric, bytes)| self.timeline.set(Track::Memory(metric), bytes, unix_ns));
    }

    /// Each part is its file's name, its report, and how long after the first it began.
    pub fn merge(&self, mut parts: Vec<(String, Report, f64)>) -> Report {
        let leading =
            parts.iter().map(|part| part.1.leading_metric()).min().unwrap_or(Metric::GpuAllocations);
        parts.iter_mut().for_each(|(_, report, offset_seconds)| report.delay(*offset_seconds));
        // Every host has a GPU 0.
        if parts.iter().any(|part| part.1.host.name != parts[0].1.host.name) {
            for (_, Report { devices, host, .. }, _) in &mut parts {
                let known = devices.iter_mut().filter(|device| device.uuid.is_some());
                known.for_each(|device| device.host = Some(host.name.clone()));
            }
        }
        let fullest = |report: &Report| {
            report.devices.iter().filter_map(|device| device.peak.get(&leading)?.bytes).max()
        };
        let weight = |report: &Report| {
            (!report.failed_allocations.is_empty(), fullest(report), report.tree.peak[&Metric::HostRss].bytes)
        };
        let worst = (0..parts.len()).rev().max_by_key(|&position| weight(&parts[position].1)).unwrap_or(0);
        let mut merged = parts[worst].1.clone();
        let reports = || parts.iter().map(|(_, report, _)| report);

        merged.tree.peak = self.total(&None, &reports().map(|report| &report.tree.peak).collect::<Vec<_>>());
        merged.tree.last = sum_levels(reports().map(|report| &report.tree.last));
        merged.devices = self.merge_devices(reports().flat_map(|report| &report.devices));
        let cards: Vec<_> = merged.devices.iter().filter(|device| shows_gpu_use(&device.peak)).collect();
        merged
            .tree
            .last
            .insert(Metric::GpuDevice, cards.iter().map(|device| device.last[&Metric::GpuDevice]).sum());
        let card_peaks: Vec<Peaks> = cards
            .iter()
            .map(|device| Peaks::from([(Metric::GpuDevice, device.peak[&Metric::GpuDevice].clone())]))
            .collect();
        merged.tree.peak.extend(self.total(&None, &card_peaks.iter().collect::<Vec<_>>()));
        (merged.tree.pid, merged.tree.make_up, merged.cgroup) = (None, None, None);
        merged.seconds = reports().map(|report| report.seconds).fold(0.0, f64::max);
        merged.exit_code = reports().filter_map(|report| report.exit_code).max();
        merged.cut_short = reports().any(|report| report.cut_short);
        merged.tree.rss_misleads = reports().any(|report| report.tree.rss_misleads);
        let sum = |count: fn(&Coverage) -> u64| {
            reports().map(|report| count(&report.coverage)).fold(0, u64::saturating_add)
        };
        merged.coverage.lost_events = sum(|coverage| coverage.lost_events);
        merged.coverage.omitted_processes = sum(|coverage| coverage.omitted_processes);
        merged.coverage.omitted_failed_allocations = sum(|coverage| coverage.omitted_failed_allocations);
        merged.timeline = super::phases::timeline(
            &self.timeline,
            (self.began_unix_ns, self.now_unix_ns),
            &merged.tree.peak,
        );
        (merged.findings, merged.processes, merged.failed_allocations, merged.oom_kills) = Default::default();
        for (position, (file, report, offset_seconds)) in parts.iter_mut().enumerate() {
            let label = report
                .rank
                .map_or(report.host.name.clone(), |rank| format!("rank {rank} on {}", report.host.name));
            for mut finding in report.findings.drain(..) {
                if position == worst || merged.findings.iter().all(|known| known.kind != finding.kind) {
                    finding.text = format!("[{label}] {}", finding.text);
                    merged
                        .findings
                        .insert(if position == worst { 0 } else { merged.findings.len() }, finding);
                }
            }
            merged.processes.extend(
                report.processes.drain(..).map(|process| Process { part: Some(position), ..process }),
            );
            merged.failed_allocations.append(&mut report.failed_allocations);
            merged.oom_kills.append(&mut report.oom_kills);
            merged.parts.push(Part {
                file: file.clone(),
                host: report.host.name.clone(),
                rank: report.rank,
                start_seconds: *offset_seconds,
                exit_code: report.exit_code,
                is_worst: position == worst,
                fullest_device_bytes: fullest(report),
                peak: report.tree.peak.clone(),
            });
        }
        merged.failed_allocations.sort_by(|a, b| a.at_seconds.total_cmp(&b.at_seconds));
        merged
    }

    fn merge_devices<'a>(&self, devices: impl Iterator<Item = &'a Device>) -> Vec<Device> {
        let mut sightings: Vec<Vec<&Device>> = Vec::new();
        for device in devices {
            match sightings.iter_mut().find(|known| known[0].uuid == device.uuid) {
                Some(known) => known.push(device),
                None => sightings.push(vec![device]),
            }
        }
        let merge = |all: Vec<&Device>| {
            let mut users: Vec<_> =
                all.iter().copied().filter(|device| shows_gpu_use(&device.peak)).collect();
            users.sort_by_key(|device| std::cmp::Reverse(device.peak[&Metric::GpuDevice].bytes));
            let mut merged = (*users.first().unwrap_or(&all[0])).clone();
            if users.len() > 1 {
                let subject = Some(merged.uuid.clone().unwrap_or_default());
                let card = (merged.peak[&Metric::GpuDevice].clone(), merged.last[&Metric::GpuDevice]);
                merged.peak =
                    self.total(&subject, &users.iter().map(|device| &device.peak).collect::<Vec<_>>());
                merged.last = sum_levels(users.iter().map(|device| &device.last));
                merged.peak.insert(Metric::GpuDevice, card.0);
                merged.last.insert(Metric::GpuDevice, card.1);
                merged.make_up = None;
            }
            merged
        };
        sightings.into_iter().map(merge).collect()
    }

    fn total(&self, subject: &Subject, parts: &[&Peaks]) -> Peaks {
        let figure = |metric: Metric| {
            let figures: Vec<&Figure> = parts.iter().map(|peaks| &peaks[&metric]).collect();
            let known = || figures.iter().filter(|figure| figure.bytes.is_some());
            let Some(largest) = known().max_by_key(|figure| figure.bytes) else { return figures[0].clone() };
            let seen = self
                .peaks
                .get(subject)
                .and_then(|peaks| peaks[metric as usize])
                .filter(|peak| Some(peak.bytes) >= largest.bytes);
            let upper_bytes = known().fold(0, |sum: u64, figure| {
                sum.saturating_add(figure.upper_bytes.or(figure.bytes).unwrap_or(0))
            });
            let bytes = seen.map_or(largest.bytes.unwrap_or(0), |peak| peak.bytes).min(upper_bytes);
            let worst = figures.iter().max_by_key(|figure| figure.quality).unwrap_or(largest);
            // Clocks differ between hosts, so a sum is never exact unless it has one term.
            let is_sum = known().filter(|figure| figure.bytes > Some(0)).count() > 1;
            let quality = worst.quality.min(Quality::Partial).max(if is_sum {
                Quality::Sampled
            } else {
                Quality::Exact
            });
            Figure {
                bytes: Some(bytes),
                quality,
                at_seconds: seen
                    .filter(|_| bytes > 0)
                    .and_then(|peak| Some(seconds(peak.at_ns?.saturating_sub(self.began_unix_ns)))),
                upper_bytes: Some(upper_bytes).filter(|&upper_bytes| upper_bytes > bytes),
                error_bytes: largest.error_bytes.filter(|_| quality == Quality::Approximate),
                reason: worst
                    .reason
                    .clone()
                    .filter(|_| quality == Quality::Partial || !is_sum)
                    .or(is_sum.then(|| SUMMED.to_owned())),
            }
        };
        parts
            .first()
            .into_iter()
            .flat_map(|peaks| peaks.keys())
            .map(|&metric| (metric, figure(metric)))
            .collect()
    }
}

fn sum_levels<'a>(parts: impl Iterator<Item = &'a schema::Levels>) -> schema::Levels {
    let mut sums = schema::Levels::new();
    for (&metric, &bytes) in parts.flatten() {
        let sum = sums.entry(metric).or_insert(Some(0));
        *sum = sum.zip(bytes).map(|(sum, bytes)| sum.saturating_add(bytes));
    }
    sums
}
