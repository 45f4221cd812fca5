//! The summary's sections on budgets, and on the parts of a job that ran in several places.

use super::Summary;
use crate::{
    model::figure::{Metric, Quality},
    render::document::{Block, Column, listing, section},
    report::schema::{BudgetCheck, Verdict},
};

const MOST_PARTS: usize = 32;

impl Summary<'_> {
    pub fn budgets(&self) -> Vec<Block> {
        listing("Budgets", self.report.budgets.iter().map(|check| self.budget(check)))
    }

    fn budget(&self, check: &BudgetCheck) -> String {
        let place = check.device.as_ref().map_or(String::new(), |device| format!(" on {device}"));
        let limit = format!("{} ({} bytes)", self.size(check.limit_bytes), check.limit_bytes);
        let amount =
            format!("{}{}", if check.is_upper_bound { "up to " } else { "" }, self.size(check.bytes));
        let subject = format!("{}{place}", check.metric.name());
        match (check.verdict, check.quality) {
            (Verdict::Within, _) => format!("pass: {subject} peaked at {amount}, within {limit}."),
            (Verdict::Over, _) => {
                let excess = self.size(check.bytes.map(|bytes| bytes.saturating_sub(check.limit_bytes)));
                format!("FAIL: {subject} peaked at {amount}, which is {excess} over {limit}.")
            }
            (Verdict::Unproven, Quality::Sampled) => format!(
                "FAIL: {subject} was seen at {amount}, within {limit}, but it is sampled and may have missed a spike. Pass --allow-sampled to accept that."
            ),
            (Verdict::Unproven, quality) => {
                let reason = check.reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})"));
                format!(
                    "FAIL: {subject} is {}{reason}, so it cannot be shown to be within {limit}.",
                    quality.name()
                )
            }
        }
    }

    pub fn job_parts(&self) -> Vec<Block> {
        let report = self.report;
        let leading = report.leading_metric();
        let mut parts: Vec<_> = report.parts.iter().collect();
        parts.sort_by_key(|part| (!part.is_worst, part.rank, &part.host));
        let columns = vec![
            Column::number("Rank"),
            Column::text("Host"),
            Column::number(leading.name()),
            Column::number("Fullest device"),
            Column::number("gpu_process"),
            Column::number("host_rss"),
            Column::text("File"),
        ];
        let rows = parts.iter().map(|part| {
            let peak = |metric: Metric| self.size(part.peak[&metric].bytes);
            let file = format!("{}{}", part.file, if part.is_worst { " (worst)" } else { "" });
            let rank = part.rank.map_or("-".to_owned(), |rank| rank.to_string());
            vec![
                rank,
                part.host.clone(),
                peak(leading),
                self.size(part.fullest_device_bytes),
                peak(Metric::GpuProcess),
                peak(Metric::HostRss),
                file,
            ]
        });
        let mut blocks = section("Peaks by part", columns, rows.collect(), MOST_PARTS);
        if !blocks.is_empty() {
            blocks.push(Block::Paragraph(
                "The holders, phases, steps, cache and host facts below are the worst part's.".to_owned(),
            ));
        }
        blocks
    }
}
