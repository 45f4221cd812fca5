//! Finds the current thread's Python frames, which stand still while it is in a probe.

use tracer_common::python::{
    Frame, Interpreter, Layout, MAX_FRAMES, OWNED_BY_INTERPRETER, THREAD_NEXT, THREAD_PREVIOUS,
};

use super::{Thread, mix, window::Window};
use crate::kernel::read_user;

/// How many of the interpreter's threads are searched, newest first.
const MAX_THREADS: u32 = 256;

/// From 3.14 on, the low bits of a frame's reference to its code are flags.
const REFERENCE_FLAGS: u64 = 3;

/// An address that cannot be read, which gives an empty stack that is marked as cut.
const UNKNOWN_FRAME: u64 = u64::MAX;

/// Fills in the thread's frames and the hash of their addresses, or says that it has none.
#[inline(always)]
pub fn take_frames(interpreter: &Interpreter, thread: &mut Thread) -> bool {
    let layout = &interpreter.layout;
    let main = word_at(interpreter.runtime + u64::from(layout.runtime_main_interpreter));
    let list = main.wrapping_add(layout.interpreter_threads.into());
    let mut frame = recall(layout, thread, list);
    if frame == 0 {
        frame = search(layout, thread, list);
    }
    if frame == 0 {
        return false;
    }
    thread.hash = interpreter.image;
    walk(layout, thread, frame);
    thread.hash = mix(thread.hash, thread.frames.is_cut.into());
    true
}

#[inline(always)]
fn word_at(address: u64) -> u64 {
    read_user(address).unwrap_or(0)
}

/// The innermost frame of the thread state that was found last time, if that is still in use.
#[inline(never)]
fn recall(layout: &Layout, thread: &mut Thread, list: u64) -> u64 {
    thread.window.load_through(thread.state, layout.thread_id);
    // Freed memory may keep the id, but the list no longer leads to it.
    let link = match thread.window.word(THREAD_PREVIOUS) {
        0 => list,
        previous => previous.wrapping_add(THREAD_NEXT.into()),
    };
    if thread.state == 0 || word_at(link) != thread.state { 0 } else { own_frame(layout, thread) }
}

/// The holder of the GIL would be the wrong thread: PyTorch releases it inside operators.
#[inline(never)]
fn search(layout: &Layout, thread: &mut Thread, list: u64) -> u64 {
    thread.state = word_at(list);
    for _ in 0..MAX_THREADS {
        if thread.state == 0 {
            return 0;
        }
        thread.window.load_through(thread.state, layout.thread_id);
        // A thread that has yet to start may carry its creator's id, but has no frame.
        let frame = own_frame(layout, thread);
        if frame != 0 {
            return frame;
        }
        thread.state = thread.window.word(THREAD_NEXT);
    }
    if thread.state == 0 { 0 } else { UNKNOWN_FRAME }
}

/// The innermost frame of the thread state in the window, if that is this thread's.
#[inline(always)]
fn own_frame(layout: &Layout, thread: &mut Thread) -> u64 {
    if !is_same_thread(thread.window.word(layout.thread_id), thread.pointer) {
        return 0;
    }
    let frame = thread.window.word(layout.thread_frame);
    if layout.has_cframe == 0 { frame } else { word_at(frame.wrapping_add(layout.cframe_frame.into())) }
}

/// A pthread id is the address of the thread's descriptor. On x86-64 the thread pointer is that
/// address; on AArch64 it is just past the descriptor, whose size depends on the C library.
#[inline(always)]
fn is_same_thread(pthread_id: u64, thread_pointer: u64) -> bool {
    if cfg!(bpf_target_arch = "x86_64") {
        pthread_id == thread_pointer
    } else {
        thread_pointer.wrapping_sub(pthread_id) < 4096
    }
}

#[inline(never)]
fn walk(layout: &Layout, thread: &mut Thread, mut address: u64) {
    let Thread { window, frames, hash, .. } = thread;
    (frames.count, frames.is_cut) = (0, 1);
    // Masks, where a choice by version would double the paths to verify.
    let is_modern = (u64::from(layout.frame_owner) + 255) >> 8;
    let (owner_mask, instruction_mask) = (is_modern.wrapping_neg(), is_modern.wrapping_neg() | 0xffff_ffff);
    let owner = |window: &Window| u64::from(window.byte(layout.frame_owner)) & owner_mask;
    for index in 0..=MAX_FRAMES {
        let mut is_read = window.load(address, layout.frame_bytes);
        // Each call from C adds a frame of the interpreter's own, which must not use up the limit.
        if owner(window) >= OWNED_BY_INTERPRETER.into() {
            address = window.word(layout.frame_previous);
            if address == 0 {
                break;
            }
            is_read = window.load(address, layout.frame_bytes);
        }
        let Some(frame) = frames.innermost_first.get_mut(index).filter(|_| is_read) else { return };
        *frame = Frame {
            code: window.word(layout.frame_code) & !REFERENCE_FLAGS,
            instruction: window.word(layout.frame_instruction) & instruction_mask,
            owner: owner(window),
        };
        frames.count = index as u32 + 1;
        address = window.word(layout.frame_previous);
        *hash = mix(mix(*hash, frame.instruction), fingerprint(layout, window, frame.code));
        if address == 0 {
            break;
        }
    }
    frames.is_cut = 0;
}

/// Tells a code object from most others that had its address, and leaves it in the window.
#[inline(always)]
pub fn fingerprint(layout: &Layout, window: &mut Window, code: u64) -> u64 {
    window.load_through(code, layout.code_line_table);
    let members = [
        window.half_word(layout.code_serial).into(),
        window.word(layout.code_file),
        window.word(layout.code_name),
        window.word(layout.code_line_table),
    ];
    // Cheaper than `mix`, and enough for words that differ in their low bits.
    members.iter().fold(code, |sum, &member| sum.wrapping_mul(0x2545_f491).wrapping_add(member))
}
