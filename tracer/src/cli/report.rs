//! `gputrace report`: renders recordings, with no need of root or a GPU.

use anyhow::{Result, ensure};

use super::{arguments::ReportArguments, load, outputs::Outputs, placeholders::Placeholders};
use crate::{capture::launch::Invoker, daemon::history};

pub fn run(options: &ReportArguments) -> Result<u8> {
    let invoker = Invoker::detect()?;
    let outputs =
        Outputs::prepare(&options.presentation, &invoker, &Placeholders::new(std::process::id(), &invoker))?;
    ensure!(!outputs.has_recording(), "a recording is made only while a job runs; copy the file instead");
    let kept =
        options.job.as_ref().map(|job| history::find(&options.history, job, options.oom)).transpose()?;
    let files = kept.map_or(options.files.clone(), |path| vec![path]);
    let report = load::report(&files, &options.presentation.window.validated()?)?;
    Ok(outputs.finish(report, std::io::stdout(), 0))
}
