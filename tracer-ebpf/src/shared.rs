//! Memory that several CPUs update at once: map values and the atomic operations on them.
//!
//! Every operation asks for the strictest ordering: LLVM compiles a relaxed add to an instruction
//! that returns nothing, and hands back the addend in place of the old value.

use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_xadd, atomic_xchg};

use aya_ebpf::{
    Global,
    macros::map,
    maps::{Array, HashMap},
};
use tracer_common::maps::{SIEVE_SLOTS, State, scatter};

#[map]
static STATE: Array<State> = Array::with_max_entries(1, 0);

/// Non-zero if every allocation is to have its stack, and not only those that fail.
#[unsafe(no_mangle)]
pub static WANTS_STACKS: Global<u8> = Global::new(0);

/// Non-zero if any process joins the tree as it first calls a GPU library.
#[unsafe(no_mangle)]
pub static WANTS_EVERYONE: Global<u8> = Global::new(0);

#[inline(always)]
pub fn state() -> Option<&'static mut State> {
    // SAFETY: an array's values live as long as the map. Contended words go through the atomics below.
    STATE.get_ptr_mut(0).map(|state| unsafe { &mut *state })
}

#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the value is the kernel's memory, not part of the map's definition")]
pub fn entry<K, V>(map: &'static HashMap<K, V>, key: &K) -> Option<&'static mut V> {
    // SAFETY: the kernel keeps a value's memory valid until the program ends, even if it is deleted.
    map.get_ptr_mut(key).map(|value| unsafe { &mut *value })
}

/// See [`SIEVE_SLOTS`].
#[repr(transparent)]
pub struct Sieve(Array<i64>);

impl Sieve {
    pub const fn new() -> Self {
        Self(Array::with_max_entries(SIEVE_SLOTS, 0))
    }

    #[inline(always)]
    pub fn may_hold(&self, key: u64) -> bool {
        self.0.get(scatter(key, SIEVE_SLOTS)).is_some_and(|count| *count != 0)
    }

    /// A key is counted in before it enters the map, and counted out after it has left.
    #[inline(always)]
    pub fn count(&self, key: u64, change: i64) {
        if let Some(count) = self.0.get_ptr_mut(scatter(key, SIEVE_SLOTS)) {
            // SAFETY: an array's values live as long as the map.
            add(unsafe { &mut *count }, change);
        }
    }
}

/// Plain stores would become a call to a loop over bytes, which is slow to run and to verify.
#[inline(always)]
pub fn clear(words: &mut [u64]) {
    // SAFETY: a reference is valid and aligned.
    words.iter_mut().for_each(|word| unsafe { core::ptr::from_mut(word).write_volatile(0) });
}

/// Notes that something went unrecorded, so that no figure claims to be exact.
#[inline(always)]
pub fn count_loss() {
    if let Some(state) = state() {
        // SAFETY: a reference is valid and aligned.
        unsafe { atomic_xadd::<u64, u64, { SeqCst }>(&mut state.lost, 1) };
    }
}

/// Returns the sum.
#[inline(always)]
pub fn add(word: &mut i64, amount: i64) -> i64 {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<i64, i64, { SeqCst }>(word, amount) }.wrapping_add(amount)
}

/// Returns the old value.
#[inline(always)]
pub fn swap(word: &mut i64, value: i64) -> i64 {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xchg::<i64, { SeqCst }>(word, value) }
}

/// Stores `value` if the word is `expected`, and returns what it was.
#[inline(always)]
pub fn replace(word: &mut i64, expected: i64, value: i64) -> i64 {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_cxchg::<i64, { SeqCst }, { SeqCst }>(word, expected, value) }.0
}

/// Raises `word` to `value` and says whether that was a rise.
#[inline(always)]
pub fn raise(word: &mut i64, value: i64) -> bool {
    let mut seen = *word;
    // A retry needs another CPU to have raised the word within nanoseconds, to less than `value`.
    for _ in 0..8 {
        if seen >= value {
            return false;
        }
        let now = replace(word, seen, value);
        if now == seen {
            return true;
        }
        seen = now;
    }
    false
}
