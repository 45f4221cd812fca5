//! Reads symbols and code from an ELF file that belongs to someone else.
//!
//! The file is read, never mapped, since its owner could truncate it under a mapping.

use std::{cell::Cell, fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result, ensure};
use object::{
    NativeEndian, ReadCache,
    elf::{self, FileHeader64, Sym64},
    read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym},
};

use crate::capture::probes::site;

/// PyTorch's largest table has an eighth of these symbols, and a sixth of these names.
const MAX_SYMBOLS: u64 = 4 << 20;
const MAX_NAMES_BYTES: u64 = 512 << 20;
pub const MAX_NAME_BYTES: u64 = 4096;
const SYMBOL_BYTES: u64 = size_of::<Sym64<NativeEndian>>() as u64;
/// A table is read in pieces, since a sparse file of any length costs its owner nothing.
const SYMBOLS_PER_READ: u64 = 4096;
const NAME_BYTES_PER_READ: u64 = 16 << 20;
/// Linkers write four or five.
const MAX_SEGMENTS: usize = 256;
/// Past these, in one function or in a whole file, a probe goes on the first instruction without decoding.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;
const MAX_DECODED_BYTES: u64 = 1 << 20;
/// In one function.
const MAX_RETURNS: usize = 256;
const CUT_SHORT: &str = "it is shorter than its headers say";
const ENDIAN: NativeEndian = NativeEndian;
const MACHINE: u16 = if cfg!(target_arch = "x86_64") { elf::EM_X86_64 } else { elf::EM_AARCH64 };

#[derive(Clone, Copy, Debug)]
pub enum Table {
    Exported = elf::SHT_DYNSYM as isize,
    /// Absent from a stripped file.
    Internal = elf::SHT_SYMTAB as isize,
}

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// As linked: add the load bias for an address in a process.
    pub address: u64,
    pub bytes: u64,
    pub is_function: bool,
}

#[derive(Clone, Copy, Debug)]
struct Segment {
    address: u64,
    offset: u64,
    file_bytes: u64,
    is_code: bool,
}

/// A file's loadable segments.
#[derive(Clone, Debug, Default)]
pub struct Segments(Vec<Segment>);

impl Segments {
    /// How far the file was moved when the code at `offset` was mapped at `start`.
    pub fn load_bias(&self, start: u64, offset: u64) -> Option<u64> {
        let page_mask = rustix::param::page_size() as u64 - 1;
        let holds = |segment: &&Segment| {
            segment.is_code
                && (segment.offset & !page_mask..segment.offset.saturating_add(segment.file_bytes))
                    .contains(&offset)
        };
        let segment = self.0.iter().find(holds)?;
        Some(start.wrapping_sub(offset).wrapping_add(segment.offset).wrapping_sub(segment.address))
    }

    /// The linked address of the code at a file offset.
    pub fn code_address(&self, offset: u64) -> Option<u64> {
        self.0.iter().filter(|segment| segment.is_code).find_map(|segment| {
            let within = offset.checked_sub(segment.offset).filter(|&within| within < segment.file_bytes)?;
            segment.address.checked_add(within)
        })
    }

    pub fn file_offset(&self, address: u64, must_be_code: bool) -> Option<u64> {
        self.0.iter().filter(|segment| segment.is_code || !must_be_code).find_map(|segment| {
            let within =
                address.checked_sub(segment.address).filter(|&within| within < segment.file_bytes)?;
            segment.offset.checked_add(within)
        })
    }
}

/// An offset and a length.
pub type FileRange = (u64, u64);

/// Calls `visit` for each symbol that a table defines, among its first `max_count`, with the
/// offset of its name.
pub fn read_symbols(
    file: &File,
    (offset, len): FileRange,
    max_count: u64,
    mut visit: impl FnMut(u32, Symbol) -> Result<()>,
) -> Result<()> {
    let count = (len / SYMBOL_BYTES).min(max_count).min(MAX_SYMBOLS);
    let mut buffer = Vec::new();
    for first in (0..count).step_by(SYMBOLS_PER_READ as usize) {
        buffer.resize((SYMBOLS_PER_READ.min(count - first) * SYMBOL_BYTES) as usize, 0);
        file.read_exact_at(&mut buffer, offset.saturating_add(first * SYMBOL_BYTES)).context(CUT_SHORT)?;
        let symbols = object::pod::slice_from_all_bytes::<Sym64<NativeEndian>>(&buffer).unwrap_or_default();
        for symbol in symbols.iter().filter(|symbol| !symbol.is_undefined(ENDIAN)) {
            let (address, bytes) = (symbol.st_value(ENDIAN), symbol.st_size(ENDIAN));
            let is_function = symbol.st_type() == elf::STT_FUNC;
            visit(symbol.st_name(ENDIAN), Symbol { address, bytes, is_function })?;
        }
    }
    Ok(())
}

pub struct Elf<'a> {
    file: &'a File,
    file_bytes: u64,
    spare_decoded_bytes: Cell<u64>,
    pub segments: Segments,
    /// The linked address of `.eh_frame_hdr`.
    pub unwind_index: Option<u64>,
    /// Each symbol table's kind, and where it and its names lie.
    tables: Vec<(u32, FileRange, FileRange)>,
}

impl<'a> Elf<'a> {
    /// None for a file that is not a program or library of this machine.
    pub fn open(file: &'a File) -> Result<Option<Self>> {
        let data = &ReadCache::new(file);
        let Ok(header) = FileHeader64::<NativeEndian>::parse(data) else { return Ok(None) };
        if header.endian().is_err() || header.e_machine(ENDIAN) != MACHINE {
            return Ok(None);
        }
        // Larger counts are kept elsewhere in the file, and could ask for any amount of memory.
        let has_plain_counts = header.e_phnum(ENDIAN) != elf::PN_XNUM
            && (header.e_shnum(ENDIAN) != 0 || header.e_shoff(ENDIAN) == 0);
        ensure!(has_plain_counts, "it has too many sections");
        let program_headers = header.program_headers(ENDIAN, data)?;
        let of_kind = |kind| program_headers.iter().filter(move |segment| segment.p_type(ENDIAN) == kind);
        let unwind_index = of_kind(elf::PT_GNU_EH_FRAME).next().map(|segment| segment.p_vaddr(ENDIAN));
        ensure!(of_kind(elf::PT_LOAD).count() <= MAX_SEGMENTS, "it has too many segments");
        let segments = of_kind(elf::PT_LOAD).map(|segment| Segment {
            address: segment.p_vaddr(ENDIAN),
            offset: segment.p_offset(ENDIAN),
            file_bytes: segment.p_filesz(ENDIAN),
            is_code: segment.p_flags(ENDIAN) & elf::PF_X != 0,
        });
        let sections = header.section_headers(ENDIAN, data)?;
        let tables = sections
            .iter()
            .filter(|section| [elf::SHT_DYNSYM, elf::SHT_SYMTAB].contains(&section.sh_type(ENDIAN)))
            .filter_map(|section| {
                let names = sections.get(section.sh_link(ENDIAN) as usize)?;
                Some((section.sh_type(ENDIAN), section.file_range(ENDIAN)?, names.file_range(ENDIAN)?))
            });
        Ok(Some(Self {
            file,
            file_bytes: file.metadata()?.len(),
            spare_decoded_bytes: MAX_DECODED_BYTES.into(),
            segments: Segments(segments.collect()),
            unwind_index,
            tables: tables.collect(),
        }))
    }

    /// The offset and length of a table's symbols, and of its names.
    pub fn table_ranges(&self, table: Table) -> Option<(FileRange, FileRange)> {
        self.tables
            .iter()
            .find(|(kind, ..)| *kind == table as u32)
            .map(|&(_, symbols, names)| (symbols, names))
    }

    /// Calls `visit` for each symbol that the file itself defines, until it gives an error.
    pub fn symbols(&self, table: Table, mut visit: impl FnMut(Name<'_>, Symbol) -> Result<()>) -> Result<()> {
        let Some((symbols, (names_offset, names_bytes))) = self.table_ranges(table) else { return Ok(()) };
        ensure!(
            symbols.1 <= MAX_SYMBOLS * SYMBOL_BYTES && names_bytes <= MAX_NAMES_BYTES,
            "its symbol table is past the limit of {MAX_SYMBOLS} symbols or {MAX_NAMES_BYTES} bytes of names"
        );
        for start in (0..names_bytes).step_by(NAME_BYTES_PER_READ as usize) {
            let len = (names_bytes - start).min(NAME_BYTES_PER_READ + MAX_NAME_BYTES);
            let names = self.read((names_offset.saturating_add(start), len))?;
            read_symbols(self.file, symbols, MAX_SYMBOLS, |name_offset, symbol| {
                let within = u64::from(name_offset).checked_sub(start).filter(|&at| at < NAME_BYTES_PER_READ);
                within
                    .and_then(|at| names.get(at as usize..))
                    .map_or(Ok(()), |name| visit(Name(name), symbol))
            })?;
        }
        Ok(())
    }

    /// The file offset at which to probe a function.
    pub fn probe_site(&self, symbol: Symbol) -> Option<u64> {
        let (offset, code) = self.function(symbol)?;
        Some(offset + site::offset_in(&code))
    }

    /// The file offsets of a function's return instructions.
    pub fn return_sites(&self, symbol: Symbol) -> Option<Vec<u64>> {
        let (offset, code) = self.function(symbol)?;
        let returns: Vec<_> = site::returns_in(&code).into_iter().map(|within| offset + within).collect();
        (1..=MAX_RETURNS).contains(&returns.len()).then_some(returns)
    }

    /// Its file offset, and its code unless there is too much to decode.
    fn function(&self, symbol: Symbol) -> Option<(u64, Vec<u8>)> {
        let offset = self.segments.file_offset(symbol.address, true);
        let offset = offset.filter(|&offset| symbol.is_function && offset < self.file_bytes)?;
        if symbol.bytes > MAX_FUNCTION_BYTES.min(self.spare_decoded_bytes.get()) {
            return Some((offset, Vec::new()));
        }
        self.spare_decoded_bytes.update(|bytes| bytes - symbol.bytes);
        Some((offset, self.read((offset, symbol.bytes)).ok()?))
    }

    /// An unexported function from the same source file as `neighbour`. Only the names of nearby
    /// functions are read, since PyTorch's run to 80 MB.
    pub fn function_near(&self, neighbour: Symbol, prefix: &str) -> Option<Symbol> {
        const NEARBY_BYTES: u64 = 64 << 10;
        const MAX_NEARBY: usize = 4096;
        let (symbols, (names_offset, _)) = self.table_ranges(Table::Internal)?;
        let mut nearby = Vec::new();
        let note = |name_offset, symbol: Symbol| {
            if symbol.address.abs_diff(neighbour.address) < NEARBY_BYTES && nearby.len() < MAX_NEARBY {
                nearby.push((name_offset, symbol));
            }
            Ok(())
        };
        read_symbols(self.file, symbols, MAX_SYMBOLS, note).ok()?;
        nearby.into_iter().find_map(|(name_offset, symbol)| {
            let mut name = [0; 512];
            self.file.read_at(&mut name, names_offset.checked_add(name_offset.into())?).ok()?;
            Name(&name).is_function_from(prefix).then_some(symbol)
        })
    }

    /// The value that a constant has in the file.
    pub fn constant(&self, symbol: Symbol) -> Option<u64> {
        Some(u64::from_ne_bytes(self.initial_value(symbol, 8)?.try_into().ok()?))
    }

    /// The first bytes of a variable, before the program has run.
    pub fn initial_value(&self, symbol: Symbol, bytes: u64) -> Option<Vec<u8>> {
        self.read((self.segments.file_offset(symbol.address, false)?, bytes)).ok()
    }

    fn read(&self, (offset, len): FileRange) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, offset).context(CUT_SHORT)?;
        Ok(bytes)
    }
}

/// A symbol's name, followed by a zero and more of the table. That spares finding the end of each.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a [u8]);

impl Name<'_> {
    pub fn is(self, name: &str) -> bool {
        self.0.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
    }

    pub fn starts_with(self, prefix: &str) -> bool {
        self.0.starts_with(prefix.as_bytes())
    }

    /// Whether this is a whole function with the prefix, and not a piece that the compiler split off.
    pub fn is_function_from(self, prefix: &str) -> bool {
        let mut bytes = self.0.iter().take(MAX_NAME_BYTES as usize);
        self.starts_with(prefix) && bytes.find(|&&byte| byte == 0 || byte == b'.') == Some(&0)
    }
}
