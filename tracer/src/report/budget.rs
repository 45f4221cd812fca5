//! Holds peaks against the limits that a user has set.

use std::str::FromStr;

use super::schema::{BudgetCheck, Device, Report, Verdict, shows_gpu_use};
use crate::model::{
    figure::{Figure, Metric, Quality},
    units::parse_size,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    metric: Metric,
    /// For a GPU metric: the sum over the devices, not the fullest one.
    is_total: bool,
    limit_bytes: u64,
}

impl FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, size) =
            text.split_once('=').ok_or("expected METRIC=SIZE, such as gpu_allocations=20GiB")?;
        let total = name.trim().strip_prefix("total:");
        Ok(Self {
            metric: total.unwrap_or(name).parse()?,
            is_total: total.is_some(),
            limit_bytes: parse_size(size)?,
        })
    }
}

impl Budget {
    pub fn check(&self, report: &Report, allows_sampled: bool) -> BudgetCheck {
        let judge = |subject: Option<String>, figure: &Figure| {
            let bytes = figure.upper_bytes.or(figure.bytes);
            let verdict = match (figure.quality, bytes) {
                (_, Some(bytes)) if bytes > self.limit_bytes => Verdict::Over,
                (Quality::Partial | Quality::Unavailable, _) => Verdict::Unproven,
                (Quality::Sampled, _) if !allows_sampled => Verdict::Unproven,
                _ => Verdict::Within,
            };
            BudgetCheck {
                metric: self.metric,
                limit_bytes: self.limit_bytes,
                device: subject,
                bytes,
                is_upper_bound: figure.upper_bytes.is_some(),
                quality: figure.quality,
                reason: figure.reason.clone().filter(|_| figure.quality > Quality::Sampled),
                verdict,
            }
        };
        let whole = &report.tree.peak[&self.metric];
        let has_figure = |device: &&Device| {
            shows_gpu_use(&device.peak)
                && device.peak.get(&self.metric).is_some_and(|figure| figure.bytes.is_some())
        };
        let devices = report.devices.iter().filter(has_figure).filter(|_| !self.is_total);
        let fullest = devices
            .map(|device| judge(Some(device.label()), &device.peak[&self.metric]))
            .max_by_key(|check| (check.verdict, check.bytes));
        // What the tree is missing may have been on a device that shows no use at all.
        match fullest {
            Some(check) if check.verdict == Verdict::Over || whole.quality < Quality::Partial => check,
            Some(check) => BudgetCheck {
                quality: whole.quality,
                reason: whole.reason.clone(),
                verdict: Verdict::Unproven,
                ..check
            },
            None => judge(None, whole),
        }
    }
}
