//! The parts of the report that depend on how it was asked for: its window, budgets and files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Peaks;
use crate::model::figure::{Metric, Quality};

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Window {
    pub from_seconds: Option<f64>,
    pub to_seconds: Option<f64>,
    pub phase: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct BudgetCheck {
    pub metric: Metric,
    pub limit_bytes: u64,
    /// The fullest device's name; null where the budget is on the whole job.
    pub device: Option<String>,
    /// What was held against the limit.
    pub bytes: Option<u64>,
    /// That is the figure's `upper_bytes`.
    pub is_upper_bound: bool,
    pub quality: Quality,
    pub reason: Option<String>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Within,
    /// The figure is not good enough to pass.
    Unproven,
    Over,
}

/// One recording of a job that has several.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Part {
    pub file: String,
    pub host: String,
    pub rank: Option<u32>,
    /// After the first part's start, by the hosts' own clocks.
    pub start_seconds: f64,
    pub exit_code: Option<u8>,
    /// It had a failed allocation, or else the fullest device. The report's details are its.
    pub is_worst: bool,
    /// Of tensors, or without PyTorch of allocations.
    pub fullest_device_bytes: Option<u64>,
    pub peak: Peaks,
}
