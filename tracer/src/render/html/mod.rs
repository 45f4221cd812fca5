//! The report as one HTML file that needs no network.

mod figures;
mod flame;
mod markup;
mod timeline;

use serde_json::{Value, json};

use super::{document::Block, summary::Summary};
use crate::{
    model::units::Unit,
    report::schema::{Report, Verdict},
};
use markup::{blocks, card, escape};

/// The page can run its own script and style, and load nothing.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(include_str!("page.js"), include_str!("timeline.js"), include_str!("flame.js"));

const TIMELINE: &str = r#"<div class="toolbar"><h2>Timeline</h2>
<button id="limits">Scale to capacity</button><button id="reset">Reset zoom</button></div>
<noscript>The timeline needs JavaScript.</noscript><div id="plots"><div id="cursor" hidden></div></div>
<p class="dim hint">Drag to zoom. Each point is the highest value in its stretch of time. The areas overlap, and are not stacked.</p>"#;

const FLAME: &str = r#"<div class="toolbar" id="flame-tabs"><h2>Who held the memory</h2></div>
<noscript>The flame graph needs JavaScript.</noscript><div class="flame-window"><div id="flame"></div></div>
<p class="dim hint">Click a frame to zoom, and the top row to go back. The job's own code is orange.</p>"#;

pub fn render(report: &Report, unit: Unit) -> String {
    let summary = Summary { report, unit };
    let (timeline, flames) = (timeline::describe(report, unit), flame::describe(report));
    let passes = report.budgets.iter().all(|check| check.verdict == Verdict::Within);
    let has_run_out =
        !report.oom_kills.is_empty() || report.failed_allocations.iter().any(|failed| failed.out_of_memory);
    let peaks = summary.peaks().into_iter().flat_map(|table| [Block::Heading("Peaks".to_owned()), table]);
    let cards = [
        (if has_run_out { "bad" } else { "warn" }, blocks(summary.findings())),
        (if passes { "good" } else { "bad" }, blocks(summary.budgets())),
        ("warn", blocks(summary.warnings())),
        ("", blocks([summary.headlines()]) + &figures::make_up(&summary)),
        ("", blocks(summary.job_parts())),
        ("", timeline.as_ref().map_or("", |_| TIMELINE).to_owned()),
        ("", blocks(summary.failures())),
        ("", flames.first().map_or("", |_| FLAME).to_owned() + &blocks(summary.holders())),
        ("", blocks(peaks.chain(summary.devices()))),
        ("", blocks(summary.phases().into_iter().chain(summary.steps()))),
        ("", figures::process_tree(&summary)),
        ("", blocks(summary.cache()) + &figures::free_blocks(&summary)),
        ("", blocks(summary.notes())),
    ];
    let cards: String = cards.iter().map(|(class, html)| card(class, html)).collect();
    let title = escape(&summary.title());
    let footer = blocks([summary.host()]);
    // With no `<`, nothing in the data can end its element or open a comment.
    let data = json!({"units": units(unit), "timeline": timeline, "flames": flames})
        .to_string()
        .replace('<', "\\u003c");
    format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>gputrace: {title}</title>
<style>{STYLE}</style></head>
<body><header><div><p class="dim">gputrace</p><h1>{title}</h1></div><button id="theme">Dark</button></header>
<main>
{cards}</main>
<footer>{footer}</footer><div id="tip" hidden></div>
<script id="data" type="application/json">{data}</script>
<script type="module">{SCRIPT}</script>
</body></html>
"#
    )
}

/// The units that sizes are shown in, smallest first.
fn units(unit: Unit) -> Vec<Value> {
    let mut scales = Vec::from([0, 10, 20, 30].map(|power| unit.scale(1 << power)));
    scales.dedup();
    scales
        .into_iter()
        .map(|(name, bytes, decimals)| json!({"name": name, "bytes": bytes, "decimals": decimals}))
        .collect()
}
