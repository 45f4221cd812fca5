//! The host's devices, and the tree's totals over them.

use super::{
    fragmentation::AllocatorSummary,
    gauge::Gauge,
    holders::Holders,
    scope::{Gauges, Scope},
    timeline::{Timeline, Track},
};
use crate::model::{
    event::DeviceTotal,
    figure::Metric,
    host::{Device, DeviceMemory},
};

/// A position in [`Totals::devices`].
pub type DeviceId = usize;

/// Stands for memory whose device cannot be told.
pub const UNKNOWN_DEVICE: DeviceId = 0;

/// A job names its devices itself, so the table needs a limit.
const MAX_DEVICES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct DeviceAccount {
    pub uuid: Option<String>,
    pub index: Option<u32>,
    pub name: Option<String>,
    /// The latest reading.
    pub memory: Option<DeviceMemory>,
    pub utilisation: Utilisation,
    pub scope: Scope,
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
    /// Some memory was never placed on a device.
    pub has_unplaced_memory: bool,
    /// Who holds the tensors, and the driver's allocations; none unless stacks were asked for.
    pub tensor_holders: Option<Holders>,
    pub allocation_holders: Option<Holders>,
    /// What is left to say of each PyTorch allocator whose process has ended.
    pub allocators: Vec<AllocatorSummary>,
    pub timeline: Timeline,
}

impl Default for Totals {
    fn default() -> Self {
        Self {
            tree: Scope::default(),
            devices: vec![DeviceAccount::default()],
            has_unplaced_memory: false,
            tensor_holders: None,
            allocation_holders: None,
            allocators: Vec::new(),
            timeline: Timeline::default(),
        }
    }
}

impl Totals {
    pub fn by_uuid(&mut self, uuid: &str) -> DeviceId {
        if let Some(known) = self.devices.iter().position(|device| device.uuid.as_deref() == Some(uuid)) {
            return known;
        }
        if self.devices.len() > MAX_DEVICES {
            return UNKNOWN_DEVICE;
        }
        self.devices.push(DeviceAccount { uuid: Some(uuid.to_owned()), ..DeviceAccount::default() });
        self.devices.len() - 1
    }

    pub fn by_index(&self, index: u32) -> Option<DeviceId> {
        self.devices.iter().position(|device| device.index == Some(index))
    }

    /// The device that the driver lists, if it lists just one.
    pub fn only_device(&self) -> Option<DeviceId> {
        let mut listed = (0..self.devices.len()).filter(|&id| self.devices[id].index.is_some());
        listed.next().filter(|_| listed.next().is_none())
    }

    pub fn describe(&mut self, device: Device) {
        let id = self.by_uuid(&device.uuid);
        (self.devices[id].index, self.devices[id].name) = (Some(device.index), device.name);
    }

    pub fn read(&mut self, readings: &[DeviceTotal], at_ns: u64) {
        let mut used_devices_bytes = None;
        for reading in readings {
            let Some(id) = self.by_index(reading.device) else { continue };
            let device = &mut self.devices[id];
            if let Some(memory) = reading.memory {
                device.memory = Some(memory);
                device.scope.gauges[Metric::GpuDevice].set(memory.used_bytes, at_ns);
                if device.scope.was_used() {
                    *used_devices_bytes.get_or_insert(0) += memory.used_bytes;
                }
            }
            if let Some(percent) = reading.utilisation_percent {
                device.utilisation.last_percent = Some(percent);
                device.utilisation.samples += 1;
                device.utilisation.sum_percent += u64::from(percent);
                device.utilisation.max_percent = device.utilisation.max_percent.max(percent);
            }
        }
        if let Some(bytes) = used_devices_bytes {
            self.tree.gauges[Metric::GpuDevice].set(bytes, at_ns);
            self.timeline.set(Track::Memory(Metric::GpuDevice), bytes, at_ns);
        }
        let used = self.devices.iter().filter(|device| device.scope.was_used());
        if let Some(percent) = mean(used.filter_map(|device| device.utilisation.last_percent)) {
            self.timeline.set(Track::Utilisation, percent.into(), at_ns);
        }
    }

    pub fn settle(&mut self, at_ns: u64) {
        for device in &mut self.devices {
            device.scope.settle(at_ns);
        }
        if !self.tree.settle(at_ns) {
            return;
        }
        for holders in [&mut self.tensor_holders, &mut self.allocation_holders].into_iter().flatten() {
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
