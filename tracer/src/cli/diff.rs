//! `gputrace diff`: compares two runs, and fails if the new one needs too much more.

use std::io::stdout;

use anyhow::Result;

use super::{
    OVER_BUDGET,
    arguments::{DiffArguments, PlainOutput},
    load, print,
};
use crate::report::diff::Diff;

pub fn run(options: &DiffArguments) -> Result<u8> {
    let window = options.window.validated()?;
    let [old, new] =
        [&options.old, &options.new].map(|path| load::report(std::slice::from_ref(path), &window));
    let diff = Diff::new(&old?, &new?, &options.fail_above, options.allow_sampled);
    let names = [&options.old, &options.new].map(|path| path.to_string_lossy());
    let PlainOutput { format, unit } = options.output;
    print(stdout(), &format.render_diff(&diff, [&names[0], &names[1]], unit))?;
    Ok(if diff.failures.is_empty() { 0 } else { OVER_BUDGET })
}
