//! Counts what each thread of the tests has on the heap.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

/// A thread is refused more than this, which aborts the tests and spares the machine.
const MAX_BYTES: isize = 4 << 30;

thread_local! {
    /// What it holds, and the most that it has held.
    static BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// The result of `work`, and the most that it added to the heap.
pub fn peak_of<T>(work: impl FnOnce() -> T) -> (T, isize) {
    BYTES.set((0, 0));
    (work(), BYTES.get().1)
}

/// Says whether the thread may hold that much.
fn count(change_bytes: isize) -> bool {
    let (held_bytes, peak_bytes) = BYTES.get();
    let held_bytes = held_bytes.saturating_add(change_bytes);
    BYTES.set((held_bytes, peak_bytes.max(held_bytes)));
    held_bytes <= MAX_BYTES
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: each call goes to the system's allocator unchanged, or fails as any allocation may.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !count(layout.size() as isize) {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the block came from `System.alloc`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}
