//! Writing records to the ring buffer.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE},
    macros::map,
    maps::{PerCpuArray, RingBuf, ring_buf::RingBufEntry},
};
use tracer_common::records::{Header, Kind};

use crate::{
    kernel::{current_tid, now_ns},
    shared::count_loss,
};

/// The loader chooses the size.
#[map]
static RING: RingBuf = RingBuf::with_byte_size(0, 0);

/// Waking the reader triples the cost of a probed call, so it mostly wakes on its own timer. It is
/// woken only when it is this far behind.
const WAKING_BACKLOG_BYTES: u64 = 256 << 10;
/// Each CPU looks at the backlog when it has written this much.
const LOOK_EVERY_BYTES: u64 = 16 << 10;

/// Since the CPU last looked at the backlog. A count that preemption spoils only puts off a look.
#[map]
static WRITTEN_BYTES: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// A reserved record with its header written. `T` must start with a [`Header`].
pub struct Record<T: 'static>(RingBufEntry<T>);

impl<T> Record<T> {
    #[inline(always)]
    pub fn reserve(kind: Kind, pid: u32) -> Option<Self> {
        Self::reserve_for(kind, pid, current_tid())
    }

    #[inline(always)]
    pub fn reserve_for(kind: Kind, pid: u32, tid: u32) -> Option<Self> {
        let Some(mut entry) = RING.reserve::<T>(0) else {
            count_loss();
            return None;
        };
        let header = Header { kind: kind as u32, pid, at_ns: now_ns(), thread: tid.into() };
        // SAFETY: every record type is `repr(C)` and starts with a header.
        unsafe { entry.as_mut_ptr().cast::<Header>().write(header) };
        Some(Self(entry))
    }

    #[inline(always)]
    pub fn fields(&mut self) -> &mut T {
        // SAFETY: the ring's memory is initialised, and records are made of integers.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline(always)]
    pub fn submit(self) {
        let mut flags = BPF_RB_NO_WAKEUP;
        if let Some(written_bytes) = WRITTEN_BYTES.get_ptr_mut(0) {
            // SAFETY: an array's values live as long as the map.
            let written_bytes = unsafe { &mut *written_bytes };
            *written_bytes += size_of::<T>() as u64;
            if *written_bytes >= LOOK_EVERY_BYTES {
                *written_bytes = 0;
                if RING.query(BPF_RB_AVAIL_DATA.into()) >= WAKING_BACKLOG_BYTES {
                    flags = BPF_RB_FORCE_WAKEUP;
                }
            }
        }
        self.0.submit(flags.into());
    }

    #[inline(always)]
    pub fn submit_urgently(self) {
        self.0.submit(BPF_RB_FORCE_WAKEUP.into());
    }

    #[inline(always)]
    pub fn discard(self) {
        self.0.discard(BPF_RB_NO_WAKEUP.into());
    }
}

#[inline(always)]
pub fn is_over_half_full() -> bool {
    RING.query(BPF_RB_AVAIL_DATA.into()) > RING.query(BPF_RB_RING_SIZE.into()) / 2
}

/// Writes a record that is a header alone.
#[inline(always)]
pub fn announce(kind: Kind, pid: u32) {
    if let Some(record) = Record::<Header>::reserve(kind, pid) {
        record.submit();
    }
}

/// Writes a record whose length varies, without waking the reader. Says whether there was room.
///
/// # Safety
/// `record` must be readable for `bytes`, and start with a [`Header`].
#[inline(always)]
pub unsafe fn write_quietly(record: *const u8, bytes: usize) -> bool {
    // SAFETY: the caller vouches for the range.
    let record = unsafe { core::slice::from_raw_parts(record, bytes) };
    RING.output::<[u8]>(record, BPF_RB_NO_WAKEUP.into()).is_ok()
}
