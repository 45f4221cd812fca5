//! A Perfetto trace: levels as counters, ranges and steps as slices, peaks and failures as instants.

use std::{cmp::Reverse, collections::BTreeMap};

use prost::Message;

use super::{printable, summary::process_name};
use crate::{
    model::{
        Pid,
        figure::{Metric, Quality},
        units::{Unit, nanoseconds},
    },
    report::schema::Report,
};

// These constants and messages are the few of `perfetto_trace.proto` that a trace needs.
const SLICE_BEGIN: u32 = 1;
const SLICE_END: u32 = 2;
const INSTANT: u32 = 3;
const COUNTER: u32 = 4;
const UNIT_COUNT: u32 = 2;
const UNIT_BYTES: u32 = 3;

#[derive(Message)]
struct Trace {
    #[prost(message, repeated, tag = "1")]
    packets: Vec<Packet>,
}

#[derive(Message)]
struct Packet {
    #[prost(uint64, optional, tag = "8")]
    at_ns: Option<u64>,
    #[prost(uint32, tag = "10")]
    sequence: u32,
    #[prost(message, optional, tag = "11")]
    event: Option<TrackEvent>,
    #[prost(message, optional, tag = "60")]
    track: Option<Track>,
}

#[derive(Message)]
struct Track {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(uint64, optional, tag = "5")]
    parent: Option<u64>,
    #[prost(message, optional, tag = "8")]
    counter: Option<Counter>,
}

#[derive(Message)]
struct Counter {
    #[prost(uint32, tag = "3")]
    unit: u32,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(uint32, tag = "9")]
    kind: u32,
    #[prost(uint64, tag = "11")]
    track: u64,
    #[prost(string, optional, tag = "23")]
    name: Option<String>,
    #[prost(uint64, optional, tag = "30")]
    value: Option<u64>,
}

struct Slice {
    name: String,
    began_ns: u64,
    ended_ns: u64,
}

pub fn render(report: &Report) -> Vec<u8> {
    let mut trace = Trace::default();
    trace.add_counters(report);
    trace.add_instants(report);
    for (pid, tracks) in slices(report) {
        let name = report.process(pid).map_or("process".to_owned(), process_name);
        let process = trace.track(&format!("{name} (pid {pid})"), None, None);
        tracks.into_iter().for_each(|(name, slices)| trace.add_slices(&name, process, slices));
    }
    // Tracks have no time and so come first. The sort is stable, which keeps slices nested.
    trace.packets.sort_by_key(|packet| packet.at_ns);
    trace.encode_to_vec()
}

/// By process, and by the name of their track.
fn slices(report: &Report) -> BTreeMap<Pid, BTreeMap<String, Vec<Slice>>> {
    let mut slices = BTreeMap::<Pid, BTreeMap<String, Vec<Slice>>>::new();
    let ranges = &report.timeline.ranges;
    let remark = if report.range_count() > ranges.len() as u64 { " (the longest ranges only)" } else { "" };
    let mut threads = BTreeMap::new();
    for range in ranges {
        let Some(phase) = report.phases.get(range.phase) else { continue };
        let next = threads.len() + 1;
        let track = format!("thread {}{remark}", threads.entry((range.pid, range.thread)).or_insert(next));
        let began_ns = nanoseconds(range.at_seconds);
        let ended_ns = began_ns.saturating_add(nanoseconds(range.seconds));
        let slice = Slice { name: phase.name.clone(), began_ns, ended_ns };
        slices.entry(range.pid).or_default().entry(track).or_default().push(slice);
    }
    for step in &report.steps {
        let ended_ns = nanoseconds(step.at_seconds);
        let began_ns = ended_ns.saturating_sub(nanoseconds(step.seconds));
        let slice = Slice { name: format!("step {}", step.index), began_ns, ended_ns };
        slices.entry(step.pid).or_default().entry("steps".to_owned()).or_default().push(slice);
    }
    slices
}

impl Trace {
    fn track(&mut self, name: &str, parent: Option<u64>, unit: Option<u32>) -> u64 {
        let id = self.packets.len() as u64 + 1;
        let track = Track { id, name: printable(name), parent, counter: unit.map(|unit| Counter { unit }) };
        self.packets.push(Packet { at_ns: None, sequence: 1, event: None, track: Some(track) });
        id
    }

    fn event(&mut self, kind: u32, track: u64, at_ns: u64, name: Option<&str>, value: Option<u64>) {
        let event = TrackEvent { kind, track, name: name.map(printable), value };
        self.packets.push(Packet { at_ns: Some(at_ns), sequence: 1, event: Some(event), track: None });
    }

    fn add_counters(&mut self, report: &Report) {
        let timeline = &report.timeline;
        let group = self.track("memory and utilisation", None, None);
        let name = |metric: Metric| match report.tree.peak.get(&metric).map(|figure| figure.quality) {
            Some(Quality::Partial) => format!("{} (partial)", metric.name()),
            _ => metric.name().to_owned(),
        };
        let memory = timeline.bytes.keys().map(|&metric| (name(metric), UNIT_BYTES, report.levels(metric)));
        let percents = timeline.utilisation_percent.iter().copied().map(Some).collect();
        let counters = memory.chain([("utilisation_percent".to_owned(), UNIT_COUNT, percents)]);
        for (name, unit, values) in counters.filter(|(_, _, values)| !values.is_empty()) {
            let track = self.track(&name, Some(group), Some(unit));
            for (interval, &value) in values.iter().enumerate() {
                let is_edge = interval == 0 || interval + 1 == values.len() || values[interval - 1] != value;
                if is_edge && value.is_some() {
                    self.event(COUNTER, track, nanoseconds(timeline.seconds_at(interval)), None, value);
                }
            }
        }
    }

    fn add_instants(&mut self, report: &Report) {
        let peaks = report.tree.peak.iter().filter_map(|(metric, figure)| {
            let size = Unit::Auto.format(figure.bytes.filter(|&bytes| bytes > 0)?);
            Some((figure.at_seconds?, format!("peak {}: {size} ({})", metric.name(), figure.quality.name())))
        });
        let refusals = report.failed_allocations.iter().map(|failed| {
            let size = Unit::Auto.format(failed.bytes);
            (failed.at_seconds, format!("{}: {size} refused to pid {}", failed.call, failed.pid))
        });
        let kills = report.oom_kills.iter().map(|kill| {
            (kill.at_seconds, format!("{} (pid {}) killed for want of host memory", kill.name, kill.pid))
        });
        let cut = report.cut_short.then(|| (report.seconds, "the recording is cut short".to_owned()));
        let track = self.track("peaks and failures", None, None);
        for (at_seconds, name) in peaks.chain(refusals).chain(kills).chain(cut) {
            self.event(INSTANT, track, nanoseconds(at_seconds), Some(&name), None);
        }
    }

    /// The slices of a track must nest, so one that outlasts an open one goes on a further track.
    fn add_slices(&mut self, name: &str, parent: u64, mut slices: Vec<Slice>) {
        slices.sort_by_key(|slice| (slice.began_ns, Reverse(slice.ended_ns)));
        // Each track, and when its open slices end.
        let mut lanes: Vec<(u64, Vec<u64>)> = Vec::new();
        for slice in slices {
            lanes.iter_mut().for_each(|lane| self.close(lane, slice.began_ns));
            let holds =
                |(_, open): &(u64, Vec<u64>)| open.last().is_none_or(|&end_ns| end_ns >= slice.ended_ns);
            let lane = lanes.iter().position(holds).unwrap_or_else(|| {
                lanes.push((self.track(name, Some(parent), None), Vec::new()));
                lanes.len() - 1
            });
            self.event(SLICE_BEGIN, lanes[lane].0, slice.began_ns, Some(&slice.name), None);
            lanes[lane].1.push(slice.ended_ns);
        }
        lanes.iter_mut().for_each(|lane| self.close(lane, u64::MAX));
    }

    fn close(&mut self, (track, open): &mut (u64, Vec<u64>), until_ns: u64) {
        while let Some(ended_ns) = open.pop_if(|ended_ns| *ended_ns <= until_ns) {
            self.event(SLICE_END, *track, ended_ns, None, None);
        }
    }
}
