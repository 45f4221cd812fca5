//! One process's GPU memory, pieced together from traced calls, PyTorch's counters and the driver.
//!
//! Memory is kept in accounts, one for each [`Place`], because the physical device behind a place
//! may be learned late. After any change the process's usage is worked out afresh and exchanged
//! for its last contribution to the totals.

mod calls;
mod charges;
mod conclude;
mod placement;
mod pools;
mod refusals;
mod selection;
mod tensors;
mod torch;
mod unsure;

use super::{
    allocations::Allocations,
    contexts::{Contexts, Place},
    devices::{DeviceId, Totals},
    gauge::{Doubt, Peak},
    holders::Book,
    scope::Usage,
    tree::{Process, Share},
};
use crate::model::{Ordinal, event::Lateness, figure::Quality, host::Vendor, torch::TorchCoverage};
use charges::Charges;
pub use conclude::{TORCH_METRICS, TRACED_METRICS};
use placement::Evidence;
pub use pools::PoolId;
pub use refusals::DriverPart;
use refusals::Refusals;
use selection::LeftOut;
use tensors::Tensors;
use torch::Torch;

/// Past this many, all places whose ordinal is unknown, or is no device's, share an account.
const MAX_ACCOUNTS: usize = 256;

struct Account {
    /// None once its context is destroyed and the account may be used again.
    place: Option<Place>,
    ordinal: Option<Ordinal>,
    device: DeviceId,
    device_bytes: i64,
    /// The part of that from stream-ordered pools.
    pooled_bytes: i64,
    managed_bytes: i64,
    /// How much of `device_bytes` the driver's last figure covers.
    polled_bytes: i64,
    /// Growth since PyTorch's counters last moved, by which its ordinal may be recognised.
    recent_growth_bytes: i64,
    /// Its highest level while its device was unknown.
    unplaced_peak: Option<Peak>,
}

impl Account {
    fn is_untraced(&self) -> bool {
        matches!(self.place, Some(Place::Untraced(_)))
    }
}

/// How much of a process's life the allocator probes have covered.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Sight {
    #[default]
    Whole,
    /// Its driver was probed late, though perhaps before it was used.
    MaybeLate,
    /// As `MaybeLate`, but after so long that the driver must also show that it held nothing.
    LikelyLate,
    Late,
    /// There are no probes on it.
    None,
}

#[derive(Default)]
pub struct GpuProcess {
    pub vendor: Vendor,
    /// The devices that `--devices` leaves out.
    excluded: Vec<DeviceId>,
    left_out: LeftOut,
    /// It freed memory while some was left out for want of a device.
    may_have_withheld_peak: bool,
    /// The tree's count of falls, while it withholds memory.
    withheld_at_falls: Option<u64>,
    sight: Sight,
    began_by_initialising: Option<bool>,
    runtime_was_late: bool,
    /// When its late probes were in place.
    probed_ns: u64,
    /// About the figures that come from the allocator probes.
    doubt: Option<Doubt>,
    doubt_if_it_grows: Option<Doubt>,
    allocations: Allocations,
    contexts: Contexts,
    accounts: Vec<Account>,
    pinned_bytes: i64,
    /// When its device memory or contexts last changed.
    changed_ns: u64,
    /// When it last freed memory of unknown size, until that size is learned.
    unknown_free_ns: Option<u64>,
    charges: Charges,
    evidence: Evidence,
    torch: Torch,
    published: Usage,
    published_by_device: Vec<(Usage, Share)>,
    tensors: Tensors,
    /// The part of its allocations that has a holder, and the part that was booked as earlier.
    allocation_book: Book,
    is_finalised: bool,
    refusals: Refusals,
}

impl GpuProcess {
    pub fn new(vendor: Vendor, sight: Sight) -> Self {
        Self { vendor, sight, ..Self::default() }
    }

    pub fn probed_late(&mut self, lateness: Lateness, at_ns: u64) {
        self.probed_ns = at_ns;
        if self.sight != Sight::Whole {
            return;
        }
        self.runtime_was_late |= lateness == Lateness::LoadedRuntime;
        self.sight = match (lateness, self.began_by_initialising) {
            (_, Some(false)) | (Lateness::Attached, Some(true)) => Sight::Late,
            (Lateness::Attached, None) => Sight::LikelyLate,
            (Lateness::LoadedDriver, None) => Sight::MaybeLate,
            _ => Sight::Whole,
        };
    }

    /// Nothing can be allocated before the driver is initialised, so a process whose first traced
    /// call does that has hidden nothing.
    fn note_first_call(&mut self, is_initialisation: bool) {
        self.began_by_initialising = Some(is_initialisation);
        self.sight = match self.sight {
            Sight::MaybeLate if is_initialisation => Sight::Whole,
            Sight::MaybeLate | Sight::LikelyLate => Sight::Late,
            Sight::Whole if self.runtime_was_late && !is_initialisation => Sight::Late,
            sight => sight,
        };
    }

    /// Whether it is known to have a context or memory of its own, rather than a parent's copy.
    pub fn is_in_use(&self) -> bool {
        self.charges.devices().next().is_some() || self.published.allocations_bytes > 0
    }

    pub fn probe_failed(&mut self, reason: String) {
        Doubt::new(Quality::Partial, reason).offer_to(&mut self.doubt);
        self.sight = Sight::None;
    }

    fn account(&mut self, place: Place, totals: &mut Totals) -> usize {
        if let Some(open) = self.accounts.iter().position(|account| account.place == Some(place)) {
            return open;
        }
        let ordinal = self.contexts.ordinal(place);
        let is_unplaced = ordinal.is_none_or(|ordinal| ordinal as usize >= MAX_ACCOUNTS);
        if is_unplaced && self.accounts.len() >= MAX_ACCOUNTS && place != Place::Thread(0) {
            return self.account(Place::Thread(0), totals);
        }
        let closed =
            self.accounts.iter().position(|account| account.place.is_none() && account.ordinal == ordinal);
        let position = closed.unwrap_or_else(|| {
            self.accounts.push(Account {
                place: None,
                ordinal,
                device: super::devices::UNKNOWN_DEVICE,
                device_bytes: 0,
                pooled_bytes: 0,
                managed_bytes: 0,
                polled_bytes: 0,
                recent_growth_bytes: 0,
                unplaced_peak: None,
            });
            self.accounts.len() - 1
        });
        self.accounts[position].place = Some(place);
        self.place_accounts(totals);
        position
    }

    /// Its usage of one device, or of all of them.
    pub fn usage(&self, device: Option<DeviceId>) -> Usage {
        let is_counted =
            |id: DeviceId| device.is_none_or(|wanted| wanted == id) && !self.excluded.contains(&id);
        let mut usage = Usage::default();
        let mut carried_bytes = 0;
        for account in self.accounts.iter().filter(|account| is_counted(account.device)) {
            // Until the size of an unknown free is learned, only traced memory is sure to be there.
            if !(account.is_untraced() && self.unknown_free_ns.is_some()) {
                usage.allocations_bytes += account.device_bytes;
            }
            usage.managed_bytes += account.managed_bytes;
            carried_bytes += account.device_bytes - account.polled_bytes;
        }
        for allocator in self.torch.allocators.iter().filter(|allocator| is_counted(allocator.device)) {
            allocator.add_to(&mut usage);
        }
        if self.torch.coverage == Some(TorchCoverage::Pooled) {
            let on_device = self.accounts.iter().filter(|account| is_counted(account.device));
            usage.tensors_bytes = on_device.map(|account| account.pooled_bytes).sum();
            (usage.tensors_high_bytes, usage.reserved_bytes) = (usage.tensors_bytes, usage.tensors_bytes);
            usage.torch_allocators = (usage.tensors_bytes > 0).into();
            usage.traced_allocators = usage.torch_allocators;
        }
        usage.footprint_bytes = usage.allocations_bytes.max(usage.reserved_bytes);
        let reading = self.charges.reading(is_counted, self.unknown_free_ns);
        usage.charged_bytes = reading.map_or(0, |bytes| bytes + carried_bytes).max(usage.allocations_bytes);
        usage.charged_processes = reading.is_some().into();
        usage.uncharged_processes = self.charges.has_expired(self.unknown_free_ns).into();
        usage.blind_processes = (self.sight != Sight::Whole && usage.charged_bytes > 0).into();
        if device.is_none() {
            usage.pinned_bytes = self.pinned_bytes;
        }
        usage
    }

    /// Brings the totals up to date. The caller settles them.
    pub fn publish(&mut self, process: &mut Process, totals: &mut Totals, at_ns: u64) {
        let devices = self.accounts.iter().map(|account| account.device);
        let devices = devices.chain(self.torch.allocators.iter().map(|allocator| allocator.device));
        for device in devices.chain(self.charges.devices()) {
            if self.published_by_device.iter().all(|(_, share)| share.device != device) {
                let share = Share { device, allocations_peak_bytes: 0, charged_peak_bytes: 0 };
                self.published_by_device.push((Usage::default(), share));
            }
        }
        let whole = self.usage(None);
        for position in 0..self.published_by_device.len() {
            let device = self.published_by_device[position].1.device;
            let new = if self.published_by_device.len() == 1 {
                Usage { pinned_bytes: 0, ..whole }
            } else {
                self.usage(Some(device))
            };
            let (old, share) = &mut self.published_by_device[position];
            totals.devices[device].scope.exchange(old, &new);
            *old = new;
            share.allocations_peak_bytes = share.allocations_peak_bytes.max(new.footprint_bytes as u64);
            share.charged_peak_bytes = share.charged_peak_bytes.max(new.charged_bytes as u64);
        }
        totals.tree.exchange(&self.published, &whole);
        process.exchange(&self.published, &whole, at_ns);
        self.published = whole;
        self.rebook(totals, at_ns);
        self.allocation_book.balance(&mut totals.allocation_holders, whole.allocations_bytes, at_ns);
        if !self.torch.allocators.is_empty() {
            self.tensors.book.balance(&mut totals.tensor_holders, whole.tensors_bytes, at_ns);
        }
    }

    pub fn devices(&self) -> impl Iterator<Item = DeviceId> {
        self.published_by_device
            .iter()
            .filter(|(usage, _)| usage.charged_bytes > 0)
            .map(|(_, share)| share.device)
    }

    /// Takes the process's memory out of the totals, as it exits or execs.
    pub fn withdraw(mut self, process: &mut Process, totals: &mut Totals, at_ns: u64) {
        self.conclude(process, totals);
        for (usage, share) in &self.published_by_device {
            totals.devices[share.device].scope.exchange(usage, &Usage::default());
        }
        totals.tree.exchange(&self.published, &Usage::default());
        process.exchange(&self.published, &Usage::default(), at_ns);
        self.leave_exports(totals);
        let (mut blocks, mut tensors) =
            (std::mem::take(&mut self.allocation_book), std::mem::take(&mut self.tensors.book));
        blocks.close(&mut totals.allocation_holders, self.booked_blocks(), at_ns);
        tensors.close(&mut totals.tensor_holders, self.booked_tensors(), at_ns);
    }

    /// Notes what is still held as the job's own code ends, unless that was done already.
    pub fn finalise(&mut self, totals: &mut Totals) {
        self.note_final_holdings(totals);
        self.is_finalised = true;
    }

    fn note_final_holdings(&self, totals: &mut Totals) {
        if !self.is_finalised {
            self.allocation_book.note_end(&mut totals.allocation_holders, self.booked_blocks());
            self.tensors.book.note_end(&mut totals.tensor_holders, self.booked_tensors());
        }
    }
}
