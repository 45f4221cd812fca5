//! Chooses what the summary says, and in what order. The first screen gives the peak and its parts.

mod detail;
mod headlines;
mod remarks;
mod tables;
mod verdicts;

pub use headlines::named_parts;
pub use tables::{meaning, process_weight};

use super::document::Block;
use crate::{
    model::units::Unit,
    report::schema::{Device, Process, Report, Utilisation},
};

pub fn compose(report: &Report, unit: Unit) -> Vec<Block> {
    let summary = Summary { report, unit };
    let mut blocks = vec![Block::Title(summary.title()), summary.headlines()];
    blocks.extend(summary.budgets());
    blocks.extend(summary.findings());
    blocks.extend(summary.warnings());
    blocks.extend(summary.peaks());
    blocks.extend(summary.job_parts());
    blocks.extend(summary.failures());
    blocks.extend(summary.holders());
    blocks.extend(summary.phases());
    blocks.extend(summary.steps());
    blocks.extend(summary.devices());
    blocks.extend(summary.processes());
    blocks.extend(summary.cache());
    blocks.extend(summary.sparklines());
    blocks.extend(summary.notes());
    blocks.push(summary.host());
    blocks
}

pub struct Summary<'a> {
    pub report: &'a Report,
    pub unit: Unit,
}

impl Summary<'_> {
    pub fn device_label(&self, uuid: Option<&str>) -> String {
        uuid.and_then(|uuid| self.report.device(Some(uuid))).map_or("-".to_owned(), Device::label)
    }

    /// A dash where the value is unknown.
    pub fn size(&self, bytes: impl Into<Option<u64>>) -> String {
        bytes.into().map_or("-".to_owned(), |bytes| self.unit.format(bytes))
    }
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..0.1 => format!("{:.0} ms", seconds * 1000.0),
        ..10.0 => format!("{seconds:.2} s"),
        ..600.0 => format!("{seconds:.1} s"),
        _ => humantime::format_duration(std::time::Duration::from_secs(seconds as u64)).to_string(),
    }
}

fn busy(utilisation: Option<Utilisation>) -> String {
    utilisation.map_or("-".to_owned(), |share| format!("{:.0}%", share.mean_percent))
}

pub fn process_name(process: &Process) -> String {
    match &process.script {
        Some(script) => format!("{} {script}", process.name),
        None => process.name.clone(),
    }
}

/// "a", "a and b", "a, b and c", or the first few and a count of the rest.
fn list(mut items: Vec<String>) -> String {
    const MOST: usize = 5;
    if items.len() > MOST + 1 {
        let rest = items.split_off(MOST);
        items.push(format!("{} more", rest.len()));
    }
    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} and {last}", items.join(", ")),
        last => last.unwrap_or_default(),
    }
}
