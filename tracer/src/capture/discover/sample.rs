//! Makes up a library, for tests.

use std::{fs::File, io::Write};

use object::elf::{EM_AARCH64, EM_X86_64, PF_X, PT_LOAD, SHT_DYNSYM, SHT_STRTAB, SHT_SYMTAB, STT_FUNC};
use zerocopy::IntoBytes;

/// Linked at zero, so that an address is also an offset.
pub struct Sample {
    pub code: Vec<u8>,
    /// Where each one's name starts in `names`, and its offset and length in `code`.
    pub symbols: Vec<[u64; 3]>,
    pub names: Vec<u8>,
    pub segments: u16,
}

impl Sample {
    /// The file's header and four of sections come first.
    pub const CODE_OFFSET: u64 = 5 * 64;

    /// Each function is a copy of `code`.
    pub fn exporting(names: &[&str], code: &[u8]) -> Self {
        let mut sample =
            Self { code: code.repeat(names.len()), symbols: Vec::new(), names: vec![0], segments: 1 };
        for (position, name) in names.iter().enumerate() {
            sample.symbols.push([sample.names.len(), position * code.len(), code.len()].map(|it| it as u64));
            sample.names.extend(name.bytes().chain([0]));
        }
        sample
    }

    pub fn bytes(&self) -> Vec<u8> {
        let symbols = self.symbols.iter().map(|&[name, offset, len]| {
            let in_first_section = 1 << 48;
            [name | u64::from(STT_FUNC) << 32 | in_first_section, Self::CODE_OFFSET + offset, len]
        });
        let symbols: Vec<_> = symbols.collect();
        let mut body = Vec::new();
        let mut place = |bytes: &[u8]| {
            let offset = Self::CODE_OFFSET + body.len() as u64;
            body.extend(bytes);
            body.resize(body.len().next_multiple_of(8), 0);
            (offset, bytes.len() as u64)
        };
        let (_, code_bytes) = place(&self.code);
        let (names, symbols) = (place(&self.names), place(symbols.as_bytes()));
        let len = Self::CODE_OFFSET + code_bytes;
        let segment = [u64::from(PT_LOAD) | u64::from(PF_X) << 32, 0, 0, 0, len, len, 4096];
        let (segments_offset, _) = place(&segment.as_bytes().repeat(self.segments.into()));

        let machine = if cfg!(target_arch = "x86_64") { EM_X86_64 } else { EM_AARCH64 };
        let section = |kind: u32, (offset, len)| [u64::from(kind) << 32, 0, 0, offset, len, 1, 8, 24];
        let sections =
            [[0; 8], section(SHT_STRTAB, names), section(SHT_DYNSYM, symbols), section(SHT_SYMTAB, symbols)];
        [
            b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
            [3, machine, 1, 0].as_bytes(),
            [0, segments_offset, 64].as_bytes(),
            [0, 0, 64, 56, self.segments, 64, 4, 0].as_bytes(),
            sections.as_bytes(),
            &body,
        ]
        .concat()
    }
}

pub fn file(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}
