//! Rations the polls of a driver's process lists.
//!
//! They take a lock that the job's own calls need, and polling them faster has stalled jobs.

const MIN_INTERVAL_NS: u64 = 500_000_000;
/// A list that comes early is paid off in this long.
const EARLY_COST_NS: u64 = 10_000_000_000;
/// How many may be owed for new contexts.
const EARLY_FOR_CONTEXTS: u64 = 4;
/// More, so that a busy start-up cannot leave a failure unexplained.
const EARLY_FOR_FAILURES: u64 = 6;

#[derive(Clone, Copy)]
pub enum Need {
    Routine,
    Context,
    Failure,
    /// The first or last reading of a run.
    Demand,
}

pub struct ListSchedule {
    interval_ns: u64,
    due_ns: u64,
    repaid_ns: u64,
}

impl ListSchedule {
    pub fn new(interval_ns: u64) -> Self {
        Self { interval_ns: interval_ns.max(MIN_INTERVAL_NS), due_ns: 0, repaid_ns: 0 }
    }

    /// Whether to list now. If so, the list is taken to be made.
    pub fn grant(&mut self, need: Need, now_ns: u64) -> bool {
        let early_lists = match need {
            Need::Routine => Some(0),
            Need::Context => Some(EARLY_FOR_CONTEXTS),
            Need::Failure => Some(EARLY_FOR_FAILURES),
            Need::Demand => None,
        };
        if let Some(early_lists) = early_lists.filter(|_| now_ns < self.due_ns) {
            let repaid_ns = self.repaid_ns.max(now_ns) + EARLY_COST_NS;
            if repaid_ns > now_ns + early_lists * EARLY_COST_NS {
                return false;
            }
            self.repaid_ns = repaid_ns;
        }
        self.due_ns = now_ns + self.interval_ns;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND_NS: u64 = 1_000_000;

    /// When asked at each of those milliseconds.
    fn granted(schedule: &mut ListSchedule, need: Need, milliseconds: std::ops::Range<u64>) -> usize {
        milliseconds.filter(|at| schedule.grant(need, at * MILLISECOND_NS)).count()
    }

    #[test]
    fn new_contexts_cannot_use_up_a_failures_share() {
        let mut schedule = ListSchedule::new(0);
        assert_eq!(granted(&mut schedule, Need::Routine, 0..100), 1);
        assert_eq!(granted(&mut schedule, Need::Context, 100..200), 4);
        assert_eq!(granted(&mut schedule, Need::Failure, 200..300), 2);
        assert_eq!(granted(&mut schedule, Need::Demand, 300..303), 3);
    }

    #[test]
    fn a_job_that_fails_without_end_adds_one_list_in_ten_seconds() {
        let mut schedule = ListSchedule::new(3_600_000 * MILLISECOND_NS);
        assert_eq!(granted(&mut schedule, Need::Failure, 0..5_000), 1 + 6);
        assert_eq!(granted(&mut schedule, Need::Failure, 5_000..65_000), 6);
    }
}
