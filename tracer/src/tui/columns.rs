//! Fits a table's columns to the window. One that does not fit goes whole, so no number is cut short.

use ratatui::{
    layout::Constraint,
    style::Modifier,
    text::Line,
    widgets::{Cell, Row, Table},
};

use crate::render::printable;

const NAME_WIDTHS: (u16, u16) = (14, 40);
const BAR_WIDTHS: (u16, u16) = (10, 60);

#[derive(Clone, Copy, PartialEq)]
pub enum Width {
    Fixed(u16),
    Name,
    Bar,
}

/// Each column's width, and 0 for one that is left out.
pub struct Columns<const N: usize>(pub [u16; N]);

impl<const N: usize> Columns<N> {
    /// `dispensable` lists columns in the order in which they go. The name and the bar share what is left.
    pub fn fit(room: u16, wanted: [Width; N], dispensable: &[usize]) -> Self {
        let mut widths = wanted.map(|width| match width {
            Width::Fixed(cells) => cells,
            Width::Name => NAME_WIDTHS.0,
            Width::Bar => BAR_WIDTHS.0,
        });
        let taken = |widths: &[u16]| {
            widths.iter().filter(|&&cells| cells > 0).map(|cells| cells + 1).sum::<u16>().saturating_sub(1)
        };
        for &column in dispensable {
            if taken(&widths) > room {
                widths[column] = 0;
            }
        }
        let growing =
            [(Width::Name, NAME_WIDTHS.1), (Width::Bar, BAR_WIDTHS.1), (Width::Name, NAME_WIDTHS.1)];
        for (kind, most) in growing.into_iter().cycle().take(growing.len() * usize::from(BAR_WIDTHS.1)) {
            if let Some(column) = wanted.iter().position(|&width| width == kind)
                && (1..most).contains(&widths[column])
                && taken(&widths) < room
            {
                widths[column] += 1;
            }
        }
        Self(widths)
    }

    pub fn table<'a>(
        &self,
        header: [Cell<'a>; N],
        rows: impl IntoIterator<Item = [Cell<'a>; N]>,
    ) -> Table<'a> {
        let row = |cells: [Cell<'a>; N]| {
            Row::new(cells.into_iter().zip(self.0).filter(|(_, width)| *width > 0).map(|(cell, _)| cell))
        };
        let widths = self.0.into_iter().filter(|&width| width > 0).map(Constraint::Length);
        Table::new(rows.into_iter().map(row), widths).header(row(header).style(Modifier::BOLD))
    }
}

pub fn number(text: impl Into<String>) -> Cell<'static> {
    Cell::from(Line::from(text.into()).right_aligned())
}

pub fn text(text: &str) -> Cell<'static> {
    Cell::from(printable(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_go_in_order_and_the_rest_fill_the_room() {
        let fit = |room| Columns::fit(room, [Width::Name, Width::Bar, Width::Fixed(9)], &[1, 2]).0;
        assert_eq!([fit(200), fit(38), fit(34), fit(20)], [[40, 60, 9], [16, 11, 9], [24, 0, 9], [20, 0, 0]]);
    }
}
