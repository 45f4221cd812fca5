//! A bounded list of the allocations that were refused.

use super::devices::DeviceId;
use crate::model::{Pid, call::Failure};

/// A job that retries with ever smaller sizes fails a few dozen times; this is well above that.
const MAX_LISTED: usize = 256;

#[derive(Clone, Debug)]
pub struct FailureEntry {
    pub pid: Pid,
    pub device: DeviceId,
    pub failure: Failure,
    pub first_at_ns: u64,
    pub count: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Failures {
    pub listed: Vec<FailureEntry>,
    pub omitted: u64,
}

impl Failures {
    /// Identical failures share an entry.
    pub fn add(&mut self, pid: Pid, device: DeviceId, failure: Failure, at_ns: u64) {
        let mut newest_first = self.listed.iter_mut().rev();
        if let Some(entry) =
            newest_first.find(|entry| (entry.pid, entry.device) == (pid, device) && entry.failure == failure)
        {
            entry.count += 1;
        } else if self.listed.len() < MAX_LISTED {
            self.listed.push(FailureEntry { pid, device, failure, first_at_ns: at_ns, count: 1 });
        } else {
            self.omitted += 1;
        }
    }
}
