//! Walks made-up stacks through copies of the C library, whole and damaged.

use std::{
    fs::{self, File},
    mem::offset_of,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

use object::{Object, ObjectSection};
use tempfile::NamedTempFile;
use tracer_common::native::{CHUNK_BYTES, CHUNKS};

use super::*;
use crate::{capture::discover::mapping::MappedFile, fuzz};

/// No process has it.
const PID: Pid = 1 << 30;
const STACK: u64 = 0x10_0000;

fn function_address() -> u64 {
    libc::getpid as *const () as u64
}

/// A copy of this process's C library, as if another process had it at the same address.
fn library() -> (NamedTempFile, Mapping) {
    let mappings = Mapping::all_of(std::process::id());
    let own = mappings.into_iter().find(|it| (it.start..it.end).contains(&function_address())).unwrap();
    let copy = NamedTempFile::new().unwrap();
    fs::copy(&own.file.path, &copy).unwrap();
    let file = MappedFile {
        device: (0, 0),
        inode: copy.as_file().metadata().unwrap().ino(),
        path: copy.path().into(),
    };
    (copy, Mapping { pid: PID, file, ..own })
}

/// A thread that is entering `getpid`, with `words` over and over on its stack and in its registers.
fn record(words: &[u64], copied: u64) -> Vec<u8> {
    let mut record: Vec<_> = words.iter().copied().cycle().take(size_of::<NativeStack>() / 8).collect();
    let registers = offset_of!(NativeStack, registers) / 8;
    let (_, stack_word) =
        HOST.register_words.iter().find(|(number, _)| *number == HOST.stack_pointer).unwrap();
    record[registers + stack_word] = STACK;
    record[registers + HOST.instruction_word] = function_address();
    record[offset_of!(NativeStack, address) / 8] = STACK;
    record[offset_of!(NativeStack, copied) / 8] = copied;
    record.into_iter().flat_map(u64::to_ne_bytes).collect()
}

fn first_frame(unwinder: &mut Unwinder) -> Option<Frame> {
    unwinder.unwind(PID, &record(&[0], u64::MAX)).frames.into_iter().next()
}

fn given(mapping: &Mapping) -> Unwinder {
    let mut unwinder = Unwinder::default();
    unwinder.mapped(mapping.clone());
    unwinder
}

#[test]
fn a_file_is_named_after_its_deletion_and_until_its_process_is_forgotten() {
    let (copy, mapping) = library();
    let mut unwinder = given(&mapping);
    drop(copy);
    unwinder.mapped(mapping.clone());
    let frame = first_frame(&mut unwinder).unwrap();
    assert!(frame.function.ends_with("getpid"), "{frame:?}");
    assert_eq!(Path::new(&frame.file), mapping.file.path);
    unwinder.forget(PID);
    assert_eq!(unwinder.unwind(PID, &record(&[0], u64::MAX)), Stack { frames: Vec::new(), is_cut: true });
}

#[test]
fn a_file_that_was_rewritten_since_it_was_mapped_names_nothing() {
    let (copy, mapping) = library();
    let mut unwinder = given(&mapping);
    copy.as_file().set_len(copy.as_file().metadata().unwrap().len() + 1).unwrap();
    let offset = function_address() - mapping.start + mapping.offset;
    assert_eq!(first_frame(&mut unwinder).unwrap().function, format!("{offset:#x}"));
}

#[test]
fn a_mapping_replaces_one_that_it_overlaps_unless_it_is_a_part_of_it() {
    let ((_copy, mapping), (_other_copy, other)) = (library(), library());
    let mut unwinder = given(&mapping);
    unwinder.mapped(Mapping { end: mapping.start + 4096, ..mapping });
    assert!(first_frame(&mut unwinder).is_some());
    unwinder.mapped(Mapping { end: other.start + 4096, ..other });
    assert_eq!(first_frame(&mut unwinder), None);
}

#[test]
fn only_words_that_were_copied_are_read() {
    let copy = NativeStack::read_from_bytes(&record(&[7], !0b10)).unwrap();
    let (chunk, end) = (CHUNK_BYTES as u64, (CHUNK_BYTES * CHUNKS) as u64);
    let words = [0, chunk - 4, chunk, 2 * chunk, end - 8, end].map(|offset| copy.word(STACK + offset));
    assert_eq!(words, [Some(7), None, None, Some(7), Some(7), None]);
    assert_eq!(copy.word(STACK - 8), None);
}

/// The offset and length of each part of a file that a walk reads.
fn parts_read(file: &Path) -> Vec<(u64, u64)> {
    let bytes = fs::read(file).unwrap();
    let elf = object::read::elf::ElfFile64::<object::NativeEndian>::parse(&*bytes).unwrap();
    let section = |name| elf.section_by_name(name).unwrap().file_range().unwrap();
    let headers = [(0, 1024), (bytes.len() as u64 - 4096, 4096)];
    [".eh_frame_hdr", ".eh_frame", ".dynsym", ".dynstr"].map(section).into_iter().chain(headers).collect()
}

#[test]
fn fuzz_files_and_stacks() {
    fuzz::run(100, |dice| {
        let (copy, mapping) = library();
        let file: &File = copy.as_file();
        let (offset, len) = dice.pick(&parts_read(copy.path()));
        let mut bytes = vec![0; len as usize];
        file.read_exact_at(&mut bytes, offset).unwrap();
        bytes.chunks_mut(dice.pick(&[32, 256, 1024])).for_each(|chunk| dice.damage(chunk));
        file.write_all_at(&bytes, offset).unwrap();
        if dice.below(5) == 0 {
            file.set_len(dice.below(file.metadata().unwrap().len())).unwrap();
        }

        // Mostly addresses in the code and the stack, so that walks go on for a while.
        let words: Vec<_> = (0..=dice.below(200))
            .map(|_| match dice.below(8) {
                0 => dice.extreme(),
                1 => STACK + dice.below(2048) * 8,
                _ => mapping.start + dice.below(mapping.end - mapping.start),
            })
            .collect();
        let stack = given(&mapping).unwind(PID, &record(&words, u64::MAX));
        assert!((1..=MAX_FRAMES).contains(&stack.frames.len()));
        for frame in &stack.frames {
            assert_eq!(Path::new(&frame.file), copy.path());
            assert!((1..300).contains(&frame.function.len()));
        }
        stack.frames.len() > 2
    });
}
