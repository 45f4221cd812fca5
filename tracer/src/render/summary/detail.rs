//! The summary's sections on the cache, holders, phases and steps.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Summary, busy, time};
use crate::{
    model::figure::Metric,
    render::{
        document::{Block, Column, section},
        spark,
    },
    report::schema::Holder,
};

const MOST_HOLDERS: usize = 10;
const MOST_AT_END: usize = 5;
const MOST_PHASES: usize = 15;
const MOST_CACHES: usize = 8;
const SPARKLINE_WIDTH: usize = 60;
/// A shorter run has too few polls to draw.
const MIN_SPARKLINE_SECONDS: f64 = 2.0;

impl Summary<'_> {
    pub fn cache(&self) -> Vec<Block> {
        let columns = vec![
            Column::number("Pid"),
            Column::text("Device"),
            Column::number("Tensors"),
            Column::number("Reserved"),
            Column::number("Small pool"),
            Column::number("Free blocks"),
            Column::number("Largest"),
            Column::number("Retries"),
        ];
        let rows = self.report.fragmentation.iter().map(|cache| {
            let (pools, blocks) = (&cache.at_peak, cache.free_blocks.as_ref());
            vec![
                cache.pid.to_string(),
                self.device_label(cache.device.as_deref()),
                self.size(pools.allocated_bytes),
                self.size(pools.reserved_bytes),
                self.size(pools.small_reserved_bytes),
                blocks.map_or("-".to_owned(), |blocks| {
                    blocks.sizes.iter().map(|size| size.count).fold(0, u64::saturating_add).to_string()
                }),
                self.size(blocks.map(|blocks| blocks.largest_bytes)),
                cache.retries.to_string(),
            ]
        });
        let mut blocks = section(
            "PyTorch's cache at its fullest, and its free blocks as sampled",
            columns,
            rows.collect(),
            MOST_CACHES,
        );
        let private = self.report.fragmentation.iter().filter_map(|cache| cache.free_blocks.as_ref());
        let private_bytes: u64 = private.map(|blocks| blocks.private_pool_bytes).fold(0, u64::saturating_add);
        if private_bytes > 0 {
            blocks.push(Block::Paragraph(format!(
                "The free blocks leave out {} in private pools, such as CUDA graphs'.",
                self.size(private_bytes)
            )));
        }
        blocks
    }

    pub fn sparklines(&self) -> Vec<Block> {
        let timeline = self.report.timeline.thinned(SPARKLINE_WIDTH);
        let lines = [Metric::TorchReserved, Metric::TorchAllocated]
            .map(|metric| Some((metric, timeline.bytes.get(&metric)?)));
        let Some(top_bytes) = lines
            .iter()
            .flatten()
            .flat_map(|(_, values)| *values)
            .max()
            .filter(|_| self.report.seconds >= MIN_SPARKLINE_SECONDS)
        else {
            return Vec::new();
        };
        let rows = lines.iter().flatten().map(|(metric, values)| {
            vec![metric.name().to_owned(), values.iter().map(|bytes| spark(*bytes, *top_bytes)).collect()]
        });
        section(
            "Over time",
            vec![Column::text("Metric"), Column::text("Start to end")],
            rows.collect(),
            usize::MAX,
        )
    }

    pub fn holders(&self) -> Vec<Block> {
        let Some(peak) = &self.report.holders_peak else { return Vec::new() };
        let heading = format!(
            "Holders at the peak of {} ({}, {})",
            peak.metric.name(),
            self.size(peak.figure.bytes),
            peak.figure.quality.name()
        );
        let mut blocks = self.holder_table(&heading, &self.report.holders, MOST_HOLDERS);
        blocks.extend(self.holder_table("Still held at the end", &self.report.holders_at_end, MOST_AT_END));
        blocks
    }

    /// Stacks that pass through the same line of the job's own share a row.
    fn holder_table(&self, heading: &str, holders: &[Holder], most_rows: usize) -> Vec<Block> {
        let mut lines = BTreeMap::<String, (u64, Option<u64>, Option<u64>)>::new();
        for holder in holders {
            let (bytes, count, largest_bytes) = lines.entry(holder.label()).or_default();
            *bytes += holder.bytes;
            *count = holder.count.map(|more| more + count.unwrap_or(0));
            *largest_bytes = holder.sizes.first().map(|size| size.bytes).max(*largest_bytes);
        }
        let mut lines: Vec<_> = lines.into_iter().collect();
        lines.sort_by_key(|(_, (bytes, ..))| Reverse(*bytes));
        let total_bytes: u64 = holders.iter().map(|holder| holder.bytes).fold(0, u64::saturating_add);
        let rows = lines.into_iter().map(|(label, (bytes, count, largest_bytes))| {
            let share = format!("{:.0}%", 100.0 * bytes as f64 / total_bytes as f64);
            vec![
                self.size(bytes),
                share,
                count.map_or("-".to_owned(), |count| count.to_string()),
                self.size(largest_bytes),
                label,
            ]
        });
        let columns = vec![
            Column::number("Held"),
            Column::number("Share"),
            Column::number("Count"),
            Column::number("Largest"),
            Column::text("Where"),
        ];
        section(heading, columns, rows.collect(), most_rows)
    }

    pub fn phases(&self) -> Vec<Block> {
        let inner = self.report.leading_metric();
        let outer = if inner == Metric::TorchAllocated { Metric::TorchReserved } else { Metric::GpuProcess };
        let columns = vec![
            Column::text("Phase"),
            Column::number("Count"),
            Column::number("Time"),
            Column::number(inner.name()),
            Column::number("Change"),
            Column::number(outer.name()),
            Column::number("Busy"),
        ];
        let rows = self.report.phases.iter().map(|phase| {
            vec![
                shorten(&phase.name),
                phase.count.to_string(),
                time(phase.seconds),
                self.size(phase.peak[&inner].bytes),
                phase.change.get(&inner).map_or("-".to_owned(), |&bytes| self.unit.format_change(bytes)),
                self.size(phase.peak[&outer].bytes),
                busy(phase.utilisation),
            ]
        });
        section("Peaks by phase", columns, rows.collect(), MOST_PHASES)
    }

    pub fn steps(&self) -> Option<Block> {
        let steps = self.report.step_summary.as_ref()?;
        Some(Block::Paragraph(format!(
            "{} steps, cut at {}. Their {} peaks: highest {} in step {}, mean {}, minimum {}, final {}, growth {}.",
            steps.count,
            steps.cut_on,
            steps.metric.name(),
            self.size(steps.peak_bytes),
            steps.peak_step,
            self.size(steps.mean_bytes),
            self.size(steps.minimum_bytes),
            self.size(steps.final_bytes),
            self.unit.format_change(steps.growth_bytes)
        )))
    }
}

fn shorten(name: &str) -> String {
    const MOST_CHARACTERS: usize = 31;
    if name.chars().count() <= MOST_CHARACTERS {
        name.to_owned()
    } else {
        format!("{name:.width$}…", width = MOST_CHARACTERS - 1)
    }
}
