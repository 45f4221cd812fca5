//! Decides which physical device each account of a process is on, or that it cannot be told.

use super::GpuProcess;
use crate::{
    ledger::{
        contexts::Place,
        devices::{DeviceId, Totals, UNKNOWN_DEVICE},
        gauge::Doubt,
    },
    model::{
        Ordinal,
        figure::{Metric, Quality},
        host::Vendor,
    },
};

/// The metrics that depend on placement; the card's own total does not.
pub const PLACED_METRICS: &[Metric] = &[
    Metric::TorchAllocated,
    Metric::TorchReserved,
    Metric::GpuAllocations,
    Metric::GpuProcess,
    Metric::GpuManaged,
];

/// More ordinals than any host has.
const MAX_ORDINAL: Ordinal = 1024;

#[derive(Default)]
pub struct Evidence {
    /// What the driver told the job itself.
    identified: Vec<(Ordinal, DeviceId)>,
    located: Vec<(Place, DeviceId)>,
    /// What its environment implies. A device cgroup, or a later change, can make this wrong.
    implied: Vec<DeviceId>,
    /// It has made a context since the driver last listed it.
    pub may_have_new_device: bool,
}

impl Evidence {
    pub fn identify(&mut self, ordinal: Ordinal, device: DeviceId) {
        if ordinal < MAX_ORDINAL && self.identified(ordinal).is_none() {
            self.identified.push((ordinal, device));
        }
    }

    pub fn locate(&mut self, handle: u64, device: Option<DeviceId>) {
        let place = Place::Context(handle);
        if self.located.len() < MAX_ORDINAL as usize && self.located.iter().all(|(known, _)| *known != place)
        {
            self.located.extend(device.map(|device| (place, device)));
        }
    }

    fn identified(&self, ordinal: Ordinal) -> Option<DeviceId> {
        self.identified.iter().find(|(known, _)| *known == ordinal).map(|(_, device)| *device)
    }

    fn implied(&self, ordinal: Option<Ordinal>) -> Option<DeviceId> {
        match (ordinal, &self.implied[..]) {
            (Some(ordinal), implied) => implied.get(ordinal as usize).copied(),
            (None, [only]) => Some(*only),
            (None, _) => None,
        }
    }
}

impl GpuProcess {
    pub fn imply_devices(&mut self, uuids: &[String], totals: &mut Totals) {
        self.evidence.implied = uuids.iter().map(|uuid| totals.by_uuid(uuid)).collect();
        self.place_accounts(totals);
    }

    /// None unless all of that ordinal's accounts are on one known device.
    pub fn device_of(&self, ordinal: Option<Ordinal>) -> Option<DeviceId> {
        let mut devices = self.accounts.iter().filter(|it| it.ordinal == ordinal).map(|it| it.device);
        devices.next().filter(|&first| first != UNKNOWN_DEVICE && devices.all(|device| device == first))
    }

    pub fn uses_only(&self, device: DeviceId) -> bool {
        self.accounts
            .iter()
            .map(|account| account.device)
            .chain(self.charges.devices())
            .all(|own| own == device)
    }

    pub(super) fn place_accounts(&mut self, totals: &mut Totals) {
        self.excluded = totals.excluded();
        let listed: Vec<DeviceId> = self.charges.devices().collect();
        let evidence = &mut self.evidence;
        let is_unlisted = |device| !listed.is_empty() && !listed.contains(&device);
        let is_refuted = self.accounts.iter().any(|account| {
            account.polled_bytes > 0
                && account.device_bytes > 0
                && evidence.implied(account.ordinal).is_some_and(is_unlisted)
        }) || evidence.identified.iter().any(|&(ordinal, device)| {
            evidence.implied(Some(ordinal)).is_some_and(|implied| implied != device)
        });
        let refuted = if is_refuted { std::mem::take(&mut evidence.implied) } else { Vec::new() };

        for account in &mut self.accounts {
            // Memory that the driver's last reading covers is on a device that it listed. So is
            // memory in a context from before tracing, which is what an unknown ordinal means.
            let is_on_a_listed_device = account.polled_bytes > 0
                || (account.ordinal.is_none()
                    && !evidence.may_have_new_device
                    && self.vendor == Vendor::Nvidia);
            let device = account
                .ordinal
                .and_then(|ordinal| evidence.identified(ordinal))
                .or(evidence
                    .located
                    .iter()
                    .find(|(place, _)| Some(*place) == account.place)
                    .map(|(_, device)| *device))
                .or(totals.only_device(self.vendor))
                .or(evidence.implied(account.ordinal))
                .or(if let ([only], true) = (&listed[..], is_on_a_listed_device) {
                    Some(*only)
                } else {
                    None
                });
            let kept = if refuted.contains(&account.device) { UNKNOWN_DEVICE } else { account.device };
            let device = device.unwrap_or(kept);
            if device == account.device {
                continue;
            }
            let left = &mut totals.devices[account.device].scope;
            if account.device != UNKNOWN_DEVICE && left.was_used() {
                let reason = "memory was counted here that the driver then showed to be on another device";
                left.gauges.doubt(PLACED_METRICS, &Doubt::new(Quality::Unavailable, reason));
            }
            account.device = device;
            if let Some(peak) = account.unplaced_peak.take()
                && peak.bytes as i64 > account.device_bytes
            {
                let gauges = &mut totals.devices[device].scope.gauges;
                gauges[Metric::GpuAllocations].saw(peak);
                let reason = "some memory was freed before its device was known";
                gauges.doubt(
                    &[Metric::GpuAllocations, Metric::GpuProcess],
                    &Doubt::new(Quality::Partial, reason),
                );
            }
        }
        for allocator in &mut self.torch.allocators {
            let on_ordinal =
                self.accounts.iter().filter(|account| account.ordinal == Some(allocator.latest.ordinal));
            allocator.device = on_ordinal.map(|account| account.device).max().unwrap_or(UNKNOWN_DEVICE);
        }
    }
}
