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
