//! One process's live allocations, and the rules for when each one's memory goes.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{gpu::PoolId, holders::Holding};
use crate::model::{call::MemoryKind, stack::Origin};

/// Some memory, and the account that it is charged to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub bytes: u64,
    pub kind: MemoryKind,
    pub account: u32,
    pub pool: Option<PoolId>,
    /// A file descriptor for it was given out, whose closing no probe sees.
    pub is_exported: bool,
    pub origin: Origin,
}

impl Block {
    pub fn holding(&self) -> Holding {
        Holding { origin: self.origin, bytes: self.bytes }
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self.kind, MemoryKind::Device | MemoryKind::Pooled | MemoryKind::Array)
    }
}

/// Memory from the virtual-memory allocator. It lives while it has a handle or a mapping.
struct Physical {
    block: Block,
    handles: u32,
    mappings: u32,
}

/// Handle values are reused while the old memory is still mapped, so each creation has a serial.
type Serial = u64;

#[derive(Default)]
pub struct Allocations {
    by_address: FxHashMap<u64, Block>,
    /// Kept apart, since the job may register a range that the driver allocated.
    registered: FxHashMap<u64, Block>,
    physical: FxHashMap<Serial, Physical>,
    handles: FxHashMap<u64, Serial>,
    /// Start address to length and memory. Imported memory is another process's, and has none.
    mappings: BTreeMap<u64, (u64, Option<Serial>)>,
    last_serial: Serial,
}

/// The address or handle was not one that the table holds.
pub struct Unknown;

impl Allocations {
    /// Returns the block that was at this address, whose free must have been missed.
    pub fn allocate(&mut self, address: u64, block: Block) -> Option<Block> {
        self.by_address.insert(address, block)
    }

    pub fn free(&mut self, address: u64) -> Result<Block, Unknown> {
        self.by_address.remove(&address).ok_or(Unknown)
    }

    pub fn register(&mut self, address: u64, block: Block) -> Option<Block> {
        self.registered.insert(address, block)
    }

    pub fn unregister(&mut self, address: u64) -> Option<Block> {
        self.registered.remove(&address)
    }

    /// Frees what a destroyed context takes with it, which leaves out pools and virtual memory.
    pub fn free_account(&mut self, account: u32) -> Vec<Block> {
        let is_pooled = |block: &Block| block.kind == MemoryKind::Pooled || block.pool.is_some();
        [&mut self.by_address, &mut self.registered]
            .into_iter()
            .flat_map(|table| table.extract_if(|_, block| block.account == account && !is_pooled(block)))
            .map(|(_, block)| block)
            .collect()
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.by_address.values().chain(self.physical.values().map(|physical| &physical.block))
    }

    pub fn create(&mut self, handle: u64, block: Block) {
        self.last_serial += 1;
        self.physical.insert(self.last_serial, Physical { block, handles: 1, mappings: 0 });
        self.handles.insert(handle, self.last_serial);
    }

    pub fn map(&mut self, address: u64, bytes: u64, handle: u64) {
        let serial = self.handles.get(&handle).copied();
        if let Some(physical) = serial.and_then(|serial| self.physical.get_mut(&serial)) {
            physical.mappings += 1;
        }
        self.mappings.insert(address, (bytes, serial));
    }

    pub fn retain(&mut self, address: u64, handle: u64) {
        if let Some((start, &(bytes, Some(serial)))) = self.mappings.range(..=address).next_back()
            && address - start < bytes
            && let Some(physical) = self.physical.get_mut(&serial)
        {
            physical.handles += 1;
            self.handles.insert(handle, serial);
        }
    }

    pub fn export(&mut self, handle: u64) {
        if let Some(physical) = self.handles.get(&handle).and_then(|serial| self.physical.get_mut(serial)) {
            physical.block.is_exported = true;
        }
    }

    pub fn release(&mut self, handle: u64) -> Result<Option<Block>, Unknown> {
        let serial = *self.handles.get(&handle).ok_or(Unknown)?;
        let physical = self.physical.get_mut(&serial).ok_or(Unknown)?;
        physical.handles -= 1;
        if physical.handles == 0 {
            self.handles.remove(&handle);
        }
        Ok(self.collect(serial))
    }

    /// Returns the memory that went, and whether the table knew the whole range.
    pub fn unmap(&mut self, address: u64, bytes: u64) -> (Vec<Block>, bool) {
        let range = address..address.saturating_add(bytes);
        let removed: Vec<_> =
            self.mappings.extract_if(range, |_, _| true).map(|(_, mapping)| mapping).collect();
        let mut freed = Vec::new();
        let mut known_bytes = 0_u64;
        for (mapped_bytes, serial) in removed {
            let Some(serial) = serial else { continue };
            known_bytes = known_bytes.saturating_add(mapped_bytes);
            if let Some(physical) = self.physical.get_mut(&serial) {
                physical.mappings -= 1;
            }
            freed.extend(self.collect(serial));
        }
        (freed, known_bytes >= bytes)
    }

    fn collect(&mut self, serial: Serial) -> Option<Block> {
        let physical = self.physical.get(&serial)?;
        if physical.handles > 0 || physical.mappings > 0 {
            return None;
        }
        self.physical.remove(&serial).map(|physical| physical.block)
    }
}
