//! The few things that a job's owner should know, each with its evidence and a next step.
//!
//! The thresholds are set so that a healthy job gets none.

mod devices;
mod failures;
mod growth;

use super::schema::{Device, Finding, FindingKind, Report};
use crate::{
    ledger::{devices::Totals, steps::Steps},
    model::units::Unit,
};

pub fn find(report: &Report, totals: &Totals, steps: &Steps) -> Vec<Finding> {
    [
        failures::killed(report),
        failures::out_of_memory(report),
        failures::fragmentation(report),
        growth::on_device(report, totals, steps),
        growth::on_host(report),
        devices::imbalance(report),
        devices::stray_contexts(report),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn finding(kind: FindingKind, text: String, next_step: impl Into<String>) -> Option<Finding> {
    Some(Finding { kind, text, next_step: next_step.into() })
}

fn size(bytes: u64) -> String {
    Unit::Auto.format(bytes)
}

fn device_name(report: &Report, uuid: Option<&str>) -> String {
    report.device(uuid).filter(|_| uuid.is_some()).map_or("its device".to_owned(), Device::label)
}
