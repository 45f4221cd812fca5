//! `gputrace report`: renders recordings, with no need of root or a GPU.

use anyhow::{Result, ensure};

use super::{arguments::ReportArguments, load, outputs::Outputs, placeholders::Placeholders};
use crate::capture::launch::Invoker;

pub fn run(options: &ReportArguments) -> Result<u8> {
    let invoker = Invoker::detect()?;
    let outputs =
        Outputs::prepare(&options.presentation, &invoker, &Placeholders::new(std::process::id(), &invoker))?;
    ensure!(!outputs.has_recording(), "a recording is made only while a job runs; copy the file instead");
    let report = load::report(&options.files, &options.presentation.window.validated()?)?;
    Ok(outputs.finish(report, std::io::stdout(), 0))
}
