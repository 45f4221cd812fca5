use crate::report::schema::Report;

pub fn render(_: &Report) -> String {
    String::new()
}
