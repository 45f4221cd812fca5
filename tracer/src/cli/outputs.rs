//! Where a run goes: the summary, each file that was asked for, and the exit status.

use std::{io::Write, time::Duration};

use anyhow::{Context, Result};

use super::{
    OVER_BUDGET, OWN_FAILURE, arguments::Presentation, output_file::OutputFile, placeholders::Placeholders,
    print, say,
};
use crate::{
    capture::launch::Invoker,
    recording::{self, Recorder, Recording},
    render::Format,
    report::schema::{Report, Verdict},
};

/// How long a recording's last second may take to reach the disk.
const DISK_PATIENCE: Duration = Duration::from_secs(8);

pub struct Outputs<'a> {
    presentation: &'a Presentation,
    files: Vec<(Format, OutputFile)>,
    recordings: Vec<(Recording, OutputFile)>,
    recorders: Vec<Recorder>,
}

impl<'a> Outputs<'a> {
    /// Refuses now what would fail later, when the run could not be had again.
    pub fn prepare(
        presentation: &'a Presentation,
        invoker: &Invoker,
        placeholders: &Placeholders,
    ) -> Result<Self> {
        let mut outputs =
            Self { presentation, files: Vec::new(), recordings: Vec::new(), recorders: Vec::new() };
        for pattern in &presentation.output {
            let (format, path) = Format::split_off(pattern);
            let path = placeholders.fill(path)?;
            if format.is_none() && path.to_string_lossy().to_lowercase().ends_with(recording::EXTENSION) {
                let (recorder, recording) = Recorder::new();
                outputs.recorders.push(recorder);
                outputs.recordings.push((recording, OutputFile::prepare(&path, invoker)?));
                continue;
            }
            let format = format.or(Format::of_file(&path)).with_context(|| {
                let extensions = Format::EXTENSIONS.map(|(extension, _)| extension).join(", ");
                format!(
                    "cannot tell which format to write to {}; end its name with one of {extensions} or {}",
                    path.display(),
                    recording::EXTENSION
                )
            })?;
            outputs.files.push((format, OutputFile::prepare(&path, invoker)?));
        }
        Ok(outputs)
    }

    pub fn has_recording(&self) -> bool {
        !self.recordings.is_empty()
    }

    pub fn recorders(&self) -> Vec<Recorder> {
        self.recorders.clone()
    }

    /// Replaces any older recording of the same name, so the job must have started.
    pub fn start_recording(&mut self) {
        for (recording, file) in &mut self.recordings {
            recording.start(file.opener());
        }
    }

    /// Checks the budgets, writes everything, and returns our exit status given the job's. An
    /// output that fails costs none of the others.
    pub fn finish(self, mut report: Report, summary: impl Write, job_status: u8) -> u8 {
        let Presentation { format, unit, ref budget, allow_sampled, .. } = *self.presentation;
        report.budgets = budget.iter().map(|budget| budget.check(&report, allow_sampled)).collect();
        let written = self.files.into_iter().map(|(format, file)| file.write(&format.render(&report, unit)));
        let mut failures: Vec<_> = written.filter_map(Result::err).collect();
        failures.extend(print(summary, &format.render(&report, unit)).err());
        for (recording, file) in self.recordings {
            failures.extend(recording.finish(DISK_PATIENCE).err().map(|error| file.explain(&error)));
        }
        failures.iter().for_each(|failure| say(format_args!("{failure:#}")));
        let has_failed_budget = report.budgets.iter().any(|check| check.verdict != Verdict::Within);
        if has_failed_budget && !format.shows_budgets() {
            say("a budget is not met; the text summary says which");
        }
        match job_status {
            0 if has_failed_budget => OVER_BUDGET,
            0 if !failures.is_empty() => OWN_FAILURE,
            status => status,
        }
    }
}
