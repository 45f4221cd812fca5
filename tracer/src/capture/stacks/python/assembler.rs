//! Puts the kernel programs' records together into stacks of names and lines.

use rustc_hash::FxHashMap;
use tracer_common::{
    python::{self, LINE_TABLE_BYTES, OWNED_BY_GENERATOR, OWNED_BY_INTERPRETER, Part, Text},
    records::Header,
};
use zerocopy::{FromBytes, TryFromBytes};

use super::lines;
use crate::model::{
    Pid,
    stack::{Frame, Stack},
};

/// For a name or path that could not be read, as when its page was swapped out.
const UNREADABLE: &str = "<unreadable>";

/// It runs on the ring's reader, and reads no process.
#[derive(Default)]
pub struct Assembler {
    /// By id. Only that of the latest two generations is kept.
    code: FxHashMap<Pid, FxHashMap<u64, Code>>,
    generation: u64,
}

struct Code {
    generation: u64,
    minor_version: u64,
    instructions_address: u64,
    first_line: i32,
    first_traceable: i32,
    name: String,
    file: String,
    line_table: Option<Box<[u8]>>,
}

impl Assembler {
    /// Takes a record of kind `Python`. Returns a stack, with its key, when one is complete.
    pub fn accept(&mut self, pid: Pid, record: &[u8]) -> Option<(u64, Stack)> {
        match Part::try_read_from_prefix(record.get(size_of::<Header>()..)?).ok()?.0 {
            Part::Code => {
                let (code, line_table) = python::Code::read_from_prefix(record).ok()?;
                self.add_code(pid, &code, line_table);
            }
            Part::Stack => {
                let record = python::Stack::read_from_bytes(record).ok()?;
                return Some((record.key, self.stack(pid, &record.frames)));
            }
        }
        None
    }

    /// The process has exited or exec'd.
    pub fn forget(&mut self, pid: Pid) {
        self.code.remove(&pid);
    }

    fn add_code(&mut self, pid: Pid, record: &python::Code, line_table: &[u8]) {
        let generation = record.generation;
        if generation > self.generation {
            self.generation = generation;
            // A thread that is part-way through a stack may still rely on the one before.
            for code in self.code.values_mut() {
                code.retain(|_, code| code.generation >= generation - 1);
                code.shrink_to_fit();
            }
        }
        // A thread that was held up may send it again, under an earlier generation.
        let code = self.code.entry(pid).or_default().entry(record.id).or_insert_with(|| Code {
            generation,
            minor_version: record.minor_version,
            instructions_address: record.instructions_address,
            first_line: record.first_line,
            first_traceable: record.first_traceable,
            name: decode(&record.name).unwrap_or_else(|| UNREADABLE.into()),
            file: decode(&record.file).unwrap_or_else(|| UNREADABLE.into()),
            line_table: (record.line_table_status >= 0).then(|| line_table.into()),
        });
        code.generation = code.generation.max(generation);
    }

    fn stack(&self, pid: Pid, frames: &python::Frames) -> Stack {
        let mut stack = Stack { frames: Vec::new(), is_cut: frames.is_cut != 0 };
        let taken = frames.innermost_first.iter().take(frames.count as usize);
        for frame in taken.filter(|frame| frame.owner < OWNED_BY_INTERPRETER.into()) {
            let Some(code) = self.code.get(&pid).and_then(|code| code.get(&frame.code)) else {
                stack.is_cut = true;
                break;
            };
            stack.frames.extend(code.name_frame(frame));
        }
        stack
    }
}

impl Code {
    /// None for a frame that Python leaves out of its own tracebacks.
    fn name_frame(&self, frame: &python::Frame) -> Option<Frame> {
        let offset_bytes = match self.minor_version {
            ..=9 => i64::from(frame.instruction as i32),
            10 => 2 * i64::from(frame.instruction as i32),
            _ => frame.instruction.wrapping_sub(self.instructions_address) as i64,
        };
        let is_being_set_up = self.minor_version >= 11
            && frame.owner != u64::from(OWNED_BY_GENERATOR)
            && offset_bytes < 2 * i64::from(self.first_traceable);
        (!is_being_set_up).then(|| Frame {
            function: self.name.clone(),
            file: self.file.clone(),
            line: self.line(offset_bytes),
        })
    }

    fn line(&self, offset_bytes: i64) -> Option<u32> {
        // A frame that has yet to run an instruction is at its first line.
        let Ok(offset_bytes) = offset_bytes.try_into() else { return self.first_line.try_into().ok() };
        let table = self.line_table.as_ref()?;
        let is_whole = table.len() < LINE_TABLE_BYTES;
        lines::find(self.minor_version, table, is_whole, self.first_line, offset_bytes)
    }
}

/// A `str` is an array of code points, of one, two or four bytes each.
fn decode<const BYTES: usize>(text: &Text<BYTES>) -> Option<String> {
    let character_bytes = text.state.character_bytes() as usize;
    if text.status < 0 || !text.state.is_compact() || ![1, 2, 4].contains(&character_bytes) {
        return None;
    }
    let whole = text.end.get(..text.whole_bytes as usize);
    let characters = whole.unwrap_or(&text.end).chunks_exact(character_bytes).map(|bytes| {
        let code_point = bytes.iter().rev().fold(0, |high, &byte| high << 8 | u32::from(byte));
        char::from_u32(code_point).unwrap_or(char::REPLACEMENT_CHARACTER)
    });
    Some(whole.is_none().then_some('…').into_iter().chain(characters).collect())
}

#[cfg(test)]
mod tests {
    use tracer_common::python::{FILE_BYTES, MAX_FRAMES, NAME_BYTES};
    use zerocopy::IntoBytes;

    use super::*;
    use crate::fuzz;

    const PID: Pid = 7;
    const COMPACT_LATIN_1: u64 = 1 << 5 | 1 << 2;

    fn record(part: Part, words: &[u64]) -> Vec<u8> {
        [&[0; size_of::<Header>()], part.as_bytes(), words.as_bytes()].concat()
    }

    fn text(whole_bytes: u64, state: u64, end: &[u8], room_bytes: usize) -> Vec<u8> {
        let mut text = [[whole_bytes, state].as_bytes(), end].concat();
        text.resize(16 + room_bytes, 0);
        text
    }

    /// Of Python 3.10, starting at line 5, with an instruction three lines down.
    fn code(id: u64, generation: u64) -> Vec<u8> {
        let [name, file] = [NAME_BYTES, FILE_BYTES].map(|room| text(1, COMPACT_LATIN_1, b"\xe9", room));
        [record(Part::Code, &[id, generation, 10, 0, 5, 0]), name, file, vec![2, 3]].concat()
    }

    fn stack(count: u64, frames: &[[u64; 3]]) -> Vec<u8> {
        let mut stack = record(Part::Stack, &[&[99, count], frames.as_flattened()].concat());
        stack.resize(size_of::<python::Stack>(), 0);
        stack
    }

    fn last_stack(records: &[Vec<u8>]) -> Stack {
        let mut assembler = Assembler::default();
        records.iter().filter_map(|record| assembler.accept(PID, record)).last().unwrap().1
    }

    #[test]
    fn a_stack_takes_its_names_and_lines_from_earlier_records() {
        let stack = last_stack(&[code(1, 0), stack(1, &[[1, 0, 0]])]);
        assert_eq!(stack.frames, [Frame { function: "é".into(), file: "é".into(), line: Some(8) }]);
    }

    #[test]
    fn code_is_kept_for_two_generations_and_a_stack_is_cut_where_it_is_missing() {
        let frames = [[4, 0, 0], [3, 0, 0], [2, 0, 0], [1, 0, 0], [4, 0, 0]];
        let records = [code(1, 0), code(2, 0), code(2, 1), code(3, 1), code(4, 2), stack(5, &frames)];
        let stack = last_stack(&records);
        assert_eq!((stack.frames.len(), stack.is_cut), (3, true));
    }

    #[test]
    fn fuzz_records() {
        fuzz::run(500, |dice| {
            let (mut assembler, mut named_frames) = (Assembler::default(), 0);
            for _ in 0..dice.below(24) {
                let mut bytes = if dice.below(3) == 0 {
                    let frames: Vec<_> =
                        (0..dice.below(80)).map(|_| [dice.below(3), dice.below(40), dice.below(4)]).collect();
                    stack(frames.len() as u64, &frames)
                } else {
                    let fields = [dice.below(3), dice.below(3), 9 + dice.below(6), 0, 5, 0];
                    let [name, file] = [NAME_BYTES, FILE_BYTES].map(|room| {
                        let state = COMPACT_LATIN_1 + dice.pick(&[0, 4, 12]);
                        text(dice.below(2 * room as u64), state, &dice.extreme().to_ne_bytes(), room)
                    });
                    let table = (0..dice.below(40)).map(|_| dice.below(256) as u8).collect();
                    [record(Part::Code, &fields), name, file, table].concat()
                };
                match dice.below(8) {
                    0 => bytes.truncate(dice.index(bytes.len())),
                    1..4 => dice.damage(&mut bytes[size_of::<Header>()..][..80]),
                    _ => {}
                }
                let Some((_, stack)) = assembler.accept(PID, &bytes) else { continue };
                assert!(stack.frames.len() <= MAX_FRAMES);
                for frame in &stack.frames {
                    assert!(frame.function.chars().count() <= NAME_BYTES + 1);
                    assert!(frame.file.chars().count() <= FILE_BYTES + 1);
                }
                named_frames += stack.frames.len();
            }
            assembler.forget(PID);
            assert!(assembler.code.is_empty());
            named_frames > 0
        });
    }
}
