//! Applies traced calls to a process's accounts.

use super::{GpuProcess, Sight, pools::Pool};
use crate::{
    ledger::{
        allocations::{Block, Unknown},
        contexts::Place,
        devices::{DeviceId, Totals, UNKNOWN_DEVICE},
        gauge::{Doubt, Peak},
    },
    model::{
        Ordinal, ThreadKey,
        call::{Call, ContextCall, Failure, MemoryKind, Via},
        event::TracedCall,
        figure::Quality,
        host::Vendor,
    },
};

/// Far more than any device holds, and small enough that no sum overflows.
const MAX_BLOCK_BYTES: u64 = 1 << 44;

impl GpuProcess {
    /// Says whether the process's usage may have changed.
    pub fn apply(&mut self, traced: &TracedCall, at_ns: u64, totals: &mut Totals) -> bool {
        let &TracedCall { thread, entered_ns, ref call, .. } = traced;
        // The runtime takes these before it loads the driver.
        let proves_nothing = matches!(
            call,
            Call::Fail(_) | Call::Free { address: 0 } | Call::Context(ContextCall::SetDevice { .. })
        );
        if self.began_by_initialising.is_none() && !proves_nothing {
            self.note_first_call(*call == Call::Initialise);
        }
        let growth = Growth { thread, entered_ns, at_ns };
        match *call {
            Call::Allocate { kind: MemoryKind::Pooled, .. } if self.contexts.is_capturing() => {
                self.note_doubt(Quality::Partial, || {
                    "the job allocates inside a graph, whose memory only gpu_process shows".to_owned()
                });
            }
            Call::Allocate { kind, address, bytes, via } => {
                if kind == MemoryKind::Array {
                    self.note_doubt(Quality::Approximate, || {
                        "arrays are counted without the driver's padding".to_owned()
                    });
                }
                let block = self.block(kind, bytes, via, traced, totals);
                if let Some(missed) = self.allocations.allocate(address, block) {
                    self.shrink(missed, at_ns, totals);
                }
                self.grow(block, growth, totals);
                self.torch.grew_virtually = false;
            }
            Call::Free { address: 0 } => return false,
            Call::Free { address } => match self.allocations.free(address) {
                Ok(block) => self.shrink(block, at_ns, totals),
                Err(Unknown) => return self.free_unknown(at_ns),
            },
            Call::Register { address, bytes } => {
                let block = self.block(MemoryKind::Pinned, bytes, Via::Host, traced, totals);
                if let Some(missed) = self.allocations.register(address, block) {
                    self.shrink(missed, at_ns, totals);
                }
                self.grow(block, growth, totals);
            }
            Call::Unregister { address } => {
                if let Some(block) = self.allocations.unregister(address) {
                    self.shrink(block, at_ns, totals);
                }
            }
            Call::Create { handle, bytes, via } => {
                let block = self.block(MemoryKind::Device, bytes, via, traced, totals);
                self.allocations.create(handle, block);
                self.grow(block, growth, totals);
                self.torch.grew_virtually = true;
            }
            Call::Map { address, bytes, handle } => self.allocations.map(address, bytes, handle),
            Call::Retain { address, handle } => self.allocations.retain(address, handle),
            Call::Export { handle } => self.allocations.export(handle),
            Call::Release { handle } => match self.allocations.release(handle) {
                Ok(Some(block)) => self.shrink(block, at_ns, totals),
                Ok(None) => return false,
                Err(Unknown) => return self.free_unknown(at_ns),
            },
            Call::Unmap { address, bytes } => {
                let (freed, was_known) = self.allocations.unmap(address, bytes);
                freed.into_iter().for_each(|block| self.shrink(block, at_ns, totals));
                if !was_known {
                    self.free_unknown(at_ns);
                }
            }
            Call::KeepInPool { pool, threshold_bytes } => {
                self.charges
                    .pools
                    .entry(pool)
                    .into_iter()
                    .for_each(|pool| pool.threshold_bytes = threshold_bytes);
            }
            Call::NamePool { pool, ordinal } => {
                self.place_pool(pool, Via::Ordinal(ordinal), thread);
                self.charges.pools.serve(pool, ordinal);
            }
            Call::NameDefaultPool { pool, ordinal } => {
                if let Some(pool) = self.place_pool(pool, Via::Ordinal(ordinal), thread) {
                    pool.default_of = Some(ordinal);
                }
            }
            Call::NameManagedPool { pool, via } => match self.place_pool(pool, via, thread) {
                Some(pool) => pool.is_managed = true,
                None => {
                    self.note_doubt(Quality::Partial, || "the job has too many pools to follow".to_owned())
                }
            },
            Call::TrimPool => self.charges.expire(at_ns),
            Call::DestroyPool { pool } => {
                self.charges.pools.forget(pool);
                self.charges.expire(at_ns);
            }
            Call::Context(call) => return self.apply_context(thread, call, at_ns, totals),
            Call::Identify { ordinal, ref uuid } => {
                let device = totals.by_uuid(uuid);
                // The older form of the call names the card, even to a job on one of its partitions.
                if totals.devices[device].listing.as_ref().is_none_or(|(_, listed)| !listed.is_partitioned) {
                    self.evidence.identify(ordinal, device);
                }
                self.place_accounts(totals);
            }
            Call::Locate { device, ref bus_id } => {
                self.evidence.locate(device, totals.by_bus_id(self.vendor, bus_id));
                self.place_accounts(totals);
            }
            Call::MayFree { ref function } => self.note_unsure_free(function),
            Call::Unmodelled { ref function } => {
                self.note_doubt(Quality::Partial, || {
                    format!("the job called {function}, whose memory is not followed")
                });
            }
            Call::Initialise | Call::Fail(_) => return false,
        }
        true
    }

    pub fn forget_thread(&mut self, thread: ThreadKey) {
        self.contexts.forget_thread(thread);
        self.refusals.note_success(thread);
        for account in &mut self.accounts {
            if account.place == Some(Place::Thread(thread))
                && account.device_bytes + account.managed_bytes == 0
            {
                account.place = None;
            }
        }
    }

    /// The device on which an allocation was refused.
    pub fn place_of(
        &mut self,
        failure: &Failure,
        thread: ThreadKey,
        totals: &mut Totals,
    ) -> (Option<Ordinal>, DeviceId) {
        if failure.kind == MemoryKind::Pinned {
            return (None, UNKNOWN_DEVICE);
        }
        let Some(place) = self.contexts.place(failure.via, thread, self.sight == Sight::Whole) else {
            return (None, UNKNOWN_DEVICE);
        };
        let account = self.account(place, totals);
        (self.accounts[account].ordinal, self.accounts[account].device)
    }

    fn place_pool(&mut self, pool: u64, via: Via, thread: ThreadKey) -> Option<&mut Pool> {
        self.contexts.apply(thread, ContextCall::Alias { handle: pool, via }, self.sight == Sight::Whole);
        self.charges.pools.entry(pool)
    }

    fn apply_context(
        &mut self,
        thread: ThreadKey,
        call: ContextCall,
        at_ns: u64,
        totals: &mut Totals,
    ) -> bool {
        match call {
            ContextCall::Alias { handle, .. } => self.charges.pools.forget(handle),
            // What HIP frees here depends on its version, and on how many devices it has.
            ContextCall::ResetCurrent if self.vendor == Vendor::Amd => {
                self.note_unsure_free("hipDeviceReset")
            }
            _ => {}
        }
        let destroyed = self.contexts.apply(thread, call, self.sight == Sight::Whole);
        if let ContextCall::RetainPrimary { context, ordinal } | ContextCall::Create { context, ordinal } =
            call
        {
            self.evidence.may_have_new_device = true;
            let account = self.account(Place::Context(context), totals);
            self.accounts[account].ordinal = Some(ordinal);
            self.place_accounts(totals);
            return true;
        }
        if destroyed.is_empty() {
            return false;
        }
        self.changed_ns = at_ns;
        for place in destroyed {
            let Some(position) = self.accounts.iter().position(|account| account.place == Some(place)) else {
                continue;
            };
            for block in self.allocations.free_account(position as u32) {
                self.shrink(block, at_ns, totals);
            }
            self.accounts[position].place = None;
        }
        // The context's own memory went too, and only the driver knows how much that was.
        self.charges.expire(at_ns);
        self.free_unknown(at_ns);
        true
    }

    fn note_doubt(&mut self, quality: Quality, reason: impl FnOnce() -> String) {
        if self.doubt.as_ref().is_none_or(|doubt| doubt.quality < quality) {
            self.doubt = Some(Doubt::new(quality, reason()));
        }
    }

    /// Memory on the host is pinned, and unless a pool's, belongs to the thread's context.
    fn block(
        &mut self,
        kind: MemoryKind,
        bytes: u64,
        via: Via,
        call: &TracedCall,
        totals: &mut Totals,
    ) -> Block {
        let place = |via| self.contexts.place(via, call.thread, self.sight == Sight::Whole);
        let named = place(via);
        let pool = self.charges.pools.find(via, named.and_then(|place| self.contexts.ordinal(place)));
        let here = || place(Via::Thread).unwrap_or(Place::Thread(call.thread));
        let (kind, place) = match named {
            _ if self.charges.pools.is_managed(pool) => (MemoryKind::Managed, named.unwrap_or_else(here)),
            Some(place) => (kind, place),
            None if kind == MemoryKind::Pooled => (MemoryKind::Pinned, Place::Host),
            None => (MemoryKind::Pinned, here()),
        };
        Block {
            bytes: bytes.min(MAX_BLOCK_BYTES),
            kind,
            account: self.account(place, totals) as u32,
            pool,
            is_exported: false,
            origin: call.origin,
        }
    }

    fn grow(&mut self, block: Block, growth: Growth, totals: &mut Totals) {
        let bytes = block.bytes as i64;
        self.check_growth(block, totals);
        self.adjust(block, bytes, growth.at_ns, totals);
        if !block.is_on_device() {
            return;
        }
        self.refusals.note_success(growth.thread);
        let account = &mut self.accounts[block.account as usize];
        account.recent_growth_bytes = account.recent_growth_bytes.saturating_add(bytes);
        if account.device == UNKNOWN_DEVICE {
            Peak::new(account.device_bytes as u64, growth.at_ns).offer_to(&mut account.unplaced_peak);
        }
        self.charges.note_growth(account, block, growth.entered_ns);
    }

    fn shrink(&mut self, block: Block, at_ns: u64, totals: &mut Totals) {
        self.may_have_withheld_peak |= self.withholds_memory();
        totals.let_go(&block);
        self.adjust(block, -(block.bytes as i64), at_ns, totals);
        if block.is_on_device() {
            self.charges.note_free(&mut self.accounts[block.account as usize], block, at_ns);
        }
    }

    fn adjust(&mut self, block: Block, change_bytes: i64, at_ns: u64, totals: &mut Totals) {
        let account = &mut self.accounts[block.account as usize];
        match block.kind {
            MemoryKind::Managed => account.managed_bytes += change_bytes,
            MemoryKind::Pinned => self.pinned_bytes += change_bytes,
            MemoryKind::Device | MemoryKind::Pooled | MemoryKind::Array => {
                account.device_bytes += change_bytes;
                if block.kind == MemoryKind::Pooled {
                    account.pooled_bytes += change_bytes;
                }
                self.changed_ns = at_ns;
                self.torch.mark_stale(account.ordinal);
                self.allocation_book.enter(
                    &mut totals.allocation_holders,
                    block.holding(),
                    change_bytes.signum() * self.left_out.block_count(&block),
                    at_ns,
                );
            }
        }
    }

    /// With every call seen, an unknown address is a mistake or an import, and frees nothing.
    fn free_unknown(&mut self, at_ns: u64) -> bool {
        if self.sight != Sight::Late {
            return false;
        }
        self.unknown_free_ns = Some(at_ns);
        self.changed_ns = at_ns;
        self.torch.mark_stale(None);
        true
    }
}

#[derive(Clone, Copy)]
struct Growth {
    thread: ThreadKey,
    entered_ns: u64,
    at_ns: u64,
}
