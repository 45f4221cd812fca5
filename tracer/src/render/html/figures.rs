//! The parts of the page that need no script: the peak's make-up, the process tree and free blocks.

use std::{cmp::Reverse, collections::BTreeMap};

use super::markup::{blocks, escape, table, tag};
use crate::{
    model::figure::Metric,
    render::{
        document::{Column, Table, section},
        summary::{Summary, named_parts, process_name, process_weight, time},
    },
    report::schema::Process,
};

const MOST_PROCESSES: usize = 200;
const MOST_INDENTS: usize = 16;
const MOST_CACHES: usize = 8;

/// A bar in the timeline's colours.
pub fn make_up(summary: &Summary<'_>) -> String {
    let Some(make_up) = summary.report.tree.make_up.as_ref().filter(|make_up| make_up.total_bytes > 0) else {
        return String::new();
    };
    let (mut bar, mut legend) = (String::new(), String::new());
    for ((bytes, name), metric) in named_parts(make_up.parts_bytes()).into_iter().zip(Metric::NESTED) {
        let Some(bytes) = bytes else { continue };
        let colour = format!("background:var(--{})", metric.name());
        let percent = 100.0 * bytes as f64 / make_up.total_bytes as f64;
        bar += &format!("<i style=\"{colour};width:{percent:.2}%\"></i>");
        legend += &format!(
            "<span><i class=\"swatch\" style=\"{colour}\"></i>{} {percent:.0}%</span>",
            escape(name)
        );
    }
    format!("<div class=\"make-up\">{bar}</div><div class=\"legend\">{legend}</div>")
}

pub fn process_tree(summary: &Summary<'_>) -> String {
    let report = summary.report;
    let metrics = summary.process_metrics();
    let mut columns = vec![Column::text("Process"), Column::number("Pid")];
    columns.extend(report.parts.first().map(|_| Column::text("Host")));
    columns.extend(metrics.iter().map(|metric| Column::number(metric.name())));
    let rows = in_tree_order(&report.processes).into_iter().map(|(depth, process)| {
        let indent = depth.checked_sub(1).map(|levels| "    ".repeat(levels.min(MOST_INDENTS)) + "└ ");
        let part = process.part.and_then(|part| report.parts.get(part));
        [indent.unwrap_or_default() + &process_name(process), process.pid.to_string()]
            .into_iter()
            .chain(part.map(|part| part.host.clone()))
            .chain(metrics.iter().map(|metric| summary.size(process.peak[metric].bytes)))
            .collect()
    });
    let heading = match report.processes.len() {
        ..=MOST_PROCESSES => "Peaks by process".to_owned(),
        count => {
            format!("Peaks by process (the largest {MOST_PROCESSES} of {count}; a .json output has them all)")
        }
    };
    blocks(section(&heading, columns, rows.collect(), usize::MAX))
}

/// The largest processes, each with its depth and after its nearest ancestor among them.
fn in_tree_order(processes: &[Process]) -> Vec<(usize, &Process)> {
    let mut by_size: Vec<_> = (0..processes.len()).collect();
    by_size.sort_by_key(|&position| Reverse(process_weight(&processes[position])));
    let mut is_shown = vec![false; processes.len()];
    by_size.iter().take(MOST_PROCESSES).for_each(|&position| is_shown[position] = true);

    // A pid can be reused, so it stands for the latest process to have had it.
    let mut shown_for_pid = BTreeMap::new();
    let mut children = BTreeMap::<Option<usize>, Vec<usize>>::new();
    for (position, process) in processes.iter().enumerate() {
        let ancestor = shown_for_pid.get(&(process.part, process.ppid)).copied().flatten();
        shown_for_pid
            .insert((process.part, process.pid), if is_shown[position] { Some(position) } else { ancestor });
        if is_shown[position] {
            children.entry(ancestor).or_default().push(position);
        }
    }
    let below =
        |parent, depth| children.get(&parent).into_iter().flatten().rev().map(move |&child| (depth, child));
    let (mut pending, mut ordered) = (Vec::from_iter(below(None, 0)), Vec::new());
    while let Some((depth, position)) = pending.pop() {
        ordered.push((depth, &processes[position]));
        pending.extend(below(Some(position), depth + 1));
    }
    ordered
}

/// For each cache, the free bytes in classes of size that double.
pub fn free_blocks(summary: &Summary<'_>) -> String {
    let caches =
        summary.report.fragmentation.iter().filter_map(|cache| Some((cache, cache.free_blocks.as_ref()?)));
    let charts = caches.filter(|(_, free)| !free.sizes.is_empty()).take(MOST_CACHES).map(|(cache, free)| {
        let mut classes = BTreeMap::<u32, (u64, u64)>::new();
        for size in &free.sizes {
            let (count, bytes) = classes.entry(size.bytes.max(1).ilog2()).or_default();
            *count = count.saturating_add(size.count);
            *bytes = bytes.saturating_add(size.count.saturating_mul(size.bytes));
        }
        let most_bytes = classes.values().map(|(_, bytes)| *bytes).max().unwrap_or(0).max(1);
        let rows = classes.iter().rev().map(|(&power, &(count, bytes))| {
            let [least, limit] = [1_u64, 2].map(|factor| summary.size(factor << power));
            vec![format!("{least} to under {limit}"), count.to_string(), summary.size(bytes)]
        });
        let shares: Vec<_> =
            classes.values().rev().map(|(_, bytes)| *bytes as f64 / most_bytes as f64).collect();
        let heading = format!(
            "Free blocks by size: pid {} on {}, at {} ({})",
            cache.pid,
            summary.device_label(cache.device.as_deref()),
            time(free.at_seconds),
            free.quality.name()
        );
        let columns = vec![Column::text("Size"), Column::number("Blocks"), Column::number("Free")];
        tag("h2", &heading) + &table(&Table { columns, rows: rows.collect() }, &shares)
    });
    charts.collect()
}
