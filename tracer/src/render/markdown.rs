//! The summary for a pull request or a CI job's page.

use super::{
    document::{Block, Table},
    printable,
};

pub fn render(blocks: &[Block]) -> String {
    let render_block = |block: &Block| match block {
        Block::Title(title) => format!("## gputrace: {}", escape(title)),
        Block::Heading(heading) => format!("### {}", escape(heading)),
        Block::Paragraph(paragraph) => escape(paragraph),
        Block::List(items) => lines(items.iter().map(|item| format!("- {}", escape(item)))),
        Block::Table(table) => lay_out(table),
        Block::Headlines(headlines) => lines(headlines.iter().map(|headline| {
            let detail = headline.detail.as_ref().map(|detail| format!("\n  - {}", escape(detail)));
            format!("- **{}**: {}{}", headline.label, escape(&headline.value), detail.unwrap_or_default())
        })),
    };
    blocks.iter().map(render_block).collect::<Vec<_>>().join("\n\n") + "\n"
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}

fn lay_out(table: &Table) -> String {
    let row = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let titles = table.columns.iter().map(|column| escape(column.title)).collect();
    let rule = table
        .columns
        .iter()
        .map(|column| if column.is_numeric { "---:" } else { "---" }.to_owned())
        .collect();
    let body = table.rows.iter().map(|cells| cells.iter().map(|cell| escape(cell)).collect());
    lines([titles, rule].into_iter().chain(body).map(row))
}

/// Keeps text from becoming markup, a link, a mention or a formula.
fn escape(text: &str) -> String {
    let characters: Vec<char> = printable(text).chars().collect();
    let mut escaped = String::new();
    for (at, &character) in characters.iter().enumerate() {
        let is_word = |at: Option<usize>| {
            at.and_then(|at| characters.get(at)).is_some_and(|near| near.is_alphanumeric())
        };
        let is_markup = match character {
            // Inside a word, as in every metric's name, an underscore marks nothing.
            '_' => !(is_word(at.checked_sub(1)) && is_word(Some(at + 1))),
            '-' | '+' | '=' => at == 0 && characters.len() > 1,
            ':' => characters.get(at + 1).is_some_and(|next| !next.is_whitespace()),
            '.' => characters[..at].ends_with(&['w'; 3]),
            _ => "\\`*[]<>|#&~$@!".contains(character),
        };
        escaped.extend(is_markup.then_some('\\').into_iter().chain([character]));
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_stays_text_and_names_stay_readable() {
        assert_eq!(
            escape("<b>|[a](http://b) _c_ gpu_process\n"),
            r"\<b\>\|\[a\](http\://b) \_c\_ gpu_process\\n"
        );
    }
}
