use crate::{model::units::Unit, report::schema::Report};

pub fn render(_: &Report, _: Unit) -> String {
    String::new()
}
