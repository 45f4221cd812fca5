//! The host's devices, and the tree's totals over them.

use super::{
    fragmentation::AllocatorSummary,
    gauge::{Doubt, Gauge, Span},
    holders::Holders,
    scope::{Gauges, Scope},
    timeline::{Timeline, Track},
};
use crate::model::{
    event::DeviceTotal,
    figure::{Metric, Quality},
    host::{Device, DeviceMemory, Vendor},
};

/// A position in [`Totals::devices`].
pub type DeviceId = usize;

/// Stands for memory whose device cannot be told.
pub const UNKNOWN_DEVICE: DeviceId = 0;

/// A job names its devices itself, so the table needs a limit.
const MAX_DEVICES: usize = 1024;
/// A total may lag a call, but not for this long.
const MAX_TOTAL_LAG_NS: u64 = 1_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct DeviceAccount {
    pub uuid: Option<String>,
    /// None unless a driver lists it.
    pub listing: Option<(Vendor, Device)>,
    /// `--devices` leaves it out.
    pub is_excluded: bool,
    /// The latest reading.
    pub memory: Option<DeviceMemory>,
    /// Since when its readings have been less than the job's own allocations.
    short_since_ns: Option<u64>,
    pub utilisation: Utilisation,
    pub scope: Scope,
}

impl DeviceAccount {
    /// Some drivers' counters have been seen to stand still.
    fn check_total(&mut self, used_bytes: u64, at_ns: u64) {
        let is_short = (used_bytes as i64) < self.scope.usage.allocations_bytes;
        self.short_since_ns = is_short.then(|| self.short_since_ns.unwrap_or(at_ns));
        if self.short_since_ns.is_some_and(|since_ns| at_ns >= since_ns + MAX_TOTAL_LAG_NS) {
            let reason = "the driver reported less for the whole card than the job's traced allocations";
            self.scope.gauges.doubt(&[Metric::GpuDevice], &Doubt::new(Quality::Partial, reason));
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Utilisation {
    pub samples: u64,
    pub sum_percent: u64,
    pub max_percent: u32,
    pub last_percent: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Totals {
    pub tree: Scope,
    pub devices: Vec<DeviceAccount>,
    /// The items of `--devices`.
    selection: Vec<String>,
    /// Some memory was never placed on a device.
    pub has_unplaced_memory: bool,
    /// Memory that is counted as freed, though an exported descriptor may keep it alive.
    pub exported_bytes: i64,
    /// Who holds the tensors, and the driver's allocations; none unless stacks were asked for.
    pub tensor_holders: Option<Holders>,
    pub allocation_holders: Option<Holders>,
    /// What is left to say of each PyTorch allocator whose process has ended.
    pub allocators: Vec<AllocatorSummary>,
    pub timeline: Timeline,
    pub span: Span,
}

impl Default for Totals {
    fn default() -> Self {
        Self {
            tree: Scope::default(),
            devices: vec![DeviceAccount::default()],
            has_unplaced_memory: false,
            exported_bytes: 0,
            selection: Vec::new(),
            tensor_holders: None,
            allocation_holders: None,
            allocators: Vec::new(),
            timeline: Timeline::default(),
            span: Span::ALWAYS,
        }
    }
}

impl Totals {
    pub fn by_uuid(&mut self, uuid: &str) -> DeviceId {
        if let Some(known) = self
            .devices
            .iter()
            .position(|device| device.uuid.as_deref().is_some_and(|known| is_same_uuid(known, uuid)))
        {
            return known;
        }
        if self.devices.len() > MAX_DEVICES {
            return UNKNOWN_DEVICE;
        }
        self.devices.push(DeviceAccount {
            uuid: Some(uuid.to_owned()),
            is_excluded: !is_selected(&self.selection, uuid, None),
            ..DeviceAccount::default()
        });
        let id = self.devices.len() - 1;
        self.devices[id].scope.gauges.set_span(self.span);
        id
    }

    pub fn listed(&self, vendor: Vendor) -> impl Iterator<Item = (DeviceId, &Device)> {
        let listings =
            self.devices.iter().enumerate().filter_map(|(id, device)| Some((id, device.listing.as_ref()?)));
        listings.filter(move |(_, (maker, _))| *maker == vendor).map(|(id, (_, device))| (id, device))
    }

    pub fn latest_readings(&self, vendor: Vendor) -> Vec<DeviceTotal> {
        let reading = |(id, device): (DeviceId, &Device)| {
            let account = &self.devices[id];
            DeviceTotal {
                device: device.key,
                memory: account.memory,
                utilisation_percent: account.utilisation.last_percent,
            }
        };
        self.listed(vendor).map(reading).collect()
    }

    pub fn by_key(&self, vendor: Vendor, key: u32) -> Option<DeviceId> {
        self.listed(vendor).find(|(_, device)| device.key == key).map(|(id, _)| id)
    }

    pub fn by_bus_id(&self, vendor: Vendor, bus_id: &str) -> Option<DeviceId> {
        self.listed(vendor).find(|(_, device)| device.bus_id.as_deref() == Some(bus_id)).map(|(id, _)| id)
    }

    /// The device that a vendor's driver lists, if it lists just one.
    pub fn only_device(&self, vendor: Vendor) -> Option<DeviceId> {
        let mut usable = self.listed(vendor).filter(|(_, device)| !device.is_partitioned).map(|(id, _)| id);
        usable.next().filter(|_| usable.next().is_none())
    }

    pub fn describe(&mut self, vendor: Vendor, device: Device) {
        let id = self.by_uuid(&device.uuid);
        if id != UNKNOWN_DEVICE {
            let account = &mut self.devices[id];
            if device.is_partitioned {
                let doubt =
                    Doubt::new(Quality::Unavailable, "the job's memory is shown on this card's partitions");
                let metrics: Vec<_> = Metric::ALL.into_iter().filter(|&it| it != Metric::GpuDevice).collect();
                account.scope.gauges.doubt(&metrics, &doubt);
            }
            account.uuid = Some(device.uuid.clone());
            account.listing = Some((vendor, device));
            self.select(self.selection.clone());
        }
    }

    pub fn select(&mut self, selection: Vec<String>) {
        for device in &mut self.devices {
            let index = device.listing.as_ref().and_then(|(_, listed)| listed.index);
            device.is_excluded =
                device.uuid.as_ref().is_some_and(|uuid| !is_selected(&selection, uuid, index));
        }
        // To choose a card is to choose its partitions.
        let chosen = self.devices.iter().filter(|device| !device.is_excluded);
        let chosen: Vec<_> = chosen.filter_map(|device| device.uuid.clone()).collect();
        for device in &mut self.devices {
            let card = device.listing.as_ref().and_then(|(_, listed)| listed.card_uuid.as_ref());
            device.is_excluded &= !card.is_some_and(|card| chosen.contains(card));
        }
        self.selection = selection;
    }

    /// The devices whose memory is not counted. Any selection leaves out the unknown one.
    pub fn excluded(&self) -> Vec<DeviceId> {
        let is_excluded = |&id: &DeviceId| {
            self.devices[id].is_excluded || (id == UNKNOWN_DEVICE && !self.selection.is_empty())
        };
        (0..self.devices.len()).filter(is_excluded).collect()
    }

    /// The items of `--devices` that name no device.
    pub fn unmatched<'a>(&self, selection: &'a [String]) -> Vec<&'a String> {
        let listed = || self.devices.iter().filter_map(|device| Some(&device.listing.as_ref()?.1));
        let matches = |item: &String| {
            listed().any(|device| is_selected(std::slice::from_ref(item), &device.uuid, device.index))
        };
        selection.iter().filter(|item| !matches(item)).collect()
    }

    pub fn doubt_total(&mut self, vendor: Vendor, key: u32, reason: String) {
        if let Some(id) = self.by_key(vendor, key) {
            self.devices[id].scope.gauges.doubt(&[Metric::GpuDevice], &Doubt::new(Quality::Partial, reason));
        }
    }

    pub fn read(&mut self, vendor: Vendor, readings: &[DeviceTotal], at_ns: u64) {
        for reading in readings {
            let Some(id) = self.by_key(vendor, reading.device) else { continue };
            let device = &mut self.devices[id];
            if let Some(memory) = reading.memory {
                device.memory = Some(memory);
                device.scope.gauges[Metric::GpuDevice].set(memory.used_bytes, at_ns);
                device.check_total(memory.used_bytes, at_ns);
            }
            if let Some(percent) = reading.utilisation_percent {
                device.utilisation.last_percent = Some(percent);
                if self.span.is_open() {
                    device.utilisation.samples += 1;
                    device.utilisation.sum_percent += u64::from(percent);
                    device.utilisation.max_percent = device.utilisation.max_percent.max(percent);
                }
            }
        }
        let used = || self.devices.iter().filter(|device| device.scope.was_used());
        let percent = mean(used().filter_map(|device| device.utilisation.last_percent));
        if let Some(bytes) =
            used().filter_map(|device| Some(device.memory?.used_bytes)).reduce(u64::saturating_add)
        {
            self.tree.gauges[Metric::GpuDevice].set(bytes, at_ns);
            self.timeline.set(Track::Memory(Metric::GpuDevice), bytes, at_ns);
        }
        if self.span.is_open() && !self.timeline.is_coarse {
            self.timeline.samples.add(&self.devices, vendor, at_ns);
        }
        if let Some(percent) = percent {
            self.timeline.set(Track::Utilisation, percent.into(), at_ns);
        }
    }

    fn scopes(&mut self) -> impl Iterator<Item = &mut Scope> {
        self.devices.iter_mut().map(|device| &mut device.scope).chain([&mut self.tree])
    }

    pub fn set_span(&mut self, span: Span) {
        self.span = span;
        self.scopes().for_each(|scope| scope.gauges.set_span(span));
    }

    pub fn note_levels(&mut self, at_ns: u64) {
        self.scopes().for_each(|scope| scope.note_levels(at_ns));
        self.settle(at_ns);
    }

    pub fn settle(&mut self, at_ns: u64) {
        for device in &mut self.devices {
            device.scope.settle(at_ns);
        }
        if !self.tree.settle(at_ns) {
            return;
        }
        for holders in [&mut self.tensor_holders, &mut self.allocation_holders]
            .into_iter()
            .flatten()
            .filter(|_| self.span.is_open())
        {
            holders.settle(at_ns);
        }
        for metric in
            [Metric::TorchAllocated, Metric::TorchReserved, Metric::GpuAllocations, Metric::GpuProcess]
        {
            self.timeline.set(Track::Memory(metric), self.tree.gauges[metric].bytes.unwrap_or(0), at_ns);
        }
    }

    /// One metric's gauge in each of the three things that a process's memory on a device is part of.
    pub fn enclosing<'a>(
        &'a mut self,
        process: &'a mut Gauges,
        device: DeviceId,
        metric: Metric,
    ) -> [&'a mut Gauge; 3] {
        [&mut process[metric], &mut self.devices[device].scope.gauges[metric], &mut self.tree.gauges[metric]]
    }
}

pub fn mean(percents: impl Iterator<Item = u32>) -> Option<u32> {
    let (sum, count) = percents.fold((0_u32, 0), |(sum, count), percent| (sum + percent.min(100), count + 1));
    sum.checked_div(count)
}

/// The driver gives a job sixteen bytes, and does not say whether they are a card's or a partition's.
fn is_same_uuid(a: &str, b: &str) -> bool {
    let bare =
        |uuid| ["GPU-", "MIG-"].iter().find_map(|prefix| str::strip_prefix(uuid, prefix)).unwrap_or(uuid);
    bare(a) == bare(b)
}

fn is_selected(selection: &[String], uuid: &str, index: Option<u32>) -> bool {
    let names = |item: &String| match item.parse::<u32>() {
        Ok(number) => Some(number) == index,
        Err(_) => uuid.to_lowercase().starts_with(&item.to_lowercase()),
    };
    selection.is_empty() || selection.iter().any(names)
}
