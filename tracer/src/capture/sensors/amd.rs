//! Reads AMD's driver: each card from sysfs, and each process from KFD or else from fdinfo.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use super::{
    drivers::{Driver, Opened},
    drm::{
        self, Card, Faults,
        clients::{self, Member, Search},
    },
    host,
    kfd::{self, Node},
};
use crate::{
    capture::{clock::now_ns, program, sink::Sink},
    model::{
        Pid,
        event::{Charge, DeviceFault, DeviceTotal, What},
        host::{Device, DeviceMemory, Source, Vendor},
    },
};

/// Keys are render minors. These mark a partitioned card, and a node whose minor is unreadable.
const WHOLE_CARD: u32 = 1 << 30;
const NO_MINOR: u32 = 1 << 29;

pub fn open() -> Result<Option<Opened>, String> {
    let mut nodes = kfd::nodes();
    // An unreadable node keeps its place, or those after it would take the wrong ordinals.
    let card = |(node, position): (&Node, u32)| {
        let mut card = Card::at(node.render_minor().unwrap_or(NO_MINOR | position));
        card.shares_host_memory = node.is_apu();
        card
    };
    let mut cards: Vec<Card> = nodes.iter().zip(0..).map(card).collect();
    if nodes.is_empty() {
        cards = Card::all(&["amdgpu"]);
        nodes.resize_with(cards.len(), Node::default);
    }
    if cards.is_empty() {
        return Ok(None);
    }
    let (devices, metered) = describe(&nodes, &cards);
    let poller = Poller {
        gpu_ids: nodes.iter().map(|node| node.gpu_id).collect::<Option<_>>().unwrap_or_default(),
        cards,
        metered,
        is_on_host: host::is_in_first_pid_namespace(),
        search: Search::default(),
        in_use: BTreeSet::new(),
        faults: Faults::new(Vendor::Amd),
    };
    // Only AMD's own build of the module has a version.
    let version = fs::read_to_string("/sys/module/amdgpu/version").ok().map(|text| text.trim().to_owned());
    Ok(Some(Opened { version, cuda_version: None, devices, driver: Box::new(poller) }))
}

/// The devices, and the whole cards, each with the keys of the devices through which it is used.
fn describe(nodes: &[Node], cards: &[Card]) -> (Vec<Device>, Vec<(Card, Vec<u32>)>) {
    let (mut devices, mut metered) = (Vec::new(), Vec::new());
    for ((node, card), index) in nodes.iter().zip(cards).zip(0..) {
        let mut device = card.describe("AMD", Some(index));
        let in_slot =
            nodes.iter().zip(cards).filter(|(it, _)| it.slot().is_some() && it.slot() == node.slot());
        let in_slot: Vec<&Card> = in_slot.map(|(_, card)| card).collect();
        // Virtual functions share a slot too, but each is a PCI device with figures of its own.
        if in_slot.len() < 2 || in_slot.iter().all(|card| card.bus_id.is_some()) {
            metered.push((card.clone(), vec![card.key]));
        } else if card.bus_id.is_some() {
            // The first partition's files describe the whole card.
            let mut whole = card.clone();
            whole.key |= WHOLE_CARD;
            devices.push(Device { is_partitioned: true, ..whole.describe("AMD", None) });
            metered.push((whole, in_slot.iter().map(|card| card.key).collect()));
            let mut partition = card.clone();
            partition.bus_id = None;
            device = partition.describe("AMD", Some(index));
        }
        // Partitions share their card's id, or in newer kernels have their own.
        let is_unique = |id: &u64| nodes.iter().filter(|other| other.unique_id() == Some(*id)).count() == 1;
        if let Some(id) = node.unique_id().filter(is_unique) {
            device.uuid = format!("GPU-{id:016x}");
        }
        devices.push(device);
    }
    (devices, metered)
}

struct Poller {
    cards: Vec<Card>,
    /// KFD's name for each card; empty unless all are known.
    gpu_ids: Vec<u64>,
    metered: Vec<(Card, Vec<u32>)>,
    is_on_host: bool,
    search: Search,
    /// The devices on which the job held memory at the last list.
    in_use: BTreeSet<u32>,
    faults: Faults,
}

fn read_memory(card: &Card) -> Result<DeviceMemory, String> {
    // On an APU, what is asked for as VRAM may be placed in GTT. The MI300A has only that.
    let pools: &[&str] = match card.shares_host_memory {
        false => &["vram"],
        true if card.path("device/mem_info_vram_total").exists() => &["vram", "gtt"],
        true => &["gtt"],
    };
    let sum_bytes = |figure: &str| {
        let read = |pool| {
            let path = card.path(&format!("device/mem_info_{pool}_{figure}"));
            drm::read_number(&path)?.ok_or_else(|| format!("{} is missing", path.display()))
        };
        pools.iter().map(read).sum::<Result<u64, String>>()
    };
    Ok(drm::memory(sum_bytes("total")?, sum_bytes("used")?))
}

fn read_utilisation_percent(card: &Card, is_in_use: bool) -> Result<Option<u32>, String> {
    if card.is_asleep() {
        return Ok(Some(0));
    }
    // Each read would put off its sleep.
    if !is_in_use && card.may_sleep() {
        return Ok(None);
    }
    let path = card.path("device/gpu_busy_percent");
    match drm::read_number(&path)? {
        Some(101..) => Err(format!("{} does not hold a percentage", path.display())),
        percent => Ok(percent.map(|percent| percent as u32)),
    }
}

impl Poller {
    /// What KFD charges to a process on each device; none if it keeps no count for it.
    fn kfd_holdings(&self, host_pid: Pid) -> Option<Vec<(u32, Option<u64>)>> {
        let read = |(card, &gpu_id): (&Card, &u64)| {
            Some((card.key, kfd::vram_bytes(host_pid, gpu_id).transpose()?.ok()))
        };
        let mut holdings: Vec<_> = self.cards.iter().zip(&self.gpu_ids).filter_map(read).collect();
        if holdings.is_empty() {
            return None;
        }
        // It has a file for every GPU that it could use.
        holdings.retain(|(_, bytes)| *bytes != Some(0));
        Some(holdings)
    }
}

impl Driver for Poller {
    fn read_totals(&mut self, sink: &Sink) {
        let mut totals = Vec::new();
        for (card, keys) in &self.metered {
            let mut report = |fault, reason| self.faults.report(sink, card.key, fault, reason);
            let is_in_use = keys.iter().any(|key| self.in_use.contains(key));
            totals.push(DeviceTotal {
                device: card.key,
                memory: read_memory(card).map_err(|reason| report(DeviceFault::Memory, reason)).ok(),
                utilisation_percent: read_utilisation_percent(card, is_in_use)
                    .map_err(|reason| report(DeviceFault::Utilisation, reason))
                    .unwrap_or(None),
            });
        }
        sink.submit(What::DeviceTotals { vendor: Vendor::Amd, totals });
    }

    fn list(&mut self, sink: &Sink) {
        let began_ns = now_ns();
        let members = clients::members(sink, Vendor::Amd);
        let host_pid = |member: &Member| if self.is_on_host { Some(member.pid) } else { member.host_pid };
        let own: BTreeMap<Pid, Pid> = members.iter().filter_map(|it| Some((host_pid(it)?, it.pid))).collect();
        let (mut charges, mut counted) = (Vec::new(), BTreeSet::new());
        for host_pid in kfd::host_pids() {
            let Some(holdings) = self.kfd_holdings(host_pid) else { continue };
            let pid = own.get(&host_pid).copied().unwrap_or(if self.is_on_host { host_pid } else { 0 });
            counted.insert(pid);
            let name = program::read_name(pid);
            let charge = |(device, bytes)| Charge { device, pid, name: name.clone(), bytes };
            charges.extend(holdings.into_iter().map(charge));
        }
        // fdinfo repeats what KFD counts, also in a child that inherited the descriptor.
        let mut clients = self.search.among_members(&members, &self.cards);
        clients.retain(|client| !counted.contains(&client.pid));
        if members
            .iter()
            .any(|it| host_pid(it).is_none() && clients.iter().any(|client| client.pid == it.pid))
        {
            // One of those that KFD could not name may be this very process.
            charges.retain(|charge| charge.pid != 0);
        }
        charges.extend(clients::charges(&clients, &self.cards));
        let is_own = |charge: &&Charge| members.iter().any(|member| member.pid == charge.pid);
        self.in_use = charges.iter().filter(is_own).map(|charge| charge.device).collect();
        sink.source(Source::AmdDriver, None);
        sink.submit(What::Charges { vendor: Vendor::Amd, began_ns, charges });
    }
}
