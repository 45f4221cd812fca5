//! Folded stacks, weighted in bytes, for flame-graph tools.

use std::collections::BTreeMap;

use super::{printable, profile::Profile};
use crate::{model::stack::Frame, report::schema::Report};

pub fn render(report: &Report) -> String {
    let mut lines = BTreeMap::<String, u64>::new();
    for (frames, bytes) in Profile::of(report).stacks {
        let sum_bytes = lines.entry(frames.iter().map(name).collect::<Vec<_>>().join(";")).or_default();
        *sum_bytes = sum_bytes.saturating_add(bytes);
    }
    lines.iter().map(|(stack, bytes)| format!("{stack} {bytes}\n")).collect()
}

/// A job's own text is always followed by a bracket, so no reader takes its end for a count.
fn name(Frame { function, file, line }: &Frame) -> String {
    let name = match line {
        Some(line) => format!("{function} ({file}:{line})"),
        None if file.is_empty() => function.clone(),
        None => format!("{function} ({file})"),
    };
    // The format has no quoting, so its separator is spelt out as control characters are.
    printable(&name).replace(';', r"\u{3b}")
}
