//! The one clock that every source is stamped with, and pacing by it.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The same clock as the kernel programs'.
pub fn now_ns() -> u64 {
    read_ns(ClockId::Monotonic)
}

pub fn thread_cpu_ns() -> u64 {
    read_ns(ClockId::ThreadCPUTime)
}

pub fn read_ns(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Spaces out a piece of work whose cost grows with the job, so that it stays cheap.
pub struct Pacer {
    interval_ns: u64,
    /// In the long run the work takes at most one part in this many of the time.
    duty: u64,
    due_ns: u64,
    /// By when the work so far will have taken no more than its share of the time.
    repaid_ns: u64,
}

impl Pacer {
    const FIGURES_DUTY: u64 = 400;
    const DETAILS_DUTY: u64 = 2000;
    /// Each pause repays one part in this many of the debt, so one slow run leaves no long gap.
    const INSTALMENTS: u64 = 16;

    /// For a reading that a figure depends on.
    pub fn for_figures(interval: Duration) -> Self {
        Self { interval_ns: interval.as_nanos() as u64, duty: Self::FIGURES_DUTY, due_ns: 0, repaid_ns: 0 }
    }

    /// For one that only explains or corrects a figure.
    pub fn for_details(interval: Duration) -> Self {
        Self { duty: Self::DETAILS_DUTY, ..Self::for_figures(interval) }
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
            self.charge(began_ns, thread_cpu_ns() - cpu_ns);
        }
    }

    fn charge(&mut self, began_ns: u64, cost_ns: u64) {
        self.repaid_ns = self.repaid_ns.max(began_ns) + cost_ns * self.duty;
        self.due_ns = began_ns + self.interval_ns.max((self.repaid_ns - began_ns) / Self::INSTALMENTS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// When each run begins, at an interval of 100 ms.
    fn starts_ns(costs_ns: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let mut pacer = Pacer::for_figures(Duration::from_millis(100));
        let run = |cost_ns| {
            let began_ns = pacer.due_ns;
            pacer.charge(began_ns, cost_ns);
            began_ns
        };
        costs_ns.into_iter().map(run).collect()
    }

    #[test]
    fn cheap_work_keeps_its_interval() {
        assert_eq!(starts_ns([MS / 10; 3]), [0, 100 * MS, 200 * MS]);
    }

    #[test]
    fn one_slow_run_leaves_no_long_gap() {
        let starts_ns = starts_ns([10 * MS].into_iter().chain([MS / 10; 100]));
        assert!(starts_ns.windows(2).all(|pair| pair[1] - pair[0] <= 250 * MS), "{starts_ns:?}");
        assert_eq!(starts_ns[100] - starts_ns[99], 100 * MS);
    }

    #[test]
    fn slow_work_is_done_often_at_first_and_keeps_to_its_share_in_the_end() {
        let starts_ns = starts_ns([10 * MS; 1000]);
        assert!(starts_ns[5] < 4000 * MS, "{starts_ns:?}");
        assert!(starts_ns[999] > 980 * 10 * MS * Pacer::FIGURES_DUTY, "{starts_ns:?}");
    }
}
