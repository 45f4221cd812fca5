//! An open program or library, which is read only as far as stacks lead into it.

use std::{
    fs::File,
    os::unix::fs::{FileExt, MetadataExt},
    sync::OnceLock,
};

use super::{demangle::function_name, eh_frame, machine::HOST, rule::Rule, symbols::Functions};
use crate::capture::discover::elf::{Elf, FileRange, Segments, Table};

/// What a file says of one address in its code.
#[derive(Default)]
pub struct Site {
    pub function: Option<String>,
    pub rule: Option<Rule>,
}

pub struct Binary {
    /// Never reused within a run.
    pub id: u64,
    file: File,
    stamp: Option<Stamp>,
    headers: OnceLock<Option<Headers>>,
    /// One for each of [`TABLES`].
    functions: [OnceLock<Functions>; 2],
}

/// A file's length and the time of its last write.
type Stamp = (u64, i64, i64);

const TABLES: [Table; 2] = [Table::Internal, Table::Exported];

struct Headers {
    segments: Segments,
    unwind_index: Option<u64>,
    tables: [Option<(FileRange, FileRange)>; 2],
}

impl Binary {
    pub fn new(id: u64, file: File) -> Self {
        Self { id, stamp: stamp(&file), file, headers: OnceLock::new(), functions: Default::default() }
    }

    /// A file that was rewritten in place no longer describes the code that was mapped from it.
    pub fn is_unchanged(&self) -> bool {
        stamp(&self.file) == self.stamp
    }

    pub fn function_count(&self) -> usize {
        self.functions.iter().filter_map(OnceLock::get).map(Functions::count).sum()
    }

    /// `spare_functions` says how many more may be kept in memory.
    pub fn site(&self, offset: u64, spare_functions: impl Fn() -> usize) -> Option<Site> {
        let headers = self.headers.get_or_init(|| self.read_headers()).as_ref()?;
        let address = headers.segments.code_address(offset)?;
        let symbol = self.functions.iter().zip(headers.tables).find_map(|(functions, ranges)| {
            let (symbols, names) = ranges?;
            let read = || Functions::read(&self.file, symbols, names, spare_functions());
            functions.get_or_init(read).name_at(&self.file, address)
        });
        let read = |address, bytes: &mut [u8]| {
            self.file.read_exact_at(bytes, headers.segments.file_offset(address, false)?).ok()
        };
        let description = headers.unwind_index.and_then(|index| eh_frame::find(index, address, read));
        self.is_unchanged().then(|| Site {
            function: symbol.as_deref().map(function_name),
            rule: description.and_then(|description| Rule::parse(HOST, &description, address)),
        })
    }

    fn read_headers(&self) -> Option<Headers> {
        let elf = Elf::open(&self.file).ok()??;
        let tables = TABLES.map(|table| elf.table_ranges(table));
        Some(Headers { tables, unwind_index: elf.unwind_index, segments: elf.segments })
    }
}

fn stamp(file: &File) -> Option<Stamp> {
    file.metadata().ok().map(|found| (found.size(), found.mtime(), found.mtime_nsec()))
}
