//! Says what changed between two runs.

use super::document::{Block, Column, listing, section};
use crate::{
    model::units::Unit,
    report::diff::{Change, Diff},
};

const MOST_ROWS: usize = 15;

pub fn compose(diff: &Diff, names: [&str; 2], unit: Unit) -> Vec<Block> {
    let table = |heading, subject, changes: &[Change]| {
        let size = |bytes: Option<u64>| bytes.map_or("-".to_owned(), |bytes| unit.format(bytes));
        let rows = changes.iter().map(|change| {
            let percent = change
                .percent()
                .filter(|percent| percent.is_finite())
                .map_or("-".to_owned(), |percent| format!("{percent:+.1}%"));
            // A metric that one run could not measure has not thereby changed.
            let is_known = subject != "Metric" || change.percent().is_some();
            let bytes = if is_known { unit.format_change(change.bytes()) } else { "-".to_owned() };
            vec![
                change.name.clone(),
                size(change.old_bytes),
                size(change.new_bytes),
                bytes,
                percent,
                change.quality.name().to_owned(),
            ]
        });
        let numbers = ["Old", "New", "Change", "Share"].map(Column::number);
        let columns =
            [Column::text(subject)].into_iter().chain(numbers).chain([Column::text("Quality")]).collect();
        section(heading, columns, rows.collect(), MOST_ROWS)
    };
    let mut blocks = vec![Block::Title(format!("from {} to {}", names[0], names[1]))];
    blocks.extend(listing("Failed", diff.failures.iter().map(|failure| format!("{failure}."))));
    blocks.extend(table("Peaks", "Metric", &diff.metrics));
    blocks.extend(table("Phases whose peak changed", "Phase", &diff.phases));
    blocks.extend(table("Lines whose memory at the peak changed", "Where", &diff.lines));
    blocks
}
