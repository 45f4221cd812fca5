//! Where a report goes: the summary, and each file that was asked for.

use std::io::Write;

use anyhow::{Context, Result};

use super::{arguments::Presentation, output_file::OutputFile, say};
use crate::{capture::launch::Invoker, model::units::Unit, render::Format, report::schema::Report};

pub struct Outputs {
    files: Vec<(Format, OutputFile)>,
    summary: Format,
    unit: Unit,
}

impl Outputs {
    /// Refuses now what would fail later, when the run could not be had again.
    pub fn prepare(presentation: &Presentation, invoker: &Invoker) -> Result<Self> {
        let files = presentation.output.iter().map(|path| {
            let format = Format::of_file(path).with_context(|| {
                let extensions = Format::EXTENSIONS.map(|(extension, _)| extension).join(", ");
                format!(
                    "cannot tell which format to write to {}; end its name with one of {extensions}",
                    path.display()
                )
            })?;
            Ok((format, OutputFile::prepare(path, invoker)?))
        });
        Ok(Self {
            files: files.collect::<Result<_>>()?,
            summary: presentation.format,
            unit: presentation.unit,
        })
    }

    /// Says whether every file was written. One that fails costs none of the others.
    pub fn write(self, report: &Report, mut summary: impl Write) -> bool {
        let failures: Vec<_> = self
            .files
            .into_iter()
            .filter_map(|(format, file)| file.write(&format.render(report, self.unit)).err())
            .collect();
        let _ = summary.write_all(&self.summary.render(report, self.unit));
        for failure in &failures {
            say(format_args!("{failure:#}"));
        }
        failures.is_empty()
    }
}
