//! Reads Intel's xe and i915 drivers, which say what each client holds and little of the whole card.

use std::collections::BTreeMap;

use procfs::{Current, Meminfo};

use super::{
    drivers::{Driver, Opened},
    drm::{
        self, Card, Faults,
        clients::{self, Client, Search},
    },
};
use crate::{
    capture::{clock::now_ns, sink::Sink},
    model::{
        event::{Charge, DeviceFault, DeviceTotal, What},
        host::{DeviceMemory, Source, Vendor},
    },
};

/// Where every integrated GPU of Intel's sits.
const INTEGRATED_BUS_ID: &str = "0000:00:02.0";
const SUMMED: &str =
    "Intel's driver gives no total, so this is the sum over the processes that gputrace has found";
const NO_CAPACITY: &str = "the card's size is not published; that takes xe and the dmem cgroup controller, or Intel's own build of i915";

pub fn open() -> Result<Option<Opened>, String> {
    let mut cards = Card::all(&["xe", "i915"]);
    if cards.is_empty() {
        return Ok(None);
    }
    for card in &mut cards {
        card.shares_host_memory = card.bus_id.as_deref() == Some(INTEGRATED_BUS_ID);
    }
    let devices = cards.iter().zip(0..).map(|(card, index)| card.describe("Intel", Some(index))).collect();
    let poller = Poller {
        capacities_bytes: cards.iter().map(capacity_bytes).collect(),
        cards,
        members: Search::default(),
        outsiders: Search::default(),
        clients: Vec::new(),
        totals: Vec::new(),
        faults: Faults::new(Vendor::Intel),
    };
    Ok(Some(Opened { version: None, cuda_version: None, devices, driver: Box::new(poller) }))
}

fn capacity_bytes(card: &Card) -> Result<u64, String> {
    if card.shares_host_memory {
        return Meminfo::current().map(|memory| memory.mem_total).map_err(|error| error.to_string());
    }
    let bytes = if card.driver.as_deref() == Some("xe") {
        xe_capacity_bytes(card)
    } else {
        i915_capacity_bytes(card)?
    };
    if bytes == 0 { Err(NO_CAPACITY.to_owned()) } else { Ok(bytes) }
}

/// From lines such as `drm/0000:03:00.0/vram0 8514437120`.
fn xe_capacity_bytes(card: &Card) -> u64 {
    let start = format!("drm/{}/vram", card.bus_id.as_deref().unwrap_or_default());
    let regions = std::fs::read_to_string("/sys/fs/cgroup/dmem.capacity").unwrap_or_default();
    let sizes = regions.lines().filter_map(|line| line.strip_prefix(&start)?.split_once(' ')?.1.parse().ok());
    sizes.fold(0, u64::saturating_add)
}

/// Only Intel's own build of the module has this file, which gives the size of one tile.
fn i915_capacity_bytes(card: &Card) -> Result<u64, String> {
    let node_bytes = |number| {
        let node = card.path(&format!("device/drm/card{number}"));
        let tiles = drm::numbered(node.join("gt"), "gt").len().max(1) as u64;
        Ok(drm::read_number(node.join("lmem_total_bytes"))?.unwrap_or(0) * tiles)
    };
    drm::numbered(card.path("device/drm"), "card").into_iter().map(node_bytes).sum()
}

struct Poller {
    cards: Vec<Card>,
    capacities_bytes: Vec<Result<u64, String>>,
    members: Search,
    outsiders: Search,
    /// As of the last list, like the totals.
    clients: Vec<Client>,
    totals: Vec<DeviceTotal>,
    faults: Faults,
}

impl Poller {
    fn memory(&self, card: usize, clients: &[&Client]) -> Result<DeviceMemory, String> {
        let is_shared = self.cards[card].shares_host_memory;
        let used_bytes: Option<u64> = clients.iter().map(|it| it.info.resident_bytes(is_shared)).sum();
        let used_bytes =
            used_bytes.ok_or("a client's fdinfo gives no usable size; i915 has sizes from Linux 6.8")?;
        Ok(drm::memory(self.capacities_bytes[card].clone()?, used_bytes))
    }

    /// That of the busiest class of engine.
    fn utilisation_percent(&self, card: usize, clients: &[&Client]) -> Option<u32> {
        if self.cards[card].is_asleep() {
            return Some(0);
        }
        let mut shares = BTreeMap::<&str, f64>::new();
        for client in clients {
            let Some(earlier) = self.clients.iter().find(|earlier| earlier.is_same(client)) else { continue };
            let elapsed_ns = client.read_ns.saturating_sub(earlier.read_ns);
            for (engine, share) in client.info.busy_shares(&earlier.info, elapsed_ns) {
                *shares.entry(engine).or_default() += share;
            }
        }
        shares.into_values().map(|share| (share.min(1.0) * 100.0).round() as u32).max()
    }
}

impl Driver for Poller {
    fn read_totals(&mut self, sink: &Sink) {
        if !self.totals.is_empty() {
            sink.submit(What::DeviceTotals {
                vendor: Vendor::Intel,
                totals: std::mem::take(&mut self.totals),
            });
        }
    }

    fn list(&mut self, sink: &Sink) {
        let began_ns = now_ns();
        let members = clients::members(sink, Vendor::Intel);
        let mut clients = self.members.among_members(&members, &self.cards);
        let mut charges = clients::charges(&clients, &self.cards);
        // Most hosts with such a card run their jobs on another, and should pay nothing for it.
        if !clients.is_empty() {
            let mut others = self.outsiders.among_outsiders(&members, &self.cards);
            others.retain(|other| !clients.iter().any(|client| client.is_same(other)));
            // They are found a few at a time, so that one which is named would seem to have grown.
            let unnamed = |charge| Charge { pid: 0, ..charge };
            charges.extend(clients::charges(&others, &self.cards).into_iter().map(unnamed));
            clients.extend(others);
        }
        self.totals.clear();
        for card in 0..self.cards.len() {
            let on_card: Vec<_> = clients.iter().filter(|client| client.card == card).collect();
            if on_card.is_empty() {
                continue;
            }
            let (device, memory) = (self.cards[card].key, self.memory(card, &on_card));
            let reason = memory.clone().err().unwrap_or_else(|| SUMMED.to_owned());
            self.faults.report(sink, device, DeviceFault::Memory, reason);
            let utilisation_percent = self.utilisation_percent(card, &on_card);
            self.totals.push(DeviceTotal { device, memory: memory.ok(), utilisation_percent });
        }
        self.clients = clients;
        sink.source(Source::IntelDriver, None);
        sink.submit(What::Charges { vendor: Vendor::Intel, began_ns, charges });
    }
}
