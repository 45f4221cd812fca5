//! Which context each thread of one process is working in, and which ordinal each context is on.

use rustc_hash::FxHashMap;

use crate::model::{Ordinal, ThreadKey, call::ContextCall};

/// As much as is known of where an allocation went.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Place {
    Context(u64),
    /// The call named the ordinal itself.
    Ordinal(Ordinal),
    /// Wherever this thread was working when tracing began.
    Thread(ThreadKey),
    /// Memory that PyTorch holds on this ordinal and no probe saw it take.
    Untraced(Ordinal),
}

/// A stack deeper than this comes from a job that pushes and never pops.
const MAX_DEPTH: usize = 64;

#[derive(Default)]
pub struct Contexts {
    stacks: FxHashMap<ThreadKey, Vec<Place>>,
    ordinals: FxHashMap<u64, Ordinal>,
    /// Each ordinal's primary context and its references.
    primaries: FxHashMap<Ordinal, (u64, u32)>,
}

impl Contexts {
    pub fn current(&self, thread: ThreadKey) -> Place {
        self.stacks.get(&thread).and_then(|stack| stack.last().copied()).unwrap_or(Place::Thread(thread))
    }

    pub fn ordinal(&self, place: Place) -> Option<Ordinal> {
        match place {
            Place::Context(context) => self.ordinals.get(&context).copied(),
            Place::Ordinal(ordinal) | Place::Untraced(ordinal) => Some(ordinal),
            Place::Thread(_) => None,
        }
    }

    pub fn forget_thread(&mut self, thread: ThreadKey) {
        self.stacks.remove(&thread);
    }

    /// Returns the context that the call destroyed. Unless `saw_every_call`, a primary context may
    /// have references that were taken unseen.
    pub fn apply(&mut self, thread: ThreadKey, call: ContextCall, saw_every_call: bool) -> Option<u64> {
        let stack = self.stacks.entry(thread).or_default();
        if stack.len() > MAX_DEPTH {
            stack.remove(0);
        }
        match call {
            ContextCall::RetainPrimary { context, ordinal } => {
                self.ordinals.insert(context, ordinal);
                let primary = self.primaries.entry(ordinal).or_default();
                *primary = (context, primary.1.saturating_add(1));
            }
            ContextCall::ReleasePrimary { ordinal } => {
                let (context, references) = self.primaries.get_mut(&ordinal)?;
                *references = references.checked_sub(1)?;
                return (*references == 0 && saw_every_call).then_some(*context);
            }
            ContextCall::ResetPrimary { ordinal } => return Some(self.primaries.get(&ordinal)?.0),
            ContextCall::Create { context, ordinal } => {
                self.ordinals.insert(context, ordinal);
                stack.push(Place::Context(context));
            }
            ContextCall::Destroy { context } => {
                stack.pop_if(|top| *top == Place::Context(context));
                self.ordinals.remove(&context);
                return Some(context);
            }
            ContextCall::Set { context: 0 } | ContextCall::Pop => {
                stack.pop();
            }
            ContextCall::Set { context } => {
                stack.pop();
                stack.push(Place::Context(context));
            }
            ContextCall::Push { context } => stack.push(Place::Context(context)),
            ContextCall::SetDevice { ordinal } => {
                stack.pop();
                stack.push(Place::Ordinal(ordinal));
            }
        }
        None
    }
}
