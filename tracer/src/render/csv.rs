use crate::report::schema::Report;

pub fn render(_: &Report) -> Vec<u8> {
    Vec::new()
}
