//! Moves a failure to its device once that is known.
//!
//! A job can be refused its very first request, before its environment has been read.

use super::{Failures, Occupant, Site};
use crate::{
    ledger::{Ledger, devices::DeviceId, scope::Usage},
    model::{Ordinal, Pid, host::Vendor},
};

/// After this long a failure stays where it is, so that the daemon can count it.
const PATIENCE_NS: u64 = 10_000_000_000;

/// What held at the moment of the failure, for whichever device it turns out to be.
#[derive(Clone, Debug)]
pub struct Unplaced {
    vendor: Vendor,
    ordinal: Option<Ordinal>,
    /// The process's own, of all devices together.
    usage: Usage,
    others: Vec<(DeviceId, Vec<Occupant>)>,
}

impl Failures {
    /// The time of the first failure that may yet be moved.
    pub fn first_unplaced_ns(&self, now_ns: u64) -> Option<u64> {
        let unplaced = self.listed.iter().filter(|entry| entry.unplaced.is_some());
        unplaced.map(|entry| entry.first_at_ns).find(|at_ns| now_ns < at_ns + PATIENCE_NS)
    }

    /// For a process whose ordinals no longer mean what they did.
    pub fn give_up_placing(&mut self, pid: Pid) {
        self.listed.iter_mut().filter(|entry| entry.pid == pid).for_each(|entry| entry.unplaced = None);
    }
}

impl Ledger {
    pub(super) fn hold_for_placing(&self, pid: Pid, Site { vendor, ordinal, .. }: Site) -> Unplaced {
        let gpu = self.gpus(pid).iter().find(|gpu| gpu.vendor == vendor);
        let others = self.totals.listed(vendor).map(|(device, _)| (device, self.occupants(device, pid)));
        Unplaced {
            vendor,
            ordinal,
            usage: gpu.map(|gpu| gpu.usage(None)).unwrap_or_default(),
            others: others.collect(),
        }
    }

    /// To be called when more is known of which device is which.
    pub(in crate::ledger) fn place_failures(&mut self) {
        self.failures.listed.retain_mut(|entry| {
            entry.unplaced.take_if(|_| self.now_ns >= entry.first_at_ns + PATIENCE_NS);
            let Some(then) = &entry.unplaced else { return true };
            let mut gpus = self.tree.live.get(&entry.pid).into_iter().flat_map(|live| &live.gpus);
            let Some(gpu) = gpus.find(|gpu| gpu.vendor == then.vendor) else { return true };
            let Some(device) = gpu.device_of(then.ordinal) else { return true };
            let held = |usage: &Usage| (usage.footprint_bytes, usage.tensors_bytes);
            entry.usage = if gpu.uses_only(device) {
                then.usage
            } else if held(&gpu.usage(None)) == held(&then.usage) {
                gpu.usage(Some(device))
            } else {
                // Its share of the device at that moment cannot be told.
                return !self.totals.devices[device].is_excluded;
            };
            let others = then.others.iter().filter(|(own, _)| *own == device);
            entry.others = others.flat_map(|(_, others)| others.clone()).collect();
            (entry.device, entry.unplaced) = (device, None);
            !self.totals.devices[device].is_excluded
        });
    }
}
