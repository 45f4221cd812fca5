//! A heap profile in pprof's format, with the few messages of its `profile.proto` that this takes.

use std::{collections::HashMap, hash::Hash, io::Write};

use flate2::{Compression, write::GzEncoder};
use prost::Message;

use super::{printable, profile::Profile};
use crate::{model::units::nanoseconds, report::schema::Report};

/// Text is given by its position in `strings`.
#[derive(Message)]
struct Encoded {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    unix_ns: u64,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

/// It has no system name, or pprof would take `<module>` for a C++ template and shorten it.
#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

/// Numbers distinct values from one, since pprof keeps zero for none.
#[derive(Default)]
struct Table<T> {
    values: Vec<T>,
    ids: HashMap<T, u64>,
}

impl<T: Clone + Eq + Hash> Table<T> {
    fn id(&mut self, value: T) -> u64 {
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() as u64
        })
    }
}

pub fn render(report: &Report) -> Vec<u8> {
    let profile = Profile::of(report);
    let (mut strings, mut functions, mut locations) = (Table::default(), Table::default(), Table::default());
    let mut string = |text: &str| if text.is_empty() { 0 } else { strings.id(printable(text)) };
    let mut samples = Vec::new();
    for (frames, bytes) in &profile.stacks {
        let ids = frames.iter().rev().map(|frame| {
            let function = functions.id((string(&frame.function), string(&frame.file)));
            locations.id((function, frame.line.unwrap_or(0)))
        });
        samples.push(Sample { locations: ids.collect(), values: vec![*bytes] });
    }
    let location = |(id, (function, line))| Location { id, lines: vec![Line { function, line }] };
    let function = |(id, (name, file))| Function { id, name, file };
    let encoded = Encoded {
        sample_types: vec![ValueType { name: string("inuse_space"), unit: string("bytes") }],
        comments: vec![string(&profile.root)],
        samples,
        locations: (1..).zip(locations.values).map(location).collect(),
        functions: (1..).zip(functions.values).map(function).collect(),
        strings: [String::new()].into_iter().chain(strings.values).collect(),
        unix_ns: nanoseconds(report.unix_seconds + profile.at_seconds.unwrap_or(0.0)),
    };
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(&encoded.encode_to_vec()).and_then(|()| gzip.finish()).expect("a vector takes any write")
}
