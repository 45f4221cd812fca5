//! The one clock that every source is stamped with, and pacing by it.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The same clock as the kernel programs'.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Spaces out a piece of work whose cost grows with the job, so that it stays cheap.
pub struct Pacer {
    interval_ns: u64,
    due_ns: u64,
}

impl Pacer {
    /// The work takes at most one part in this many of the time.
    const DUTY: u64 = 400;

    pub fn new(interval: Duration) -> Self {
        Self { interval_ns: interval.as_nanos() as u64, due_ns: 0 }
    }

    pub fn until_due(&self) -> Duration {
        Duration::from_nanos(self.due_ns.saturating_sub(now_ns()))
    }

    pub fn run_if_due(&mut self, work: impl FnOnce()) {
        let began_ns = now_ns();
        if began_ns >= self.due_ns {
            // Time spent waiting for a CPU is no cost, and would only make a busy host sample less.
            let cpu_ns = thread_cpu_ns();
            work();
            self.due_ns = began_ns + self.interval_ns.max((thread_cpu_ns() - cpu_ns) * Self::DUTY);
        }
    }
}

pub fn thread_cpu_ns() -> u64 {
    let spent = clock_gettime(ClockId::ThreadCPUTime);
    spent.tv_sec as u64 * 1_000_000_000 + spent.tv_nsec as u64
}
