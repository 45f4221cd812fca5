//! A file's functions by address. Their names, which are most of a table, stay in the file.

use std::{fs::File, os::unix::fs::FileExt};

use crate::capture::discover::elf::{FileRange, MAX_NAME_BYTES, read_symbols};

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
    pub fn read(file: &File, symbols: FileRange, names: FileRange, max_count: usize) -> Self {
        let mut sorted = Vec::new();
        let _ = read_symbols(file, symbols, max_count as u64, |name_offset, symbol| {
            if let (true, Ok(bytes @ 1..)) = (symbol.is_function, symbol.bytes.try_into()) {
                sorted.push(Function { address: symbol.address, bytes, name_offset });
            }
            Ok(())
        });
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
