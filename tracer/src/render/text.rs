//! The summary for a terminal or a log.

use comfy_table::{CellAlignment, presets::NOTHING};

use super::{
    document::{Block, Table},
    printable,
};

const WIDTH: usize = 100;

pub fn render(blocks: &[Block]) -> String {
    let mut lines: Vec<String> = Vec::new();
    let mut follows_heading = true;
    for block in blocks {
        if !follows_heading {
            lines.push(String::new());
        }
        follows_heading = matches!(block, Block::Heading(_));
        match block {
            Block::Title(title) => lines.push(format!("gputrace: {}", printable(title))),
            Block::Heading(heading) => lines.push(printable(heading)),
            Block::Paragraph(paragraph) => lines.push(wrap(paragraph, "", "")),
            Block::List(items) => lines.extend(items.iter().map(|item| wrap(item, "  - ", "    "))),
            Block::Table(table) => lines.extend(lay_out(table)),
            Block::Headlines(headlines) => {
                let width = headlines.iter().map(|headline| headline.label.len()).max().unwrap_or(0) + 2;
                for headline in headlines {
                    lines.push(wrap(
                        &headline.value,
                        &format!("{:width$}", headline.label),
                        &" ".repeat(width),
                    ));
                    lines.extend(headline.detail.iter().map(|detail| wrap(detail, "  ", "  ")));
                }
            }
        }
    }
    lines.join("\n") + "\n"
}

fn wrap(text: &str, first_indent: &str, indent: &str) -> String {
    let options = textwrap::Options::new(WIDTH).initial_indent(first_indent).subsequent_indent(indent);
    textwrap::fill(
        &printable(text),
        options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation),
    )
}

fn lay_out(table: &Table) -> Vec<String> {
    let mut grid = comfy_table::Table::new();
    grid.load_style(NOTHING).set_header(table.columns.iter().map(|column| column.title));
    grid.add_rows(table.rows.iter().map(|row| row.iter().map(|cell| printable(cell))));
    for (laid_out, column) in grid.column_iter_mut().zip(&table.columns) {
        laid_out.set_padding((2, 0));
        laid_out.set_cell_alignment(if column.is_numeric {
            CellAlignment::Right
        } else {
            CellAlignment::Left
        });
    }
    grid.lines().map(|line| line.trim_end().to_owned()).collect()
}
