//! Finds the processes that have a card open, at a bounded cost however many processes there are.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use super::{Card, fdinfo::Fdinfo, numbered};
use crate::{
    capture::{clock::now_ns, program, sink::Sink},
    model::{Pid, event::Charge, host::Vendor},
};

/// How many descriptors one poll looks at, in processes that are not known to use a card.
const SEARCH_DESCRIPTORS: usize = 1000;
/// What opening a process's list costs, in descriptors.
const LIST_COST: usize = 8;

pub struct Member {
    pub pid: Pid,
    pub host_pid: Option<Pid>,
    /// It has this vendor's library, or memory.
    uses_vendor: bool,
}

/// The job's live processes, parents before their children.
pub fn members(sink: &Sink, vendor: Vendor) -> Vec<Member> {
    let mut members: Vec<_> = sink.read(|ledger| {
        let live = ledger.tree.live.iter().map(|(&pid, live)| {
            let uses_vendor = live.gpus.iter().any(|gpu| gpu.vendor == vendor);
            (live.process.serial, Member { pid, host_pid: live.host_pid, uses_vendor })
        });
        live.collect()
    });
    members.sort_unstable_by_key(|(serial, _)| *serial);
    members.into_iter().map(|(_, member)| member).collect()
}

/// One opening of a card, which `dup` and `fork` may have spread over many descriptors.
#[derive(Clone)]
pub struct Client {
    pub pid: Pid,
    descriptor: u32,
    /// A position in the list of cards.
    pub card: usize,
    pub info: Fdinfo,
    pub read_ns: u64,
}

impl Client {
    pub fn is_same(&self, other: &Self) -> bool {
        self.card == other.card && self.info.client_id().is_some_and(|id| Some(id) == other.info.client_id())
    }
}

/// Follows the clients of one set of processes.
#[derive(Default)]
pub struct Search {
    /// The descriptors on a card, and the card that each one's name implies.
    descriptors: BTreeMap<Pid, Vec<(u32, usize)>>,
    /// Those not yet looked at in this round.
    waiting: Vec<Pid>,
    latest: Vec<Client>,
}

impl Search {
    /// A client that several members share is the eldest's.
    pub fn among_members(&mut self, members: &[Member], cards: &[Card]) -> Vec<Client> {
        let pids = || members.iter().map(|member| member.pid).collect::<Vec<_>>();
        self.advance(pids, cards);
        // The ledger takes the absence of such a process to mean that it holds nothing.
        for member in members.iter().filter(|member| member.uses_vendor) {
            self.look_at(member.pid, cards);
        }
        self.read(&pids(), cards)
    }

    pub fn among_outsiders(&mut self, members: &[Member], cards: &[Card]) -> Vec<Client> {
        self.advance(|| numbered("/proc", ""), cards);
        let members: BTreeSet<Pid> = members.iter().map(|member| member.pid).collect();
        let pids: Vec<Pid> = self.descriptors.keys().copied().filter(|pid| !members.contains(pid)).collect();
        self.read(&pids, cards)
    }

    fn advance(&mut self, everyone: impl FnOnce() -> Vec<Pid>, cards: &[Card]) {
        if self.waiting.is_empty() {
            // Parents first, or a child would for a while be charged with a client that it inherited.
            self.waiting = everyone();
            self.waiting.reverse();
            let alive: BTreeSet<Pid> = self.waiting.iter().copied().collect();
            self.descriptors.retain(|pid, _| alive.contains(pid));
        }
        let mut cost = 0;
        while cost < SEARCH_DESCRIPTORS
            && let Some(pid) = self.waiting.pop()
        {
            cost += LIST_COST + self.look_at(pid, cards);
        }
    }

    /// Returns how many descriptors it has. Links are read, never followed: a stuck mount would hang.
    fn look_at(&mut self, pid: Pid, cards: &[Card]) -> usize {
        let all = numbered(format!("/proc/{pid}/fd"), "");
        let on_card = |&descriptor: &u32| {
            let target = fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()?;
            let node = target.to_str()?.strip_prefix("/dev/dri/")?;
            let is_named = |card: &Card| card.path("device/drm").join(node).exists();
            Some((descriptor, cards.iter().position(is_named)?))
        };
        let found: Vec<_> = all.iter().filter_map(on_card).collect();
        if found.is_empty() {
            self.descriptors.remove(&pid);
        } else {
            self.descriptors.insert(pid, found);
        }
        all.len()
    }

    fn read(&mut self, pids: &[Pid], cards: &[Card]) -> Vec<Client> {
        let are_asleep: Vec<bool> = cards.iter().map(Card::is_asleep).collect();
        let mut clients = Vec::<Client>::new();
        for &pid in pids {
            for &(descriptor, named) in self.descriptors.get(&pid).into_iter().flatten() {
                let unread = Client { pid, descriptor, card: named, info: Fdinfo::default(), read_ns: 0 };
                // Reading would wake the card, and nothing changes while it sleeps.
                let client = if are_asleep[named] {
                    let known = self.latest.iter().find(|it| (it.pid, it.descriptor) == (pid, descriptor));
                    Some(known.cloned().unwrap_or(unread))
                } else {
                    read_client(unread, cards)
                };
                clients.extend(client);
            }
        }
        self.latest = clients.clone();
        let mut seen = BTreeSet::new();
        clients.retain(|client| client.info.client_id().is_none_or(|id| seen.insert((client.card, id))));
        clients
    }
}

fn read_client(unread: Client, cards: &[Card]) -> Option<Client> {
    let text = fs::read(format!("/proc/{}/fdinfo/{}", unread.pid, unread.descriptor)).ok()?;
    let info = Fdinfo::parse(&String::from_utf8_lossy(&text));
    // A container may have its own name for a node. Partitions all give their card's address.
    let card = match info.bus_id().filter(|_| cards[unread.card].bus_id.is_some()) {
        Some(bus_id) => cards.iter().position(|card| card.bus_id.as_deref() == Some(bus_id))?,
        None => unread.card,
    };
    Some(Client { card, info, read_ns: now_ns(), ..unread })
}

/// What each process's clients hold on each card. One that holds nothing there is left out.
pub fn charges(clients: &[Client], cards: &[Card]) -> Vec<Charge> {
    let mut holdings = BTreeMap::<(u32, Pid), Option<u64>>::new();
    for client in clients {
        let card = &cards[client.card];
        let held = holdings.entry((card.key, client.pid)).or_insert(Some(0));
        *held = held.zip(client.info.held_bytes(card.shares_host_memory)).map(|(a, b)| a.saturating_add(b));
    }
    let charge = |((device, pid), bytes)| Charge { device, pid, name: program::read_name(pid), bytes };
    holdings.into_iter().filter(|(_, bytes)| *bytes != Some(0)).map(charge).collect()
}
