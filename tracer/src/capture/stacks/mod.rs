//! Turns what the kernel programs copy of a thread into named frames.

pub mod callers;
pub mod native;
pub mod python;
pub mod unwinding;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::model::{
    event::What,
    stack::{MAX_STACKS, Stack, StackId},
};

/// In all stacks together. A large model's have some thirty frames each, of a hundred bytes of names.
const MAX_FRAMES: usize = 1 << 19;
const MAX_NAME_BYTES: usize = 128 << 20;

/// Gives each distinct stack of the run one number, whichever process or thread found it.
#[derive(Default)]
pub struct StackNumbers(Mutex<Numbered>);

#[derive(Default)]
struct Numbered {
    /// By a 128-bit hash, so that the frames are kept once, in the ledger.
    ids: FxHashMap<(u64, u64), StackId>,
    frames: usize,
    name_bytes: usize,
}

impl StackNumbers {
    /// The stack's number, and if it is new the event that defines it. None past the limits.
    pub fn number(&self, stack: Stack) -> Option<(StackId, Option<What>)> {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let key = (hasher.hash_one((0, &stack)), hasher.hash_one((1, &stack)));
        let mut numbered = self.0.lock();
        if let Some(&id) = numbered.ids.get(&key) {
            return Some((id, None));
        }
        if numbered.ids.len() >= MAX_STACKS
            || numbered.frames >= MAX_FRAMES
            || numbered.name_bytes >= MAX_NAME_BYTES
        {
            return None;
        }
        let id = numbered.ids.len() as StackId;
        numbered.ids.insert(key, id);
        numbered.frames += stack.frames.len();
        numbered.name_bytes += stack.frames.iter().map(|it| it.function.len() + it.file.len()).sum::<usize>();
        Some((id, Some(What::Stack { id, stack })))
    }
}
