//! Which context each thread of one process is working in, and which ordinal each context is on.

use rustc_hash::FxHashMap;

use crate::model::{
    Ordinal, ThreadKey,
    call::{ContextCall, Via},
};

/// As much as is known of where an allocation went.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Place {
    /// A context, or any other handle whose device was never seen.
    Context(u64),
    /// The call named the ordinal itself.
    Ordinal(Ordinal),
    /// Wherever this thread was working when tracing began.
    Thread(ThreadKey),
    /// Memory that PyTorch holds on this ordinal and no probe saw it take.
    Untraced(Ordinal),
    /// A pool in host memory, which outlives every context.
    Host,
}

/// A stack deeper than this comes from a job that pushes and never pops.
const MAX_DEPTH: usize = 64;

/// Streams and pools that are remembered.
const MAX_ALIASES: usize = 65_536;
/// The handles up to this name the current context's default streams.
const LAST_DEFAULT_STREAM: u64 = 2;

#[derive(Default)]
pub struct Contexts {
    /// What each stream, pool or derived context stands for; none for the host.
    aliases: FxHashMap<u64, Option<Place>>,
    captures: u32,
    stacks: FxHashMap<ThreadKey, Vec<Place>>,
    ordinals: FxHashMap<u64, Ordinal>,
    primaries: FxHashMap<Ordinal, Primary>,
}

#[derive(Default)]
struct Primary {
    context: Option<u64>,
    references: u32,
}

impl Contexts {
    /// Where a call's memory goes; none for the host. If `saw_every_call`, a thread that has chosen
    /// no device is on the first.
    pub fn place(&self, via: Via, thread: ThreadKey, saw_every_call: bool) -> Option<Place> {
        let unchosen = if saw_every_call { Place::Ordinal(0) } else { Place::Thread(thread) };
        let current = || self.stacks.get(&thread).and_then(|stack| stack.last().copied()).unwrap_or(unchosen);
        match via {
            Via::Host => None,
            Via::Thread | Via::Stream(..=LAST_DEFAULT_STREAM) => Some(current()),
            Via::Ordinal(ordinal) => Some(Place::Ordinal(ordinal)),
            Via::Stream(handle) | Via::Handle(handle) => match self.aliases.get(&handle) {
                Some(place) => *place,
                None if saw_every_call && matches!(via, Via::Stream(_)) => Some(current()),
                None => Some(Place::Context(handle)),
            },
        }
    }

    pub fn is_capturing(&self) -> bool {
        self.captures > 0
    }

    pub fn ordinal(&self, place: Place) -> Option<Ordinal> {
        match place {
            Place::Context(context) => self.ordinals.get(&context).copied(),
            Place::Ordinal(ordinal) | Place::Untraced(ordinal) => Some(ordinal),
            Place::Thread(_) | Place::Host => None,
        }
    }

    pub fn forget_thread(&mut self, thread: ThreadKey) {
        self.stacks.remove(&thread);
    }

    /// Returns the places whose context the call destroyed.
    pub fn apply(&mut self, thread: ThreadKey, call: ContextCall, saw_every_call: bool) -> Vec<Place> {
        let here = self.place(Via::Thread, thread, saw_every_call);
        let named = match call {
            ContextCall::Alias { via, .. } => self.place(via, thread, saw_every_call),
            ContextCall::Set { context } | ContextCall::Push { context } => {
                self.place(Via::Handle(context), thread, saw_every_call)
            }
            _ => None,
        };
        let stack = self.stacks.entry(thread).or_default();
        if stack.len() > MAX_DEPTH {
            stack.remove(0);
        }
        match call {
            ContextCall::RetainPrimary { context, ordinal } => {
                self.ordinals.insert(context, ordinal);
                self.aliases.remove(&context);
                self.retain_primary(ordinal).context = Some(context);
            }
            ContextCall::ReleasePrimary { ordinal } => return self.release_primary(ordinal, saw_every_call),
            ContextCall::ResetPrimary { ordinal } => return self.primary_places(ordinal),
            ContextCall::ResetCurrent => return Vec::from_iter(here),
            ContextCall::CreateGreen { green, ordinal } => {
                self.retain_primary(ordinal);
                self.alias(green, Some(Place::Ordinal(ordinal)));
            }
            ContextCall::DestroyGreen { green } => {
                if let Some(Some(Place::Ordinal(ordinal))) = self.aliases.remove(&green) {
                    return self.release_primary(ordinal, saw_every_call);
                }
            }
            ContextCall::Alias { handle, .. } => self.alias(handle, named),
            ContextCall::Forget { handle } => drop(self.aliases.remove(&handle)),
            ContextCall::BeginCapture => self.captures = self.captures.saturating_add(1),
            ContextCall::EndCapture => self.captures = self.captures.saturating_sub(1),
            ContextCall::Create { context, ordinal } => {
                self.ordinals.insert(context, ordinal);
                self.aliases.remove(&context);
                stack.push(Place::Context(context));
            }
            ContextCall::Destroy { context } => {
                stack.pop_if(|top| *top == Place::Context(context));
                self.ordinals.remove(&context);
                return vec![Place::Context(context)];
            }
            ContextCall::Set { context: 0 } | ContextCall::Pop => {
                stack.pop();
            }
            ContextCall::Set { .. } => {
                stack.pop();
                stack.extend(named);
            }
            ContextCall::Push { .. } => stack.extend(named),
            ContextCall::SetDevice { ordinal } => {
                stack.pop();
                stack.push(Place::Ordinal(ordinal));
            }
        }
        Vec::new()
    }

    fn alias(&mut self, handle: u64, place: Option<Place>) {
        if self.aliases.len() < MAX_ALIASES {
            self.aliases.insert(handle, place);
        }
    }

    fn retain_primary(&mut self, ordinal: Ordinal) -> &mut Primary {
        let primary = self.primaries.entry(ordinal).or_default();
        primary.references = primary.references.saturating_add(1);
        primary
    }

    /// Unless `saw_every_call`, it may have references that were taken unseen.
    fn release_primary(&mut self, ordinal: Ordinal, saw_every_call: bool) -> Vec<Place> {
        let Some(primary) = self.primaries.get_mut(&ordinal) else { return Vec::new() };
        let was_last = primary.references == 1 && saw_every_call;
        primary.references = primary.references.saturating_sub(1);
        if was_last { self.primary_places(ordinal) } else { Vec::new() }
    }

    /// Green contexts and the runtime reach a primary context by its ordinal alone.
    fn primary_places(&self, ordinal: Ordinal) -> Vec<Place> {
        let context = self.primaries.get(&ordinal).and_then(|primary| primary.context);
        context.map(Place::Context).into_iter().chain([Place::Ordinal(ordinal)]).collect()
    }
}
