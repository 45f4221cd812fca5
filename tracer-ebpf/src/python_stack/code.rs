//! Identifies code objects by their contents, and sends those that the loader does not have.

use aya_ebpf::{
    bindings::BPF_ANY,
    macros::map,
    maps::{Array, LruHashMap},
};
use tracer_common::{
    python::{
        BYTES_DATA, Code, Interpreter, LINE_TABLE_BYTES, Layout, LineTable, MAX_FRAMES, OBJECT_LENGTH, Part,
        STRING_STATE, StringState, Text,
    },
    records::Kind,
};

use super::{
    LOST, Thread, mix,
    walk::fingerprint,
    window::{Window, copy},
};
use crate::{ring::Record, shared::add};

/// The loader keeps the code of two generations, so this bounds its memory.
const GENERATION_BYTES: u64 = 16 << 20;

/// How much of the end of a name, path or line table goes into a code object's id.
const SAMPLE_BYTES: usize = 64;

/// The generation in which each id was last sent. One that is evicted is sent again.
#[map]
static PYTHON_CODE: LruHashMap<u64, u64> = LruHashMap::with_max_entries(8192, 0);

#[map]
static PYTHON_SENT_BYTES: Array<i64> = Array::with_max_entries(1, 0);

/// The data of a `str` or `bytes` in the job.
struct Span {
    address: u64,
    bytes: u64,
    state: StringState,
}

/// What is known of the code object in hand.
pub struct Contents {
    address: u64,
    id: u64,
    generation: u64,
    stack_key: u64,
    name: Span,
    file: Span,
    line_table: Span,
    scratch: Window,
    sample: [u64; SAMPLE_BYTES / 8],
}

#[repr(C)]
struct SizedLineTable<const BYTES: usize> {
    head: LineTable,
    table: [u8; BYTES],
}

/// Replaces the address of each frame's code with its id, and returns the stack's key.
#[inline(never)]
pub fn identify_all(pid: u32, interpreter: &Interpreter, thread: &mut Thread) -> u64 {
    let Some(sent_bytes) = PYTHON_SENT_BYTES.get_ptr_mut(0) else { return LOST };
    // SAFETY: an array's values live as long as the map, and this one is changed atomically.
    let sent_bytes = unsafe { &mut *sent_bytes };
    let Thread { window, code, frames, hash, .. } = thread;
    (code.stack_key, code.generation) = (*hash, *sent_bytes as u64 / GENERATION_BYTES);
    for index in 0..MAX_FRAMES {
        // SAFETY: a reference is valid. Read afresh, the count gathers no bounds in the verifier.
        if index as u32 >= unsafe { (&raw const frames.count).read_volatile() } {
            break;
        }
        code.address = frames.innermost_first[index].code;
        identify(interpreter, window, code);
        frames.innermost_first[index].code = code.id;
        code.stack_key = mix(code.stack_key, code.id);
        // SAFETY: the kernel keeps a value's memory valid until the program ends.
        let is_sent = unsafe { PYTHON_CODE.get(&code.id) }.is_some_and(|&sent| sent == code.generation);
        if !is_sent && !send(pid, &interpreter.layout, window, code, sent_bytes) {
            return LOST;
        }
    }
    // Clear of zero and `LOST`.
    code.stack_key | 2
}

#[inline(always)]
fn identify(interpreter: &Interpreter, window: &mut Window, code: &mut Contents) {
    let layout = &interpreter.layout;
    code.id = mix(interpreter.image, fingerprint(layout, window, code.address));
    code.name = text_span(layout, &mut code.scratch, window.word(layout.code_name));
    code.file = text_span(layout, &mut code.scratch, window.word(layout.code_file));
    let table = window.word(layout.code_line_table);
    code.scratch.load_through(table, OBJECT_LENGTH as u8);
    code.line_table.address = table.wrapping_add(BYTES_DATA);
    code.line_table.bytes = code.scratch.word(OBJECT_LENGTH as u8);
    code.id = mix_end(code.id, &code.name, &mut code.sample);
    code.id = mix_end(code.id, &code.file, &mut code.sample);
    code.id = mix_end(code.id, &code.line_table, &mut code.sample);
}

#[inline(always)]
fn text_span(layout: &Layout, scratch: &mut Window, object: u64) -> Span {
    scratch.load_through(object, STRING_STATE as u8);
    let state = StringState(scratch.half_word(STRING_STATE as u8));
    let data_offset = if state.is_ascii() { layout.ascii_data } else { layout.unicode_data };
    Span {
        address: object.wrapping_add(data_offset.into()),
        bytes: scratch.word(OBJECT_LENGTH as u8).wrapping_mul(state.character_bytes().into()),
        state,
    }
}

#[inline(always)]
fn copy_end<const BYTES: usize>(to: &mut [u8; BYTES], span: &Span) -> i32 {
    let bytes = span.bytes.min(BYTES as u64);
    copy(to, span.address.wrapping_add(span.bytes - bytes), bytes)
}

#[inline(always)]
fn mix_end(hash: u64, span: &Span, sample: &mut [u64; SAMPLE_BYTES / 8]) -> u64 {
    *sample = [0; _];
    copy_end::<SAMPLE_BYTES>(zerocopy::transmute_mut!(&mut *sample), span);
    sample.iter().fold(hash ^ span.bytes, |hash, &word| mix(hash, word))
}

/// Says whether both records were written.
#[inline(never)]
fn send(pid: u32, layout: &Layout, window: &mut Window, code: &Contents, sent_bytes: &mut i64) -> bool {
    let Some(mut record) = Record::<Code>::reserve(Kind::Python, pid) else { return false };
    let fields = record.fields();
    (fields.part, fields.id, fields.generation) = (Part::Code as u64, code.id, code.generation);
    fields.minor_version = layout.minor_version.into();
    fields.instructions_address = code.address.wrapping_add(layout.code_instructions.into());
    fields.first_line = window.half_word(layout.code_first_line) as i32;
    window.load(code.address.wrapping_add(layout.code_first_traceable.into()), 4);
    fields.first_traceable = window.half_word(0) as i32;
    copy_text(&mut fields.name, &code.name);
    copy_text(&mut fields.file, &code.file);
    record.submit();

    const SMALL: usize = LINE_TABLE_BYTES[0];
    const MEDIUM: usize = LINE_TABLE_BYTES[1];
    const LARGE: usize = LINE_TABLE_BYTES[2];
    let is_written = match code.line_table.bytes as usize {
        ..=SMALL => send_line_table::<SMALL>(pid, code),
        bytes if bytes <= MEDIUM => send_line_table::<MEDIUM>(pid, code),
        _ => send_line_table::<LARGE>(pid, code),
    };
    add(sent_bytes, size_of::<Code>() as i64 + code.line_table.bytes.min(LARGE as u64) as i64);
    if is_written {
        let _ = PYTHON_CODE.insert(&code.id, &code.generation, BPF_ANY.into());
    }
    is_written
}

#[inline(always)]
fn copy_text<const BYTES: usize>(text: &mut Text<BYTES>, span: &Span) {
    (text.whole_bytes, text.state) = (span.bytes, span.state);
    text.status = copy_end(&mut text.end, span);
}

#[inline(always)]
fn send_line_table<const BYTES: usize>(pid: u32, code: &Contents) -> bool {
    let Some(mut record) = Record::<SizedLineTable<BYTES>>::reserve(Kind::Python, pid) else { return false };
    let SizedLineTable { head, table } = record.fields();
    let bytes = code.line_table.bytes.min(BYTES as u64);
    (head.part, head.id, head.copied_bytes) = (Part::LineTable as u64, code.id, bytes as u32);
    head.status = copy(table, code.line_table.address, bytes);
    record.submit();
    true
}
