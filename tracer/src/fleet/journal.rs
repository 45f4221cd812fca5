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

#[derive(Default)]
struct Generation {
    began_ns: u64,
    checkpoint: Vec<What>,
    codec: Codec,
    /// Compressed.
    pages: Vec<Vec<u8>>,
    stored_bytes: usize,
    open_page: Vec<u8>,
}

pub struct Journal {
    older: Option<Generation>,
    newer: Generation,
    host_facts: Vec<What>,
    /// Each live process's, and its place in the order of starting.
    process_facts: BTreeMap<Pid, (u64, Vec<What>)>,
    /// Of the `Began` event.
    began_ns: u64,
}

impl Journal {
    pub fn new(began_ns: u64) -> Self {
        let newer = Generation { began_ns, ..Generation::default() };
        Self { older: None, newer, host_facts: Vec::new(), process_facts: BTreeMap::new(), began_ns }
    }

    pub fn add(&mut self, event: &Event) {
        let Generation { codec, pages, stored_bytes, open_page, .. } = &mut self.newer;
        codec.encode(event, open_page);
        if open_page.len() >= PAGE_BYTES {
            let page = zstd::bulk::compress(&std::mem::take(open_page), 1).unwrap_or_default();
            *stored_bytes += page.len();
            pages.push(page.as_slice().to_vec());
        }
        self.note_fact(event);
        if self.newer.stored_bytes >= GENERATION_BYTES {
            self.rotate(event.at_ns);
        }
    }

    pub fn tick(&mut self, now_ns: u64) {
        if now_ns.saturating_sub(self.newer.began_ns) >= GENERATION_NS {
            self.rotate(now_ns);
        }
    }

    pub fn events(&self) -> Vec<Event> {
        let first = self.older.as_ref().unwrap_or(&self.newer);
        let mut events: Vec<_> =
            first.checkpoint.iter().map(|what| Event { at_ns: first.began_ns, what: what.clone() }).collect();
        for generation in self.older.iter().chain([&self.newer]) {
            let mut bytes: Vec<u8> = generation
                .pages
                .iter()
                .flat_map(|page| zstd::decode_all(&page[..]).unwrap_or_default())
                .collect();
            bytes.extend(&generation.open_page);
            let (mut codec, mut rest) = (Codec::default(), &bytes[..]);
            events.extend(std::iter::from_fn(|| codec.decode(&mut rest).ok()));
        }
        events
    }

    fn rotate(&mut self, at_ns: u64) {
        let mut processes: Vec<_> = self.process_facts.values().collect();
        processes.sort_by_key(|(started_ns, _)| *started_ns);
        let facts = self.host_facts.iter().chain(processes.into_iter().flat_map(|(_, facts)| facts));
        let mut checkpoint: Vec<What> = facts.cloned().collect();
        if let Some(What::Began(run)) = checkpoint.first_mut() {
            run.began_unix_ns += at_ns.saturating_sub(self.began_ns);
        }
        self.older = Some(std::mem::replace(
            &mut self.newer,
            Generation { began_ns: at_ns, checkpoint, ..Generation::default() },
        ));
    }

    /// Keeps what a later checkpoint must repeat.
    fn note_fact(&mut self, event: &Event) {
        let (pid, fact) = match &event.what {
            What::Began(_) | What::Source { .. } | What::Driver { .. } => {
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
