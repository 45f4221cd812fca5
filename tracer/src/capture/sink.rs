//! Where every source's events meet, in order of time.

use parking_lot::Mutex;

use super::{Settings, clock::now_ns, probes::ring::Ring};
use crate::{
    fleet::Fleet,
    ledger::Ledger,
    model::{
        Pid,
        event::{Event, ProcessChange, What},
        host::Source,
    },
    recording::Recorder,
};

/// The lock is held only to apply events, never across a call to a driver or a traced process.
pub struct Sink(Mutex<Inner>);

struct Inner {
    books: Books,
    ring: Option<Ring>,
    is_closed: bool,
}

/// Everything that takes events. All get the same ones, so a replay equals the live run.
struct Books {
    ledger: Ledger,
    recorders: Vec<Recorder>,
    fleet: Option<Fleet>,
}

impl Books {
    fn apply(&mut self, event: Event) {
        self.recorders.iter().for_each(|recorder| recorder.record(&event));
        if let Some(fleet) = &mut self.fleet {
            fleet.route(&event, &self.ledger);
        }
        self.ledger.apply(event);
    }
}

impl Inner {
    fn catch_up(&mut self, until_ns: u64) {
        if let Some(ring) = &mut self.ring {
            ring.drain(until_ns, |event| self.books.apply(event));
        }
    }
}

impl Sink {
    pub fn new(settings: &Settings) -> Self {
        let mut ledger = Ledger::within(settings.window.clone());
        ledger.tree.keeps_few = settings.fleet.is_some();
        let books =
            Books { ledger, recorders: settings.recorders.clone(), fleet: settings.fleet.map(Fleet::new) };
        Self(Mutex::new(Inner { books, ring: None, is_closed: false }))
    }

    /// None unless the whole host is traced.
    pub fn with_fleet<T>(&self, work: impl FnOnce(&mut Fleet, &Ledger) -> T) -> Option<T> {
        let mut inner = self.0.lock();
        if !inner.is_closed {
            inner.catch_up(now_ns());
        }
        let Books { fleet, ledger, .. } = &mut inner.books;
        Some(work(fleet.as_mut()?, ledger))
    }

    pub fn connect(&self, ring: Ring) {
        self.0.lock().ring = Some(ring);
    }

    /// Stamps an event and applies it after all that the kernel has recorded before it.
    pub fn submit(&self, what: What) {
        let at_ns = now_ns();
        let mut inner = self.0.lock();
        if !inner.is_closed {
            inner.catch_up(at_ns);
            inner.is_closed = matches!(what, What::Ended { .. });
            inner.books.apply(Event { at_ns, what });
        }
    }

    pub fn process(&self, pid: Pid, change: ProcessChange) {
        self.submit(What::Process { pid, change });
    }

    pub fn source(&self, source: Source, problem: Option<String>) {
        self.submit(What::Source { source, problem });
    }

    /// Reads the ledger, once it is up to date with the kernel.
    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        let mut inner = self.0.lock();
        if !inner.is_closed {
            inner.catch_up(now_ns());
        }
        read(&inner.books.ledger)
    }

    /// The live processes, parents before their children.
    pub fn live_pids(&self) -> Vec<Pid> {
        let mut live: Vec<_> = self
            .read(|ledger| ledger.tree.live.iter().map(|(pid, live)| (live.process.serial, *pid)).collect());
        live.sort_unstable();
        live.into_iter().map(|(_, pid)| pid).collect()
    }
}
