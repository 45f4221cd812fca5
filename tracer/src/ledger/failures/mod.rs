//! The allocations that were refused, each with what the device held at that moment.

mod revision;
mod unplaced;

use super::{
    Ledger,
    devices::{DeviceId, UNKNOWN_DEVICE},
    gpu::DriverPart,
    scope::Usage,
};
use crate::model::{
    Ordinal, Pid, ThreadKey,
    call::{Call, Failure, MemoryKind, Via},
    event::{Charge, TracedCall},
    host::Vendor,
    stack::{Caller, Origin},
    torch::{FreeBlocks, TensorChange},
};
use unplaced::Unplaced;

/// A job that retries with ever smaller sizes fails a few dozen times; this is well above that.
const MAX_LISTED: usize = 256;
/// Past the limit the latest are kept too, since the last one is usually the fatal one.
const LATEST_KEPT: usize = 64;
/// A reading this soon after a failure still describes it.
const AFTERMATH_NS: u64 = 1_000_000_000;

/// The name under which PyTorch's own errors are listed.
pub const TORCH_ERROR: &str = "torch.OutOfMemoryError";

#[derive(Clone, Debug)]
pub struct Occupant {
    pub pid: Pid,
    pub name: Option<String>,
    pub bytes: u64,
    pub is_in_job: bool,
}

/// Where a call asked for memory.
#[derive(Clone, Copy)]
struct Site {
    vendor: Vendor,
    ordinal: Option<Ordinal>,
    device: DeviceId,
}

#[derive(Clone, Debug)]
pub struct FailureEntry {
    pub pid: Pid,
    thread: ThreadKey,
    pub device: DeviceId,
    pub failure: Failure,
    pub caller: Caller,
    pub driver: DriverPart,
    pub first_at_ns: u64,
    pub count: u64,
    /// The process's own use of the device.
    pub usage: Usage,
    pub others: Vec<Occupant>,
    pub free_blocks: Option<FreeBlocks>,
    awaits_charges: bool,
    /// When a later poll revised `usage`, and what it was before.
    revised: Option<(u64, Usage)>,
    unplaced: Option<Unplaced>,
}

#[derive(Clone, Debug, Default)]
pub struct Failures {
    pub listed: Vec<FailureEntry>,
    pub omitted: u64,
    /// When any was last revised.
    revised_ns: u64,
}

impl Failures {
    pub fn awaits_charges(&self) -> bool {
        self.listed.last().is_some_and(|entry| entry.awaits_charges)
    }

    fn add(&mut self, entry: FailureEntry) {
        if self.listed.len() >= MAX_LISTED {
            self.omitted += self.listed.remove(MAX_LISTED - LATEST_KEPT).count;
        }
        self.listed.push(entry);
    }
}

impl Ledger {
    /// Identical refusals by the driver share an entry.
    pub(super) fn refuse_call(&mut self, traced: TracedCall, at_ns: u64) {
        let TracedCall {
            pid, thread, vendor, origin: Origin { caller, .. }, call: Call::Fail(failure), ..
        } = traced
        else {
            return;
        };
        let mut place = None;
        self.with_gpu(pid, vendor, |gpu, _, totals| {
            place = (!gpu.absorb_refusal(thread, &failure)).then(|| gpu.place_of(&failure, thread, totals));
            false
        });
        let Some((ordinal, device)) = place else { return };
        if self.totals.devices[device].is_excluded || !self.totals.span.is_open() {
            return;
        }
        let is_same = |entry: &&mut FailureEntry| {
            (entry.pid, entry.device, entry.caller) == (pid, device, caller) && entry.failure == failure
        };
        if let Some(entry) = self.failures.listed.iter_mut().rev().find(is_same) {
            entry.count += 1;
            return;
        }
        let driver = DriverPart::Refused { bytes: failure.bytes };
        let site = Site { vendor, ordinal, device };
        let entry = self.describe_failure((pid, thread), site, failure, caller, driver, at_ns);
        self.failures.add(entry);
    }

    pub(super) fn refuse_tensor(&mut self, pid: Pid, thread: ThreadKey, refusal: TensorChange, at_ns: u64) {
        let mut outcome = None;
        self.with_torch(pid, |gpu, _, totals| {
            let (device, driver) = gpu.refuse_tensor(thread, refusal, at_ns, totals);
            let site = Site { vendor: gpu.vendor, ordinal: Some(refusal.ordinal), device };
            outcome = Some((site, driver)).filter(|_| !totals.devices[device].is_excluded);
            true
        });
        let Some((site, driver)) = outcome.filter(|_| self.totals.span.is_open()) else { return };
        let caller = self.tensor_caller(pid, refusal.caller);
        // The driver's probes cannot tell a thread of the backward pass from another without frames.
        let drivers_caller = if caller == Caller::Backward { Caller::Native } else { caller };
        // Its attempts are listed where they could not be seen to be PyTorch's, as on a first use.
        if let DriverPart::Refused { bytes } = driver {
            self.failures.listed.retain(|entry| {
                let is_attempt = (entry.pid, entry.thread, entry.caller) == (pid, thread, drivers_caller)
                    && entry.failure.bytes == bytes
                    && entry.failure.function != TORCH_ERROR;
                !(is_attempt && at_ns.saturating_sub(entry.first_at_ns) < AFTERMATH_NS)
            });
        }
        let failure = Failure {
            function: TORCH_ERROR.into(),
            kind: MemoryKind::Device,
            bytes: refusal.bytes.unsigned_abs(),
            error_code: 2,
            is_out_of_memory: true,
            via: Via::Ordinal(refusal.ordinal),
        };
        let entry = self.describe_failure((pid, thread), site, failure, caller, driver, at_ns);
        self.failures.add(entry);
    }

    pub(super) fn read_free_blocks(&mut self, pid: Pid, blocks: FreeBlocks, at_ns: u64) {
        let mut device = None;
        self.with_torch(pid, |gpu, _, totals| {
            device = gpu.read_free_blocks(blocks.clone(), at_ns, totals);
            false
        });
        let recent = self
            .failures
            .listed
            .iter_mut()
            .rev()
            .take_while(|entry| at_ns.saturating_sub(entry.first_at_ns) < AFTERMATH_NS);
        for entry in recent.filter(|entry| (entry.pid, Some(entry.device)) == (pid, device)) {
            // Once the job has freed anything, its blocks are no longer those that were too small.
            let is_unchanged = (blocks.counters.allocated.bytes, blocks.counters.reserved.bytes)
                == (entry.usage.tensors_bytes as u64, entry.usage.reserved_bytes as u64);
            if is_unchanged && entry.free_blocks.is_none() {
                entry.free_blocks = Some(blocks.clone());
            }
        }
    }

    fn describe_failure(
        &self,
        (pid, thread): (Pid, ThreadKey),
        site: Site,
        failure: Failure,
        caller: Caller,
        driver: DriverPart,
        at_ns: u64,
    ) -> FailureEntry {
        let (device, is_explained) = (site.device, failure.is_device_full());
        let others = if is_explained { self.occupants(device, pid) } else { Vec::new() };
        let usage = self.usage_of(pid, device).unwrap_or_default();
        FailureEntry {
            pid,
            thread,
            device,
            failure,
            caller,
            driver,
            first_at_ns: at_ns,
            count: 1,
            usage,
            others,
            free_blocks: None,
            awaits_charges: is_explained,
            revised: None,
            unplaced: (is_explained && device == UNKNOWN_DEVICE).then(|| self.hold_for_placing(pid, site)),
        }
    }

    /// Everyone on the device but that process.
    fn occupants(&self, device: DeviceId, pid: Pid) -> Vec<Occupant> {
        let siblings = self.tree.live.values().filter(|live| live.process.pid != pid).filter_map(|live| {
            let bytes = self.usage_of(live.process.pid, device)?.charged_bytes as u64;
            let name = Some(live.process.program.name.clone());
            (bytes > 0).then_some(Occupant { pid: live.process.pid, name, bytes, is_in_job: true })
        });
        siblings.chain(self.outsiders_on(device)).collect()
    }

    /// What the vendor's driver would list now: the last list, carried forward by the traced calls.
    pub fn carried_charges(&self, vendor: Vendor) -> Vec<Charge> {
        let mut charges = self.outsiders.latest[vendor as usize].clone();
        for (&pid, live) in &self.tree.live {
            for gpu in live.gpus.iter().filter(|gpu| gpu.vendor == vendor) {
                charges.extend(gpu.devices().filter_map(|device| {
                    Some(Charge {
                        device: self.totals.devices[device].listing.as_ref()?.1.key,
                        pid,
                        name: Some(live.process.program.name.clone()),
                        bytes: Some(gpu.usage(Some(device)).charged_bytes as u64),
                    })
                }));
            }
        }
        charges
    }

    fn outsiders_on(&self, device: DeviceId) -> Vec<Occupant> {
        let Some((vendor, listed)) = &self.totals.devices[device].listing else { return Vec::new() };
        let on_device =
            self.outsiders.latest[*vendor as usize].iter().filter(|charge| charge.device == listed.key);
        on_device
            .filter_map(|charge| {
                Some(Occupant {
                    pid: charge.pid,
                    name: charge.name.clone(),
                    bytes: charge.bytes?,
                    is_in_job: false,
                })
            })
            .collect()
    }

    fn usage_of(&self, pid: Pid, device: DeviceId) -> Option<Usage> {
        let mut sum = Usage::default();
        self.gpus(pid).iter().for_each(|gpu| sum.exchange(&Usage::default(), &gpu.usage(Some(device))));
        Some(sum).filter(|_| !self.gpus(pid).is_empty())
    }
}
