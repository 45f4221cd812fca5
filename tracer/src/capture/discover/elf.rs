//! Reads symbols and code from an ELF file that belongs to someone else.
//!
//! The file is read, never mapped, since its owner could truncate it under a mapping.

use std::{fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result, ensure};
use object::{
    NativeEndian, ReadCache,
    elf::{self, FileHeader64, Sym64},
    read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym},
};

/// The largest real table, PyTorch's own, is under a tenth of this.
const MAX_TABLE_BYTES: u64 = 512 << 20;
/// A function longer than this is probed at its first instruction, without decoding.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;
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

impl Symbol {
    fn of(symbol: &Sym64<NativeEndian>) -> Self {
        Self {
            address: symbol.st_value(ENDIAN),
            bytes: symbol.st_size(ENDIAN),
            is_function: symbol.st_type() == elf::STT_FUNC,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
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

pub struct Elf<'a> {
    file: &'a File,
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

    /// Calls `visit` for each symbol that the file itself defines. A name may run on past its
    /// end, to the end of the table: that spares finding the end of every long name.
    pub fn symbols(&self, table: Table, mut visit: impl FnMut(Name<'_>, Symbol)) -> Result<()> {
        let Some((symbols, names)) = self.table_ranges(table) else { return Ok(()) };
        let (symbols, names) = (self.read(symbols)?, self.read(names)?);
        let symbols = object::pod::slice_from_all_bytes::<Sym64<NativeEndian>>(&symbols)
            .ok()
            .context("its symbol table is cut short")?;
        for symbol in symbols.iter().filter(|symbol| !symbol.is_undefined(ENDIAN)) {
            let found = Symbol::of(symbol);
            visit(Name(names.get(symbol.st_name(ENDIAN) as usize..).unwrap_or_default()), found);
        }
        Ok(())
    }

    /// The file offset at which to probe a function.
    pub fn probe_site(&self, symbol: Symbol) -> Option<u64> {
        let offset = self.segments.file_offset(symbol.address, true).filter(|_| symbol.is_function)?;
        let code = if symbol.bytes <= MAX_FUNCTION_BYTES {
            self.read((offset, symbol.bytes)).ok()?
        } else {
            Vec::new()
        };
        Some(offset + crate::capture::probes::site::offset_in(&code))
    }

    /// The file offsets of a function's return instructions.
    pub fn return_sites(&self, symbol: Symbol) -> Option<Vec<u64>> {
        let offset =
            self.segments.file_offset(symbol.address, true).filter(|_| symbol.bytes <= MAX_FUNCTION_BYTES)?;
        let returns = crate::capture::probes::site::returns_in(&self.read((offset, symbol.bytes)).ok()?);
        (!returns.is_empty()).then(|| returns.into_iter().map(|within| offset + within).collect())
    }

    /// An unexported function from the same source file as `neighbour`. Only the names of nearby
    /// functions are read, since PyTorch's run to 80 MB.
    pub fn function_near(&self, neighbour: Symbol, prefix: &str) -> Option<Symbol> {
        const NEARBY_BYTES: u64 = 64 << 10;
        let &(_, symbols, (names_offset, _)) =
            self.tables.iter().find(|(kind, ..)| *kind == elf::SHT_SYMTAB)?;
        let symbols = self.read(symbols).ok()?;
        let symbols = object::pod::slice_from_all_bytes::<Sym64<NativeEndian>>(&symbols).ok()?;
        let nearby = symbols
            .iter()
            .filter(|symbol| symbol.st_value(ENDIAN).abs_diff(neighbour.address) < NEARBY_BYTES);
        nearby.take(4096).find_map(|symbol| {
            let mut name = [0; 512];
            self.file.read_at(&mut name, names_offset.checked_add(symbol.st_name(ENDIAN).into())?).ok()?;
            Name(&name).is_function_from(prefix).then(|| Symbol::of(symbol))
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

    fn read(&self, (offset, len): (u64, u64)) -> Result<Vec<u8>> {
        ensure!(len <= MAX_TABLE_BYTES, "it has a table of {len} bytes, past the limit of {MAX_TABLE_BYTES}");
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, offset).context("it is shorter than its headers say")?;
        Ok(bytes)
    }
}

/// A symbol's name, followed by a zero and the rest of the table.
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
        self.starts_with(prefix) && self.0.iter().find(|&&byte| byte == 0 || byte == b'.') == Some(&0)
    }
}
