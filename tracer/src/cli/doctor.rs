//! `gputrace doctor`: prints what works on this host, and how to fix the rest.

use std::io::Write;

use anyhow::Result;

use crate::{
    capture::{checkup, launch::Invoker},
    render::printable,
};

pub fn run() -> Result<u8> {
    let invoker = Invoker::detect()?;
    let mut out = std::io::stdout();
    for check in checkup::run(invoker.var("LD_LIBRARY_PATH")) {
        let (mark, text) = match &check.outcome {
            Ok(finding) => ("ok", finding),
            Err(problem) => ("no", problem),
        };
        let (first, rest) = (format!("{mark}  {:18}", check.subject), " ".repeat(22));
        let options =
            textwrap::Options::new(100).initial_indent(&first).subsequent_indent(&rest).break_words(false);
        let _ = writeln!(out, "{}", textwrap::fill(&printable(text), options));
    }
    Ok(0)
}
