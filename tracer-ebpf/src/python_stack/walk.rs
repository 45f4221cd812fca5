//! Finds the current thread's Python frames, which stand still while it is in a probe.

use tracer_common::python::{Frame, Interpreter, Layout, OWNED_BY_INTERPRETER, THREAD_NEXT, THREAD_PREVIOUS};
use zerocopy::IntoBytes;

use super::{
    Thread,
    branchless::{is_below, is_zero, select},
    mix,
    window::{Window, copy},
};
use crate::kernel::{current_tgid, current_tid};

/// How many of the interpreter's threads are searched, newest first.
const MAX_THREADS: u32 = 256;

/// From 3.14 on, the low bits of a frame's reference to its code are flags.
const REFERENCE_FLAGS: u64 = 3;

/// A pthread id is the address of the thread's descriptor. On x86-64 so is the thread pointer; on
/// AArch64 that is just past the descriptor, whose size is less than this many bits can count.
const DESCRIPTOR_BITS: u32 = if cfg!(bpf_target_arch = "x86_64") { 0 } else { 12 };

/// An address that cannot be read, which gives an empty stack that is marked as cut.
const UNKNOWN_FRAME: u64 = u64::MAX;

/// Fills in the thread's frames and the hash of their addresses, or says that it has none.
#[inline(always)]
pub fn take_frames(interpreter: &Interpreter, thread: &mut Thread) -> bool {
    let layout = &interpreter.layout;
    if !recall(layout, thread) {
        let main = word_at(interpreter.runtime + u64::from(layout.runtime_main_interpreter));
        thread.list = main.wrapping_add(layout.interpreter_threads.into());
        search(layout, thread);
    }
    if thread.frame == 0 {
        return false;
    }
    thread.hash = interpreter.image;
    walk(layout, thread);
    // Only the innermost, since each costs a read.
    let innermost = fingerprint(layout, &mut thread.window, thread.frames.innermost_first[0].code);
    thread.hash = mix(mix(thread.hash, innermost), thread.frames.is_cut.into());
    true
}

/// Zero if it cannot be read, and with no branch.
#[inline(always)]
fn word_at(address: u64) -> u64 {
    let mut word = 0_u64;
    copy(word.as_mut_bytes(), address);
    word
}

/// Takes the innermost frame from the thread state that was found last time. Says whether that
/// settles the matter, since a search costs two reads for each thread.
#[inline(never)]
fn recall(layout: &Layout, thread: &mut Thread) -> bool {
    let frame = own_frame(layout, thread);
    if thread.is_long_lived != 0 {
        thread.frame = frame;
        // The threads of the backward pass mostly have no frames, and make half of all tensors.
        return frame != 0 || (is_own(layout, thread) != 0 && current_tid() != current_tgid());
    }
    // Freed memory may keep the id, but the list no longer leads to it.
    let previous = thread.window.word(THREAD_PREVIOUS);
    let link = select(is_zero(previous), thread.list, previous.wrapping_add(THREAD_NEXT.into()));
    thread.frame = frame & is_zero(word_at(link) ^ thread.state);
    thread.frame != 0
}

/// The holder of the GIL would be the wrong thread: PyTorch releases it inside operators.
#[inline(never)]
fn search(layout: &Layout, thread: &mut Thread) {
    (thread.state, thread.own_state) = (word_at(thread.list), 0);
    for _ in 0..MAX_THREADS {
        // A thread that has yet to start may carry its creator's id, but has no frame.
        thread.frame = own_frame(layout, thread);
        thread.own_state = select(is_own(layout, thread), thread.state, thread.own_state);
        let next = thread.window.word(THREAD_NEXT) & is_zero(thread.frame);
        if next == 0 {
            thread.state = thread.own_state;
            return;
        }
        thread.state = next;
    }
    thread.frame = UNKNOWN_FRAME;
}

/// Loads the thread state, and returns its innermost frame if it is this thread's.
#[inline(always)]
fn own_frame(layout: &Layout, thread: &mut Thread) -> u64 {
    let Thread { window, state, .. } = thread;
    window.load_through(*state, layout.thread_id);
    let holder = select(
        u64::from(layout.has_cframe).wrapping_neg(),
        window.word(layout.thread_frame).wrapping_add(layout.cframe_frame.into()),
        state.wrapping_add(layout.thread_frame.into()),
    );
    word_at(holder) & is_own(layout, thread)
}

/// A mask: whether the thread state that was last loaded has this thread's id.
#[inline(always)]
fn is_own(layout: &Layout, thread: &Thread) -> u64 {
    is_zero(thread.pointer.wrapping_sub(thread.window.word(layout.thread_id)) >> DESCRIPTOR_BITS)
}

#[inline(never)]
fn walk(layout: &Layout, thread: &mut Thread) {
    let Thread { stretch, window, frames, hash, frame: address, .. } = thread;
    (frames.count, frames.is_cut) = (0, 1);
    stretch.clear();
    // From 3.11 on, frames have an owner and mostly lie just above their callers'.
    let modern_mask = !is_zero(layout.frame_owner.into());
    let shim_mask = !is_zero(u64::from(layout.minor_version) / 12);
    for (index, frame) in frames.innermost_first.iter_mut().enumerate() {
        if stretch.holds(*address) == 0 && !stretch.load(*address, layout.frame_bytes, modern_mask) {
            return;
        }
        let fields = stretch.at(*address);
        *frame = Frame {
            code: fields.word(layout.frame_code) & !REFERENCE_FLAGS,
            instruction: fields.word(layout.frame_instruction) & (modern_mask | 0xffff_ffff),
            owner: u64::from(fields.byte(layout.frame_owner)) & modern_mask,
        };
        frames.count = index as u32 + 1;
        *address = fields.word(layout.frame_previous);
        *hash = mix(mix(*hash, frame.code), frame.instruction);
        // From 3.12 on, each call from C leaves a frame of the interpreter's own on the C stack. It
        // must neither use up the limit nor displace the stretch.
        if shim_mask & !is_zero(*address) & !stretch.holds(*address) != 0 {
            window.load(*address, layout.frame_bytes);
            let is_shim = !is_below(window.byte(layout.frame_owner).into(), OWNED_BY_INTERPRETER.into());
            *address = select(is_shim, window.word(layout.frame_previous), *address);
        }
        if *address == 0 {
            frames.is_cut = 0;
            return;
        }
    }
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
