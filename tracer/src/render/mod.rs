//! Prints a report. Nothing here reads a file or a clock.

mod csv;
mod diff;
mod document;
mod escape;
mod estimate;
mod folded;
mod harness;
mod html;
mod levels;
mod markdown;
mod perfetto;
mod pprof;
mod profile;
pub mod prometheus;
pub mod status;
mod summary;
mod text;

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use clap::ValueEnum;
use serde::Serialize;

use crate::{
    estimate::Estimate,
    model::units::Unit,
    report::{diff::Diff, schema::Report},
};
pub use escape::printable;

/// Enough to see the shape of a run, without burying the rest of the report.
const JSON_TIMELINE_POINTS: usize = 128;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    #[value(alias = "txt")]
    Text,
    #[value(alias = "md")]
    Markdown,
    Json,
    Html,
    Csv,
    Folded,
    Perfetto,
    Pprof,
    Optimum,
    Transformers,
}

impl Format {
    pub const EXTENSIONS: [(&str, Self); 8] = [
        (".json", Self::Json),
        (".md", Self::Markdown),
        (".txt", Self::Text),
        (".html", Self::Html),
        (".csv", Self::Csv),
        (".pftrace", Self::Perfetto),
        (".pb.gz", Self::Pprof),
        (".folded", Self::Folded),
    ];

    pub fn of_file(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        Self::EXTENSIONS.iter().find(|(extension, _)| name.ends_with(extension)).map(|(_, format)| *format)
    }

    /// Takes the format off an output such as `optimum:memory.json`.
    pub fn split_off(output: &Path) -> (Option<Self>, &Path) {
        let bytes = output.as_os_str().as_bytes();
        let named = bytes.iter().position(|&byte| byte == b':').and_then(|colon| {
            let format = Self::from_str(str::from_utf8(&bytes[..colon]).ok()?, true).ok()?;
            Some((Some(format), Path::new(OsStr::from_bytes(&bytes[colon + 1..]))))
        });
        named.unwrap_or((None, output))
    }

    pub fn shows_budgets(self) -> bool {
        matches!(self, Self::Text | Self::Markdown | Self::Json | Self::Html)
    }

    pub fn render(self, report: &Report, unit: Unit) -> Vec<u8> {
        match self {
            Self::Text => text::render(&summary::compose(report, unit)).into_bytes(),
            Self::Markdown => markdown::render(&summary::compose(report, unit)).into_bytes(),
            Self::Json => {
                json(&Report { timeline: report.timeline.thinned(JSON_TIMELINE_POINTS), ..report.clone() })
            }
            Self::Html => html::render(report, unit).into_bytes(),
            Self::Csv => csv::render(report),
            Self::Folded => folded::render(report).into_bytes(),
            Self::Perfetto => perfetto::render(report),
            Self::Pprof => pprof::render(report),
            Self::Optimum => json(&harness::optimum(report)),
            Self::Transformers => json(&harness::transformers(report)),
        }
    }
}

/// The formats of anything that is not a report of one run.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, ValueEnum)]
pub enum PlainFormat {
    #[default]
    #[value(alias = "txt")]
    Text,
    #[value(alias = "md")]
    Markdown,
    Json,
}

impl PlainFormat {
    pub fn render_diff(self, diff: &Diff, names: [&str; 2], unit: Unit) -> Vec<u8> {
        self.render(diff, &diff::compose(diff, names, unit))
    }

    pub fn render_estimate(self, estimate: &Estimate, unit: Unit) -> Vec<u8> {
        self.render(estimate, &estimate::compose(estimate, unit))
    }

    fn render(self, data: &impl Serialize, blocks: &[document::Block]) -> Vec<u8> {
        match self {
            Self::Text => text::render(blocks).into_bytes(),
            Self::Markdown => markdown::render(blocks).into_bytes(),
            Self::Json => json(data),
        }
    }
}

/// One character of a sparkline. Only zero is a dot.
pub fn spark(value: u64, top: u64) -> char {
    const BARS: [char; 9] = ['.', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    BARS[(u128::from(value.min(top)) * 8).div_ceil(top.max(1).into()) as usize]
}

fn json(data: &impl Serialize) -> Vec<u8> {
    let mut json = serde_json::to_string_pretty(data).expect("there are only string keys");
    // JSON itself escapes only the first 32 of the characters that a terminal obeys.
    let is_left = |character: char| character > '~' && escape::is_unsafe(character);
    if json.contains(is_left) {
        for character in std::mem::take(&mut json).chars() {
            if is_left(character) {
                json += &format!("\\u{:04x}", u32::from(character));
            } else {
                json.push(character);
            }
        }
    }
    (json + "\n").into_bytes()
}
