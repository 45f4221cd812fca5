//! Prints a report. Nothing here reads a file or a clock.

mod document;
mod markdown;
pub mod status;
mod summary;
mod text;

use std::path::Path;

use clap::ValueEnum;

use crate::{model::units::Unit, report::schema::Report};
pub use text::printable;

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
}

impl Format {
    pub const EXTENSIONS: [(&str, Self); 3] =
        [(".json", Self::Json), (".md", Self::Markdown), (".txt", Self::Text)];

    pub fn of_file(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        Self::EXTENSIONS.iter().find(|(extension, _)| name.ends_with(extension)).map(|(_, format)| *format)
    }

    pub fn render(self, report: &Report, unit: Unit) -> Vec<u8> {
        match self {
            Self::Text => text::render(&summary::compose(report, unit)).into_bytes(),
            Self::Markdown => markdown::render(&summary::compose(report, unit)).into_bytes(),
            Self::Json => {
                let report =
                    Report { timeline: report.timeline.thinned(JSON_TIMELINE_POINTS), ..report.clone() };
                let mut json = serde_json::to_vec_pretty(&report).expect("a report has only string keys");
                json.push(b'\n');
                json
            }
        }
    }
}
