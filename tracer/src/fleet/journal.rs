//! The last few minutes of one workload's events, compressed, from which a recording can be made.
//!
//! Events are kept in two generations. Each but the first begins with a checkpoint: the few events
//! that say who is running, as if gputrace had attached at that moment. A recording that starts
//! there therefore has the qualities of a late attach, and needs no other kind of event.

use std::collections::BTreeMap;

use crate::{
    model::{
        Pid,
        call::{Call, ContextCall},
        event::{Event, Lateness, ProcessChange, TracedCall, What},
        torch::TorchCoverage,
    },
    recording::Codec,
};

const GENERATION_NS: u64 = 150_000_000_000;
/// A generation of a very busy workload ends early, at this size.
const GENERATION_BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 8 << 10;
/// Facts about the host or about one process.
const MAX_FACTS: usize = 96;

#[derive(Clone, Default)]
struct Generation {
    began_ns: u64,
    checkpoint: Vec<What>,
    /// Compressed, and each of whole events.
    pages: Vec<Vec<u8>>,
    stored_bytes: usize,
    open_page: Vec<u8>,
}

impl Generation {
    fn close_page(&mut self) {
        if !self.open_page.is_empty() {
            let page = zstd::bulk::compress(&std::mem::take(&mut self.open_page), 1).unwrap_or_default();
            self.stored_bytes += page.len();
            // The compressor's buffer has room for the worst case.
            self.pages.push(page.as_slice().to_vec());
        }
    }

    fn events(&self) -> impl Iterator<Item = Event> {
        let mut codec = Codec::default();
        let closed = self.pages.iter().map(|page| zstd::decode_all(&page[..]).unwrap_or_default());
        closed.chain([self.open_page.clone()]).flat_map(move |page| {
            let mut rest = &page[..];
            Vec::from_iter(std::iter::from_fn(|| codec.decode(&mut rest).ok()))
        })
    }
}

/// A copy of a journal, still compressed: as events it could be a hundred times the size.
pub struct Excerpt {
    generations: Vec<Generation>,
    ended_ns: u64,
}

impl Excerpt {
    pub fn events(&self) -> impl Iterator<Item = Event> {
        let first = &self.generations[0];
        let checkpoint =
            first.checkpoint.iter().map(|what| Event { at_ns: first.began_ns, what: what.clone() });
        let ended = Event { at_ns: self.ended_ns, what: What::Ended { exit_code: None } };
        checkpoint.chain(self.generations.iter().flat_map(Generation::events)).chain([ended])
    }
}

pub struct Journal {
    older: Option<Generation>,
    newer: Generation,
    /// The newer generation's.
    codec: Codec,
    host_facts: Vec<What>,
    /// Each live process's, and when it started.
    process_facts: BTreeMap<Pid, (u64, Vec<What>)>,
    /// Of the `Began` event.
    began_ns: u64,
}

impl Journal {
    pub fn new(began_ns: u64) -> Self {
        Self {
            older: None,
            newer: Generation { began_ns, ..Generation::default() },
            codec: Codec::default(),
            host_facts: Vec::new(),
            process_facts: BTreeMap::new(),
            began_ns,
        }
    }

    pub fn add(&mut self, event: &Event) {
        self.codec.encode(event, &mut self.newer.open_page);
        if self.newer.open_page.len() >= PAGE_BYTES {
            self.newer.close_page();
        }
        self.note_fact(event);
    }

    /// Compresses what is not yet, since no more is expected.
    pub fn shrink(&mut self) {
        self.newer.close_page();
    }

    /// Of its events, which is what [`Self::rotate`] can give back.
    pub fn bytes(&self) -> usize {
        self.generations().map(|generation| generation.stored_bytes + generation.open_page.len()).sum()
    }

    pub fn is_due_to_rotate(&self, now_ns: u64) -> bool {
        self.newer.stored_bytes >= GENERATION_BYTES
            || now_ns.saturating_sub(self.newer.began_ns) >= GENERATION_NS
    }

    /// Whether an event of that time may go at the next rotation.
    pub fn is_about_to_lose(&self, at_ns: u64) -> bool {
        self.older.is_some() && at_ns <= self.newer.began_ns
    }

    pub fn excerpt(&self, ended_ns: u64) -> Excerpt {
        Excerpt { generations: self.generations().cloned().collect(), ended_ns }
    }

    /// Drops the older generation, and begins a new one.
    pub fn rotate(&mut self, at_ns: u64) {
        let mut processes: Vec<_> = self.process_facts.values().collect();
        processes.sort_by_key(|(started_ns, _)| *started_ns);
        let facts = self.host_facts.iter().chain(processes.into_iter().flat_map(|(_, facts)| facts));
        let mut checkpoint: Vec<What> = facts.cloned().collect();
        if let Some(What::Began(run)) = checkpoint.first_mut() {
            run.began_unix_ns += at_ns.saturating_sub(self.began_ns);
            run.is_attached = true;
        }
        self.newer.close_page();
        self.codec = Codec::default();
        let next = Generation { began_ns: at_ns, checkpoint, ..Generation::default() };
        self.older = Some(std::mem::replace(&mut self.newer, next));
    }

    fn generations(&self) -> impl Iterator<Item = &Generation> {
        self.older.iter().chain([&self.newer])
    }

    /// Keeps what a later checkpoint must repeat.
    fn note_fact(&mut self, event: &Event) {
        let (pid, fact) = match &event.what {
            What::Began(_) | What::Source { .. } | What::Driver { .. } | What::DeviceFault { .. } => {
                return remember(&mut self.host_facts, &event.what);
            }
            // The first of each vendor's has every device, and so each one's capacity.
            What::DeviceTotals { .. } if event.at_ns == self.began_ns => {
                return remember(&mut self.host_facts, &event.what);
            }
            What::Process { pid, change } => match change {
                ProcessChange::Exited => return drop(self.process_facts.remove(pid)),
                ProcessChange::Started { .. } => {
                    return drop(self.process_facts.insert(*pid, (event.at_ns, vec![event.what.clone()])));
                }
                ProcessChange::Executed(_) => {
                    self.process_facts.get_mut(pid).into_iter().for_each(|(_, facts)| facts.truncate(1));
                    (pid, event.what.clone())
                }
                &ProcessChange::Torch(vendor, TorchCoverage::Followed { sees_resets, sees_errors, .. }) => {
                    let coverage = TorchCoverage::Followed { sees_resets, sees_errors, was_running: true };
                    (pid, What::Process { pid: *pid, change: ProcessChange::Torch(vendor, coverage) })
                }
                ProcessChange::ThreadExited(_)
                | ProcessChange::Resident(_)
                | ProcessChange::KilledForMemory => return,
                _ => (pid, event.what.clone()),
            },
            What::Call(TracedCall { pid, vendor, call, .. }) => {
                let late = What::Process {
                    pid: *pid,
                    change: ProcessChange::ProbedLate(*vendor, Lateness::Attached),
                };
                self.process_facts.get_mut(pid).into_iter().for_each(|(_, facts)| remember(facts, &late));
                if !matches!(
                    call,
                    Call::Identify { .. }
                        | Call::Locate { .. }
                        | Call::Context(ContextCall::RetainPrimary { .. })
                ) {
                    return;
                }
                (pid, event.what.clone())
            }
            _ => return,
        };
        self.process_facts.get_mut(pid).into_iter().for_each(|(_, facts)| remember(facts, &fact));
    }
}

fn remember(facts: &mut Vec<What>, fact: &What) {
    if facts.len() < MAX_FACTS && !facts.contains(fact) {
        facts.push(fact.clone());
    }
}
