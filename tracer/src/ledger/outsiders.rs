//! Processes outside the tree that hold GPU memory.

use std::collections::BTreeMap;

use crate::model::{Pid, event::Charge, host::Vendor};

/// Past this many, the one that gained least is forgotten.
const MAX_REMEMBERED: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Outsider {
    pub name: Option<String>,
    first_bytes: u64,
    /// The most that it held beyond what it had when tracing began.
    pub gained_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Outsiders {
    pub seen: BTreeMap<Pid, Outsider>,
    /// What they held at each vendor's latest poll.
    pub latest: [Vec<Charge>; Vendor::ALL.len()],
    has_baseline: [bool; Vendor::ALL.len()],
}

impl Outsiders {
    pub fn read(&mut self, vendor: Vendor, latest: Vec<Charge>) {
        self.latest[vendor as usize] = latest;
        let charges = &self.latest[vendor as usize];
        let mut holdings = BTreeMap::<Pid, (u64, &Option<String>)>::new();
        for charge in charges.iter().filter(|charge| charge.pid != 0) {
            holdings.entry(charge.pid).or_insert((0, &charge.name)).0 += charge.bytes.unwrap_or(0);
        }
        for (pid, (bytes, name)) in holdings {
            let first_bytes = if self.has_baseline[vendor as usize] { 0 } else { bytes };
            let outsider = self.seen.entry(pid).or_insert_with(|| Outsider {
                name: name.clone(),
                first_bytes,
                gained_bytes: 0,
            });
            outsider.gained_bytes = outsider.gained_bytes.max(bytes.saturating_sub(outsider.first_bytes));
        }
        self.has_baseline[vendor as usize] = true;
        while self.seen.len() > MAX_REMEMBERED.max(charges.len()) {
            let gone = self.seen.iter().filter(|(pid, _)| charges.iter().all(|charge| charge.pid != **pid));
            let Some((&least, _)) = gone.min_by_key(|(_, outsider)| outsider.gained_bytes) else { break };
            self.seen.remove(&least);
        }
    }
}
