//! The timeline as a table. It holds none of a job's own text, so no cell needs quoting.

use crate::{
    model::figure::{Metric, Quality},
    report::schema::Report,
};

pub fn render(report: &Report) -> Vec<u8> {
    let timeline = &report.timeline;
    let is_partial = |metric: &Metric| report.tree.peak[metric].quality == Quality::Partial;
    let partial = Metric::ALL.into_iter().filter(is_partial).map(Metric::name).collect::<Vec<_>>().join(" ");
    let titles = Metric::ALL.map(|metric| format!("{}_bytes", metric.name())).join(",");
    let mut table = format!("seconds,{titles},utilisation_percent,partial_metrics\n");
    let columns = Metric::ALL.map(|metric| report.levels(metric));
    let cell = |value: Option<u64>| value.map(|value| value.to_string()).unwrap_or_default();
    for row in 0..timeline.intervals() {
        let levels = columns.each_ref().map(|levels| cell(levels[row])).join(",");
        let utilisation = cell(timeline.utilisation_percent.get(row).copied());
        table += &format!("{:.6},{levels},{utilisation},{partial}\n", timeline.seconds_at(row));
    }
    table.into_bytes()
}
