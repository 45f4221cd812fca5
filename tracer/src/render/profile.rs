//! Chooses the stacks that folded text and pprof both show: holders, the make-up, or the processes.

use super::summary::{named_parts, process_name};
use crate::{
    model::{
        figure::{Metric, Quality},
        stack::Frame,
    },
    report::schema::Report,
};

pub struct Profile {
    /// What is added up and how far to trust it. Neither format has a place for that which every
    /// viewer shows, so it is the root of each stack.
    pub root: String,
    pub at_seconds: Option<f64>,
    /// Frames, outermost first, and their bytes.
    pub stacks: Vec<(Vec<Frame>, u64)>,
}

impl Profile {
    pub fn of(report: &Report) -> Self {
        let mut profile = holders(report).or_else(|| make_up(report)).unwrap_or_else(|| processes(report));
        profile.stacks.retain(|(_, bytes)| *bytes > 0);
        profile.stacks.iter_mut().for_each(|(frames, _)| frames.insert(0, Frame::label(&profile.root)));
        profile
    }
}

fn holders(report: &Report) -> Option<Profile> {
    let peak = report.holders_peak.as_ref().filter(|_| !report.holders.is_empty())?;
    let whose = if report.parts.is_empty() { "" } else { " of the worst part" };
    Some(Profile {
        root: format!("{}{whose} at its peak ({})", peak.metric.name(), peak.figure.quality.name()),
        at_seconds: peak.figure.at_seconds,
        stacks: report.holders.iter().map(|holder| (holder.path(), holder.bytes)).collect(),
    })
}

fn make_up(report: &Report) -> Option<Profile> {
    let make_up = report.tree.make_up.as_ref()?;
    let parts = named_parts(make_up.parts_bytes()).into_iter();
    Some(Profile {
        root: format!("GPU memory nearest its peak ({})", make_up.quality.name()),
        at_seconds: Some(make_up.at_seconds),
        stacks: parts.filter_map(|(bytes, name)| Some((vec![Frame::label(name)], bytes?))).collect(),
    })
}

fn processes(report: &Report) -> Profile {
    let is_used = |metric: &Metric| report.tree.peak[metric].bytes > Some(0);
    let metric = Metric::OUTERMOST_FIRST.into_iter().find(is_used).unwrap_or(Metric::HostRss);
    let mut quality = if report.coverage.omitted_processes > 0 { Quality::Partial } else { Quality::Exact };
    let mut stacks = Vec::new();
    for process in &report.processes {
        let figure = &process.peak[&metric];
        quality = quality.max(figure.quality.min(Quality::Partial));
        let part = process.part.and_then(|part| report.parts.get(part));
        let part = part.map(|part| Frame::label(&format!("{} ({})", part.file, part.host)));
        let name = Frame::label(&format!("{} (pid {})", process_name(process), process.pid));
        stacks.extend(figure.bytes.map(|bytes| (part.into_iter().chain([name]).collect(), bytes)));
    }
    let root = format!("sum of each process's own peak of {} ({})", metric.name(), quality.name());
    Profile { root, at_seconds: None, stacks }
}
