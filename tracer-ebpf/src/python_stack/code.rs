//! Identifies code objects by their contents, and sends those that the loader does not have.

use core::mem::offset_of;

use aya_ebpf::{
    bindings::BPF_ANY,
    helpers::generated::{bpf_get_smp_processor_id, bpf_probe_read_user},
    macros::map,
    maps::{Array, LruHashMap},
};
use tracer_common::{
    python::{
        BYTES_DATA, Code, Interpreter, LINE_TABLE_BYTES, Layout, MAX_FRAMES, OBJECT_LENGTH, Part,
        STRING_STATE, StringState, Text,
    },
    records::{Header, Kind},
};

use super::{
    LOST, Thread,
    branchless::{at_most, select},
    mix,
    walk::fingerprint,
    window::{Window, copy},
};
use crate::{
    kernel::{current_tid, now_ns},
    ring::write_quietly,
    shared::{add, clear, swap},
};

/// The loader keeps the code of two generations, so this bounds its memory.
const GENERATION_BYTES: u64 = 16 << 20;

/// How much of the end of a name, path or line table goes into a code object's id.
const SAMPLE_BYTES: usize = 32;

/// A thread tries this many desks, starting from its CPU's.
const DESKS: u32 = 32;
const DESKS_TRIED: u32 = 8;

/// The code that was sent, by id and generation. One that is evicted is sent again.
#[map]
static PYTHON_CODE: LruHashMap<[u64; 2], u8> = LruHashMap::with_max_entries(8192, 0);

#[map]
static PYTHON_SENT_BYTES: Array<i64> = Array::with_max_entries(1, 0);

#[map]
static PYTHON_DESKS: Array<Desk> = Array::with_max_entries(DESKS, 0);

/// Room to put a record together, which is too large for every thread to have its own.
#[repr(C)]
struct Desk {
    is_taken: i64,
    code_address: u64,
    sent_bytes: i64,
    name: Span,
    file: Span,
    line_table: Span,
    object: Window,
    sample: [u64; SAMPLE_BYTES / 8],
    record: Code,
    record_end: [u8; LINE_TABLE_BYTES],
}

/// The data of a `str` or `bytes` in the job.
struct Span {
    address: u64,
    bytes: u32,
    state: StringState,
}

/// Replaces the address of each frame's code with its id, and sets the stack's key.
#[inline(always)]
pub fn identify_all(pid: u32, interpreter: &Interpreter, thread: &mut Thread) {
    thread.key = LOST;
    let Some(sent_bytes) = PYTHON_SENT_BYTES.get_ptr_mut(0) else { return };
    // SAFETY: an array's values live as long as the map, and this one is changed atomically.
    let sent_bytes = unsafe { &mut *sent_bytes };
    let Some(desk) = take_desk() else { return };
    let record = &mut desk.record;
    record.header = Header { kind: Kind::Python as u32, pid, at_ns: now_ns(), thread: current_tid().into() };
    (record.part, record.minor_version) = (Part::Code as u64, interpreter.layout.minor_version.into());
    (record.generation, desk.sent_bytes) = (*sent_bytes as u64 / GENERATION_BYTES, 0);
    identify_each(interpreter, thread, desk);
    add(sent_bytes, desk.sent_bytes);
    swap(&mut desk.is_taken, 0);
}

#[inline(never)]
fn take_desk() -> Option<&'static mut Desk> {
    // SAFETY: the helper has no precondition.
    let cpu = unsafe { bpf_get_smp_processor_id() };
    (0..DESKS_TRIED).find_map(|step| {
        // SAFETY: an array's values live as long as the map, and only the taker touches the rest.
        let desk = unsafe { &mut *PYTHON_DESKS.get_ptr_mut(cpu.wrapping_add(step) % DESKS)? };
        (swap(&mut desk.is_taken, 1) == 0).then_some(desk)
    })
}

#[inline(never)]
fn identify_each(interpreter: &Interpreter, thread: &mut Thread, desk: &mut Desk) {
    let Thread { window, frames, hash, key, .. } = thread;
    *key = *hash;
    for index in 0..MAX_FRAMES {
        // SAFETY: a reference is valid. Read afresh, the count gathers no bounds in the verifier.
        if index as u32 >= unsafe { (&raw const frames.count).read_volatile() } {
            break;
        }
        desk.code_address = frames.innermost_first[index].code;
        identify(interpreter, window, desk);
        frames.innermost_first[index].code = desk.record.id;
        *key = mix(*key, desk.record.id);
        let is_sent = PYTHON_CODE.get_ptr([desk.record.id, desk.record.generation]).is_some();
        if !is_sent && !send(&interpreter.layout, window, desk) {
            *key = LOST;
            return;
        }
    }
    // Clear of zero and `LOST`.
    *key |= 2;
}

#[inline(always)]
fn identify(interpreter: &Interpreter, window: &mut Window, desk: &mut Desk) {
    let layout = &interpreter.layout;
    let Desk { name, file, line_table, object, sample, record: Code { id, .. }, .. } = desk;
    *id = mix(interpreter.image, fingerprint(layout, window, desk.code_address));
    *name = text_span(layout, object, window.word(layout.code_name));
    *file = text_span(layout, object, window.word(layout.code_file));
    let table = window.word(layout.code_line_table);
    line_table.address = table.wrapping_add(BYTES_DATA);
    object.load_through(table, OBJECT_LENGTH as u8);
    line_table.bytes = object.half_word(OBJECT_LENGTH as u8);
    *id = mix_end(*id, name, sample);
    *id = mix_end(*id, file, sample);
    *id = mix_end(*id, line_table, sample);
}

#[inline(always)]
fn text_span(layout: &Layout, object: &mut Window, address: u64) -> Span {
    object.load_through(address, STRING_STATE as u8);
    let state = StringState(object.half_word(STRING_STATE as u8));
    let data_offset = select(state.ascii_mask(), layout.ascii_data.into(), layout.unicode_data.into());
    Span {
        address: address.wrapping_add(data_offset),
        bytes: object.half_word(OBJECT_LENGTH as u8).wrapping_mul(state.character_bytes()),
        state,
    }
}

/// Copies as much of the span's end as fits. The result is negative if it could not be read.
#[inline(always)]
fn copy_end<const BYTES: usize>(to: &mut [u8; BYTES], span: &Span) -> i64 {
    let bytes = at_most::<BYTES>(span.bytes);
    let from = span.address.wrapping_add(span.bytes.into()).wrapping_sub(bytes as u64);
    // SAFETY: the length is within the buffer, and the helper checks the address.
    unsafe { bpf_probe_read_user(to.as_mut_ptr().cast(), bytes as u32, from as *const _) }
}

#[inline(always)]
fn mix_end(hash: u64, span: &Span, sample: &mut [u64; SAMPLE_BYTES / 8]) -> u64 {
    clear(sample);
    copy_end::<SAMPLE_BYTES>(zerocopy::transmute_mut!(&mut *sample), span);
    sample.iter().fold(hash ^ u64::from(span.bytes) << 32, |hash, &word| mix(hash, word))
}

#[inline(always)]
fn copy_text<const BYTES: usize>(text: &mut Text<BYTES>, span: &Span) {
    (text.whole_bytes, text.state) = (span.bytes.into(), span.state);
    text.status = copy_end(&mut text.end, span) as i32;
}

/// Says whether the record was written. The window holds the start of the code object.
#[inline(always)]
fn send(layout: &Layout, window: &mut Window, desk: &mut Desk) -> bool {
    let record = &mut desk.record;
    record.instructions_address = desk.code_address.wrapping_add(layout.code_instructions.into());
    record.first_line = window.half_word(layout.code_first_line) as i32;
    window.load(desk.code_address.wrapping_add(layout.code_first_traceable.into()), 4);
    record.first_traceable = window.half_word(0) as i32;
    copy_text(&mut record.name, &desk.name);
    copy_text(&mut record.file, &desk.file);
    let table_bytes = at_most::<LINE_TABLE_BYTES>(desk.line_table.bytes);
    record.line_table_status = copy(&mut desk.record_end[..table_bytes], desk.line_table.address);
    let bytes = size_of::<Code>() + table_bytes;
    desk.sent_bytes += bytes as i64;
    // SAFETY: the record and its end lie together in the desk.
    let is_written =
        unsafe { write_quietly((&raw const *desk).cast::<u8>().add(offset_of!(Desk, record)), bytes) };
    if is_written {
        let _ = PYTHON_CODE.insert([desk.record.id, desk.record.generation], 0, BPF_ANY.into());
    }
    is_written
}
