//! Unwinds native stacks on a thread of their own, so that the ring's reader never waits for a file.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
        mpsc,
    },
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{StackNumbers, native::Unwinder};
use crate::{
    capture::{discover::mapping::Mapping, sink::Sink, spawn},
    model::{Pid, event::What, stack::SampleId},
};

/// Copies waiting to be unwound; later ones go without a native stack.
const MAX_WAITING: u32 = 1024;
/// The kernel's word of a library can come after the first call from it, and after the process's
/// exit. So a process's records wait this long, and no longer, for its mappings.
const MAPPING_DELAY: Duration = Duration::from_millis(50);

enum Task {
    Mapped(Mapping),
    Unwind(Pid, SampleId, Vec<u8>),
    Forget(Pid),
    Flush(mpsc::Sender<()>),
}

#[derive(Default)]
struct Counts {
    submitted: AtomicU32,
    done: AtomicU32,
}

#[derive(Clone)]
pub struct Unwinding {
    tasks: mpsc::Sender<Task>,
    counts: Arc<Counts>,
}

impl Unwinding {
    pub fn start(sink: &Arc<Sink>, numbers: Arc<StackNumbers>) -> Result<Self> {
        let (tasks, queue) = mpsc::channel();
        let counts = Arc::new(Counts::default());
        let shared = counts.clone();
        spawn("unwinder", sink, move |sink| run(&queue, &shared, &numbers, sink))?;
        Ok(Self { tasks, counts })
    }

    pub fn mapped(&self, mapping: Mapping) {
        let _ = self.tasks.send(Task::Mapped(mapping));
    }

    /// Only the ring's reader calls this.
    pub fn submit(&self, pid: Pid, record: &[u8]) -> Option<SampleId> {
        let sample = self.counts.submitted.load(Relaxed);
        if sample == SampleId::MAX || sample - self.counts.done.load(Relaxed) >= MAX_WAITING {
            return None;
        }
        self.counts.submitted.store(sample + 1, Relaxed);
        self.tasks.send(Task::Unwind(pid, sample, record.to_vec())).ok().map(|()| sample)
    }

    pub fn forget(&self, pid: Pid) {
        let _ = self.tasks.send(Task::Forget(pid));
    }

    /// Waits until everything submitted so far is in the ledger.
    pub fn flush(&self, patience: Duration) {
        let (answer, answered) = mpsc::channel();
        drop(self.tasks.send(Task::Flush(answer)));
        let _ = answered.recv_timeout(patience);
    }
}

/// Whether the process has exited or exec'd since the task at the front.
fn has_ended(waiting: &VecDeque<(Instant, Task)>, pid: Pid) -> bool {
    waiting.iter().any(|(_, task)| matches!(task, Task::Forget(ended) if *ended == pid))
}

fn run(queue: &mpsc::Receiver<Task>, counts: &Counts, numbers: &StackNumbers, sink: &Sink) {
    let mut unwinder = Unwinder::default();
    let mut waiting = VecDeque::<(Instant, Task)>::new();
    loop {
        let patience =
            waiting.front().map_or(Duration::MAX, |(due, _)| due.saturating_duration_since(Instant::now()));
        match queue.recv_timeout(patience) {
            // One that follows an exec belongs to the new program, and must wait its turn.
            Ok(Task::Mapped(mapping)) if !has_ended(&waiting, mapping.pid) => unwinder.mapped(mapping),
            Ok(task) => waiting.push_back((Instant::now() + MAPPING_DELAY, task)),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        }
        while let Some((_, task)) = waiting.pop_front_if(|(due, _)| *due <= Instant::now()) {
            match task {
                Task::Mapped(mapping) => unwinder.mapped(mapping),
                Task::Forget(pid) => unwinder.forget(pid),
                Task::Flush(answer) => answer.send(()).unwrap_or_default(),
                Task::Unwind(pid, sample, record) => {
                    let mut stack = unwinder.unwind(pid, &record);
                    // The thread that passes mappings on may be held up by a large library.
                    if stack.frames.is_empty() && !has_ended(&waiting, pid) {
                        Mapping::all_of(pid).into_iter().for_each(|mapping| unwinder.mapped(mapping));
                        stack = unwinder.unwind(pid, &record);
                    }
                    if let Some((stack, definition)) = numbers.number(stack) {
                        definition.into_iter().for_each(|definition| sink.submit(definition));
                        sink.submit(What::Unwound { sample, stack });
                    }
                    counts.done.fetch_add(1, Relaxed);
                }
            }
        }
    }
}
