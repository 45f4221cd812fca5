//! Turns text and the summary's blocks into HTML. Every string of a job's passes through `escape`.

use crate::render::{
    document::{Block, Headline, Table},
    printable,
};

pub fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A box around some HTML, or nothing if there is none.
pub fn card(class: &str, html: &str) -> String {
    if html.is_empty() { String::new() } else { format!("<section class=\"{class}\">{html}</section>\n") }
}

pub fn blocks(blocks: impl IntoIterator<Item = Block>) -> String {
    blocks.into_iter().map(block).collect()
}

fn block(block: Block) -> String {
    match block {
        Block::Title(title) => tag("h1", &title),
        Block::Heading(heading) => tag("h2", &heading),
        Block::Paragraph(paragraph) => tag("p", &paragraph),
        Block::List(items) => {
            format!("<ul>{}</ul>", String::from_iter(items.iter().map(|item| tag("li", item))))
        }
        Block::Headlines(headlines) => {
            format!("<dl>{}</dl>", String::from_iter(headlines.iter().map(headline)))
        }
        Block::Table(contents) => table(&contents, &[]),
    }
}

pub fn tag(name: &str, text: &str) -> String {
    format!("<{name}>{}</{name}>", escape(text))
}

/// A value that starts with a size has that size in large type.
fn headline(headline: &Headline) -> String {
    let value = &headline.value;
    let size_end =
        value.match_indices(' ').nth(1).filter(|_| value.starts_with(|first: char| first.is_ascii_digit()));
    let (size, rest) = value.split_at(size_end.map_or(value.len(), |(position, _)| position));
    let detail =
        headline.detail.iter().map(|detail| format!("<dd class=\"dim hint\">{}</dd>", escape(detail)));
    format!(
        "<div>{}<dd>{}{}</dd>{}</div>",
        tag("dt", headline.label),
        tag("b", size),
        escape(rest),
        String::from_iter(detail)
    )
}

/// With `bar_shares`, each row ends in a bar of that share of the width.
pub fn table(table: &Table, bar_shares: &[f64]) -> String {
    let cell = |name: &str, is_numeric: bool, text: &str| {
        format!("<{name}{}>{}</{name}>", if is_numeric { " class=\"number\"" } else { "" }, escape(text))
    };
    let head: String =
        table.columns.iter().map(|column| cell("th", column.is_numeric, column.title)).collect();
    let rows = table.rows.iter().enumerate().map(|(position, row)| {
        let cells = row.iter().zip(&table.columns).map(|(text, column)| cell("td", column.is_numeric, text));
        let bar = bar_shares
            .get(position)
            .map(|share| format!("<td><div class=\"bar\" style=\"width:{:.1}%\"></div></td>", 100.0 * share));
        format!("<tr>{}</tr>\n", String::from_iter(cells.chain(bar)))
    });
    let class = if bar_shares.is_empty() { "scroll" } else { "scroll bars" };
    format!("<div class=\"{class}\"><table><tr>{head}</tr>\n{}</table></div>", String::from_iter(rows))
}

/// A job's text for a chart: printable, and short enough that thousands make a small page.
pub fn chart_label(text: &str) -> String {
    const MOST_BYTES: usize = 120;
    let text = printable(text);
    if text.len() <= MOST_BYTES {
        text
    } else {
        format!("{}…", &text[..text.floor_char_boundary(MOST_BYTES)])
    }
}
