//! Stacked bars and sparklines. Each part has its own shading, so they read without colour.

use std::collections::VecDeque;

use ratatui::{
    style::{Color, Style},
    text::{Line, Span},
};

use super::state::Parts;
use crate::render::spark;

pub const PART_NAMES: [&str; 3] = ["tensors", "cache", "rest"];
const SHADES: [(&str, Color); 3] = [("█", Color::Cyan), ("▒", Color::Yellow), ("░", Color::Magenta)];

pub fn shade(part: usize, cells: usize, has_colour: bool) -> Span<'static> {
    let (symbol, colour) = SHADES[part];
    Span::styled(symbol.repeat(cells), if has_colour { Style::new().fg(colour) } else { Style::new() })
}

/// The parts against `capacity_bytes`, with a mark at the peak.
pub fn stacked(
    parts: Parts,
    peak_bytes: u64,
    capacity_bytes: u64,
    width: usize,
    has_colour: bool,
) -> Line<'static> {
    let capacity_bytes = capacity_bytes.max(parts.total()).max(peak_bytes).max(1);
    let cells = |bytes: u64| (bytes as f64 / capacity_bytes as f64 * width as f64).round() as usize;
    let (mut spans, mut sum_bytes, mut filled) = (Vec::new(), 0, 0);
    for (part, bytes) in parts.0.into_iter().enumerate() {
        sum_bytes += bytes;
        // Anything at all shows.
        let end = cells(sum_bytes).max(usize::from(part == 2 && sum_bytes > 0)).clamp(filled, width);
        spans.push(shade(part, end - filled, has_colour));
        filled = end;
    }
    let peak_cell = cells(peak_bytes);
    spans.push(Span::raw(
        (filled..width).map(|cell| if cell + 1 == peak_cell { '|' } else { '·' }).collect::<String>(),
    ));
    Line::from(spans)
}

/// The latest values, against `full_scale`, or their own highest if that is more.
pub fn sparkline(history: Option<&VecDeque<u64>>, full_scale: u64, width: usize) -> String {
    let shown: Vec<u64> = history.into_iter().flatten().rev().take(width).copied().collect();
    let full_scale = shown.iter().copied().fold(full_scale, u64::max);
    format!("{:>width$}", shown.into_iter().rev().map(|value| spark(value, full_scale)).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_in_proportion_and_marks_the_peak() {
        assert_eq!(stacked(Parts([30, 20, 10]), 90, 100, 10, false).to_string(), "███▒▒░··|·");
        assert_eq!(stacked(Parts([0, 0, 1]), 1, 1000, 4, false).to_string(), "░···");
    }
}
