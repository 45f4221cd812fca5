//! Resident memory of the tree, summed in the kernel because it changes on every page fault.
//!
//! Entries are keyed by address space, never by the current task: reclaim, fork and teardown all
//! change one task's counters from another, and a vfork child shares its parent's.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    macros::{btf_tracepoint, map},
    maps::{Array, HashMap},
    programs::BtfTracePointContext,
};
use tracer_common::{
    maps::{AddressSpace, PageGauge},
    records::{AddressSpaceFreed, Kind},
};

use crate::{
    kernel::{Memory, TypedMemory, now_ns},
    ring::Record,
    shared::{Sieve, add, count_loss, entry, raise, state, swap},
};

#[map]
static ADDRESS_SPACES: HashMap<u64, AddressSpace> = HashMap::with_max_entries(32_768, BPF_F_NO_PREALLOC);

#[map]
static ADDRESS_SPACES_SIEVE: Sieve = Sieve::new();

/// The tree's peak since the loader last cleared it, so that a timeline shows every spike.
#[map]
static RECENT_PEAK: Array<PageGauge> = Array::with_max_entries(1, 0);

/// The kernel's counters. Swapped pages are not resident.
const FILE: usize = 0;
const ANONYMOUS: usize = 1;
const SWAPPED: usize = 2;
const SHARED: usize = 3;

/// Starts counting an address space, unless another process of the tree shares it.
#[inline(always)]
pub fn follow(memory: Memory, pid: u32) {
    if !Memory::counters_are_understood() {
        return;
    }
    let fresh = AddressSpace { pid: pid.into(), ..AddressSpace::default() };
    ADDRESS_SPACES_SIEVE.count(memory.0, 1);
    let is_new = ADDRESS_SPACES.insert(memory.0, fresh, BPF_NOEXIST.into()).is_ok();
    if !is_new {
        ADDRESS_SPACES_SIEVE.count(memory.0, -1);
    }
    let Some(space) = entry(&ADDRESS_SPACES, &memory.0) else { return count_loss() };
    if !is_new {
        return;
    }
    set_all(space, |counter| memory.pages(counter));
    // An adopted process may have gone already, and then no event would come to remove it.
    if !memory.is_in_use() {
        release(memory, space);
    }
}

/// Before Linux 6.2 each thread holds back some of its counts, so their number bounds the error.
#[inline(always)]
pub fn count_threads(change: i64) {
    if let Some(state) = state() {
        let threads = add(&mut state.threads, change);
        raise(&mut state.most_threads, threads);
    }
}

#[btf_tracepoint(function = "rss_stat")]
fn rss_stat(context: BtfTracePointContext) -> i32 {
    let typed = TypedMemory(context.arg(0));
    let memory = typed.address();
    if !ADDRESS_SPACES_SIEVE.may_hold(memory.0) {
        return 0;
    }
    let Some(space) = entry(&ADDRESS_SPACES, &memory.0) else { return 0 };
    let counter = context.arg::<u64>(1) as usize & 3;
    if !typed.is_in_use() {
        release(memory, space);
    } else if counter != SWAPPED {
        let pages = match counter {
            FILE => typed.pages(FILE),
            ANONYMOUS => typed.pages(ANONYMOUS),
            _ => typed.pages(SHARED),
        };
        // The kernel batches its updates, so most events change nothing.
        if space.counters[counter] != pages {
            let change = set(space, counter, pages);
            spread(space, change);
        }
    }
    0
}

/// Returns the change. With a plain load and store, two threads would both add the same one.
#[inline(always)]
fn set(space: &mut AddressSpace, counter: usize, pages: i64) -> i64 {
    pages - swap(&mut space.counters[counter], pages)
}

#[inline(always)]
fn set_all(space: &mut AddressSpace, pages: impl Fn(usize) -> i64) {
    let mut change = 0;
    for counter in [FILE, ANONYMOUS, SHARED] {
        change += set(space, counter, pages(counter));
    }
    spread(space, change);
}

/// Adds a change to the totals of the address space and of the tree.
#[inline(always)]
fn spread(space: &mut AddressSpace, change: i64) {
    shift(&mut space.resident, change);
    if let Some(state) = state() {
        let pages = shift(&mut state.resident, change);
        if let Some(recent) = RECENT_PEAK.get_ptr_mut(0) {
            // SAFETY: an array's values live as long as the map.
            note_level(unsafe { &mut *recent }, pages);
        }
    }
}

#[inline(always)]
fn shift(gauge: &mut PageGauge, change: i64) -> i64 {
    let pages = add(&mut gauge.pages, change);
    note_level(gauge, pages);
    pages
}

#[inline(always)]
fn note_level(gauge: &mut PageGauge, pages: i64) {
    if raise(&mut gauge.peak_pages, pages) {
        gauge.peak_at_ns = now_ns();
    }
}

#[inline(always)]
fn release(memory: Memory, space: &mut AddressSpace) {
    set_all(space, |_| 0);
    if let Some(mut record) = Record::<AddressSpaceFreed>::reserve(Kind::AddressSpaceFreed, space.pid as u32)
    {
        record.fields().peak_pages = space.resident.peak_pages;
        record.fields().peak_at_ns = space.resident.peak_at_ns;
        record.submit();
    }
    if ADDRESS_SPACES.remove(memory.0).is_ok() {
        ADDRESS_SPACES_SIEVE.count(memory.0, -1);
    }
}
