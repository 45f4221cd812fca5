//! Tells the ring's reader which stack each record belongs to.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{StackNumbers, python::Assembler, unwinding::Unwinding};
use crate::model::{
    Pid, ThreadKey,
    event::What,
    stack::{Caller, SampleId},
};

/// In one process. A job that keeps compiling code has ever new keys for the same stacks.
const MAX_KEYS: usize = 1 << 20;

pub struct Callers {
    numbers: Arc<StackNumbers>,
    assembler: Assembler,
    /// What each of a process's stack keys stands for.
    keys: FxHashMap<Pid, FxHashMap<u64, Caller>>,
    unwinding: Option<Unwinding>,
    /// Each thread's native stack, between the entry of its call and the return.
    open_samples: FxHashMap<ThreadKey, (Pid, SampleId)>,
}

impl Callers {
    pub fn new(numbers: Arc<StackNumbers>, unwinding: Option<Unwinding>) -> Self {
        Self {
            numbers,
            assembler: Assembler::default(),
            keys: FxHashMap::default(),
            unwinding,
            open_samples: FxHashMap::default(),
        }
    }

    /// Returns the event that defines a stack, when the record completes a new one.
    pub fn accept_python(&mut self, pid: Pid, record: &[u8]) -> Option<What> {
        let (key, stack) = self.assembler.accept(pid, record)?;
        let (id, definition) = self.numbers.number(stack)?;
        let keys = self.keys.entry(pid).or_default();
        if keys.len() < MAX_KEYS {
            keys.insert(key, Caller::Python(id));
        }
        definition
    }

    pub fn python(&self, pid: Pid, key: u64) -> Caller {
        match key {
            0 => Caller::Native,
            key => self.keys.get(&pid).and_then(|keys| keys.get(&key)).copied().unwrap_or(Caller::Cut),
        }
    }

    pub fn accept_native(&mut self, pid: Pid, thread: ThreadKey, record: &[u8]) {
        match self.unwinding.as_ref().and_then(|unwinding| unwinding.submit(pid, record)) {
            Some(sample) => self.open_samples.insert(thread, (pid, sample)),
            None => self.open_samples.remove(&thread),
        };
    }

    pub fn take_native(&mut self, thread: ThreadKey) -> Option<SampleId> {
        self.open_samples.remove(&thread).map(|(_, sample)| sample)
    }

    /// The process has exited or exec'd.
    pub fn forget(&mut self, pid: Pid) {
        self.assembler.forget(pid);
        self.keys.remove(&pid);
        self.open_samples.retain(|_, (owner, _)| *owner != pid);
        if let Some(unwinding) = &self.unwinding {
            unwinding.forget(pid);
        }
    }
}
