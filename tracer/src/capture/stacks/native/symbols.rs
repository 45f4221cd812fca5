//! A file's functions by address. Their names, which are most of a table, stay in the file.

use std::{fs::File, os::unix::fs::FileExt};

use object::{
    NativeEndian,
    elf::{self, Sym64},
    read::elf::Sym,
};

use crate::capture::discover::elf::FileRange;

/// PyTorch's largest table has a quarter of this.
const MAX_SYMBOLS: u64 = 2 << 20;
const SYMBOL_BYTES: u64 = size_of::<Sym64<NativeEndian>>() as u64;
const SYMBOLS_PER_READ: u64 = 4096;
const MAX_NAME_BYTES: u64 = 4096;
const ENDIAN: NativeEndian = NativeEndian;

struct Function {
    address: u64,
    bytes: u32,
    name_offset: u32,
}

#[derive(Default)]
pub struct Functions {
    sorted: Vec<Function>,
    names: FileRange,
}

impl Functions {
    /// Of a table that is cut short, or longer than `max_count`, the start is kept.
    pub fn read(file: &File, (offset, len): FileRange, names: FileRange, max_count: usize) -> Self {
        let count = (len / SYMBOL_BYTES).min(MAX_SYMBOLS).min(max_count as u64);
        let mut sorted = Vec::new();
        let mut buffer = Vec::new();
        for first in (0..count).step_by(SYMBOLS_PER_READ as usize) {
            buffer.resize((SYMBOLS_PER_READ.min(count - first) * SYMBOL_BYTES) as usize, 0);
            if file.read_exact_at(&mut buffer, offset.saturating_add(first * SYMBOL_BYTES)).is_err() {
                break;
            }
            let symbols =
                object::pod::slice_from_all_bytes::<Sym64<NativeEndian>>(&buffer).unwrap_or_default();
            let defined =
                symbols.iter().filter(|it| it.st_type() == elf::STT_FUNC && !it.is_undefined(ENDIAN));
            sorted.extend(defined.filter_map(|symbol| {
                Some(Function {
                    address: symbol.st_value(ENDIAN),
                    bytes: symbol.st_size(ENDIAN).try_into().ok().filter(|&bytes| bytes != 0)?,
                    name_offset: symbol.st_name(ENDIAN),
                })
            }));
        }
        // Of a function's several names the last is used, since exported ones come after local ones.
        sorted.sort_by_key(|function| function.address);
        sorted.shrink_to_fit();
        Self { sorted, names }
    }

    pub fn count(&self) -> usize {
        self.sorted.len()
    }

    /// The name, as it is in the file, of the function that holds a linked address.
    pub fn name_at(&self, file: &File, address: u64) -> Option<String> {
        let function = self.sorted[..self.sorted.partition_point(|it| it.address <= address)].last()?;
        if address - function.address >= function.bytes.into() {
            return None;
        }
        let ((offset, len), within) = (self.names, u64::from(function.name_offset));
        let mut bytes = vec![0; len.checked_sub(within)?.min(MAX_NAME_BYTES) as usize];
        file.read_exact_at(&mut bytes, offset.checked_add(within)?).ok()?;
        // An `@` starts a symbol's version.
        let name = bytes.split(|&byte| byte == 0 || byte == b'@').next().filter(|name| !name.is_empty())?;
        Some(String::from_utf8_lossy(name).into_owned())
    }
}
