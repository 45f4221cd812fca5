//! What the summary says, apart from how it looks. Any string in it may hold a job's own text.

pub enum Block {
    Title(String),
    Heading(String),
    /// The answers that come first: a label and its value, and perhaps a line of detail.
    Headlines(Vec<Headline>),
    Paragraph(String),
    List(Vec<String>),
    Table(Table),
}

pub struct Headline {
    pub label: &'static str,
    pub value: String,
    pub detail: Option<String>,
}

pub struct Table {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<String>>,
}

pub struct Column {
    pub title: &'static str,
    pub is_numeric: bool,
}

impl Column {
    pub fn text(title: &'static str) -> Self {
        Self { title, is_numeric: false }
    }

    pub fn number(title: &'static str) -> Self {
        Self { title, is_numeric: true }
    }
}

/// Nothing at all if there are no rows.
pub fn section(
    heading: &str,
    columns: Vec<Column>,
    mut rows: Vec<Vec<String>>,
    most_rows: usize,
) -> Vec<Block> {
    let heading = match rows.len() {
        0 => return Vec::new(),
        count if count > most_rows => {
            format!("{heading} ({most_rows} of {count}; a .json output has them all)")
        }
        _ => heading.to_owned(),
    };
    rows.truncate(most_rows);
    vec![Block::Heading(heading), Block::Table(Table { columns, rows })]
}

/// Nothing at all if there are no items.
pub fn listing(heading: &str, items: impl IntoIterator<Item = String>) -> Vec<Block> {
    let items = Vec::from_iter(items);
    if items.is_empty() { Vec::new() } else { vec![Block::Heading(heading.to_owned()), Block::List(items)] }
}
