use crate::report::schema::Report;

pub fn optimum(_: &Report) {}

pub fn transformers(_: &Report) {}
