//! Writing records to the ring buffer.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE},
    macros::map,
    maps::{RingBuf, ring_buf::RingBufEntry},
};
use tracer_common::records::{Header, Kind};

use crate::{
    kernel::{current_tid, now_ns},
    shared::count_loss,
};

/// The loader chooses the size.
#[map]
static RING: RingBuf = RingBuf::with_byte_size(0, 0);

/// Waking the reader triples the cost of a probed call, so it mostly wakes on its own timer. It
/// is woken only as the backlog passes each multiple of this, in case it is asleep.
const WAKE_EVERY_BYTES: u64 = 256 << 10;

/// A reserved record with its header written. `T` must start with a [`Header`].
pub struct Record<T: 'static>(RingBufEntry<T>);

impl<T> Record<T> {
    #[inline(always)]
    pub fn reserve(kind: Kind, pid: u32) -> Option<Self> {
        let Some(mut entry) = RING.reserve::<T>(0) else {
            count_loss();
            return None;
        };
        let header = Header { kind: kind as u32, pid, at_ns: now_ns(), thread: current_tid().into() };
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
        let backlog_bytes = RING.query(BPF_RB_AVAIL_DATA.into());
        let own_bytes = size_of::<T>() as u64 + 8;
        let has_passed_mark =
            backlog_bytes >= WAKE_EVERY_BYTES && backlog_bytes % WAKE_EVERY_BYTES < own_bytes;
        self.0.submit(if has_passed_mark { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into());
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
