//! Revises a failure by the poll after it: a neighbour or a context may have come since the one before.

use super::{AFTERMATH_NS, Occupant};
use crate::{
    ledger::Ledger,
    model::{call::Call, event::TracedCall},
};

fn outside_bytes(others: &[Occupant]) -> u64 {
    others.iter().filter(|other| !other.is_in_job).map(|other| other.bytes).sum()
}

impl Ledger {
    /// The poll ran from `began_ns` to `at_ns`.
    pub(in crate::ledger) fn revise_failures(&mut self, began_ns: u64, at_ns: u64) {
        for position in 0..self.failures.listed.len() {
            let entry = &self.failures.listed[position];
            if !entry.awaits_charges || began_ns < entry.first_at_ns {
                continue;
            }
            if began_ns - entry.first_at_ns >= AFTERMATH_NS {
                self.failures.listed[position].awaits_charges = false;
            } else if entry.unplaced.is_none() {
                self.revise_outsiders(position);
                self.revise_usage(position, at_ns);
            }
        }
    }

    /// A job often asks for less at once, and a poll during that call takes it for context.
    pub(in crate::ledger) fn correct_revisions(&mut self, traced: &TracedCall) {
        if traced.entered_ns >= self.failures.revised_ns
            || !matches!(traced.call, Call::Allocate { .. } | Call::Create { .. })
        {
            return;
        }
        for position in 0..self.failures.listed.len() {
            let entry = &mut self.failures.listed[position];
            if entry.pid == traced.pid
                && let Some((polled_ns, before)) =
                    entry.revised.take_if(|(polled_ns, _)| traced.entered_ns < *polled_ns)
            {
                entry.usage = before;
                self.revise_usage(position, polled_ns);
            }
        }
    }

    fn revise_outsiders(&mut self, position: usize) {
        let outsiders = self.outsiders_on(self.failures.listed[position].device);
        let others = &mut self.failures.listed[position].others;
        if outside_bytes(&outsiders) > outside_bytes(others) {
            others.retain(|other| other.is_in_job);
            others.extend(outsiders);
        }
    }

    fn revise_usage(&mut self, position: usize, polled_ns: u64) {
        let entry = &self.failures.listed[position];
        let vendor = self.totals.devices[entry.device].listing.as_ref().map(|(vendor, _)| *vendor);
        let gpu = self.gpus(entry.pid).iter().find(|gpu| Some(gpu.vendor) == vendor);
        let charged = gpu.filter(|gpu| gpu.was_charged_since(entry.first_at_ns) && !gpu.wants_charges());
        // A poll that overlaps the job's next calls is of no use, and a later one may be.
        let awaits_charges = gpu.is_some() && charged.is_none();
        let usage = charged.map(|gpu| gpu.usage(Some(entry.device)));
        let entry = &mut self.failures.listed[position];
        entry.awaits_charges = awaits_charges;
        let Some(now) = usage.filter(|now| now.charged_processes > 0) else { return };
        (entry.revised, self.failures.revised_ns) =
            (Some((polled_ns, entry.usage)), polled_ns.max(self.failures.revised_ns));
        let then = &mut entry.usage;
        let revised_bytes = then.footprint_bytes + (now.charged_bytes - now.footprint_bytes).max(0);
        // The figure carried up to the failure is too low if a call was under way at the poll before.
        // So may this one be if the job has grown, and after frees it may hold a pool's slack.
        if then.charged_processes == 0 || now.footprint_bytes == then.footprint_bytes {
            (then.charged_bytes, then.charged_processes) = (revised_bytes, 1);
        } else if now.footprint_bytes > then.footprint_bytes {
            then.charged_bytes = then.charged_bytes.max(revised_bytes);
        }
    }
}
