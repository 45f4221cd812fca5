//! Copies of PyTorch's allocator counters, taken at the moments that polling would miss.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::bpf_probe_read_user_buf,
    macros::{map, raw_tracepoint, uprobe},
    maps::HashMap,
    programs::{ProbeContext, RawTracePointContext},
};
use tracer_common::{
    maps::TorchWatch,
    records::{Kind, TORCH_DEVICES, TorchCopied, TorchDevice, TorchTrigger},
};

use crate::{
    driver::hook_hit,
    kernel::{read, read_user},
    process,
    ring::Record,
    shared::{Sieve, entry},
};

/// Keyed by pid and filled by the loader. A forked child has no entry, so the stale copy of its
/// parent's counters is never read.
#[map]
static TORCH_WATCHES: HashMap<u32, TorchWatch> = HashMap::with_max_entries(4096, BPF_F_NO_PREALLOC);

#[map]
static TORCH_WATCHES_SIEVE: Sieve = Sieve::new();

#[inline(always)]
pub fn forget(pid: u32) {
    let _ = TORCH_WATCHES.remove(pid);
}

/// Copies the counters at each rise of the driver's total, and before its first fall.
#[inline(always)]
pub fn before_driver_change(pid: u32, is_growth: bool) {
    if !TORCH_WATCHES_SIEVE.may_hold(pid.into()) {
        return;
    }
    let Some(watch) = entry(&TORCH_WATCHES, &pid) else { return };
    if is_growth || watch.has_grown != 0 {
        watch.has_grown = is_growth.into();
        copy_counters(pid, watch, TorchTrigger::Moment as u32);
    }
    watch.has_shrunk = (!is_growth).into();
}

/// Copies the counters if they may differ from what PyTorch last reported for a tensor: it makes
/// no such report when it empties its cache.
#[inline(always)]
pub fn after_any_release(pid: u32) {
    if let Some(watch) = entry(&TORCH_WATCHES, &pid)
        && watch.has_shrunk != 0
    {
        watch.has_shrunk = 0;
        copy_counters(pid, watch, TorchTrigger::Moment as u32);
    }
}

#[inline(always)]
pub fn copy_now(pid: u32) {
    if let Some(watch) = entry(&TORCH_WATCHES, &pid) {
        copy_counters(pid, watch, TorchTrigger::Moment as u32);
    }
}

/// On a function after which the counters are gone. The cookie is the [`TorchTrigger`].
#[uprobe]
fn torch_counters_ending(context: ProbeContext) -> u32 {
    if let Some((pid, trigger)) = hook_hit(&context)
        && let Some(watch) = entry(&TORCH_WATCHES, &pid)
    {
        copy_counters(pid, watch, trigger);
    }
    0
}

#[raw_tracepoint(tracepoint = "signal_deliver")]
fn signal_deliver(context: RawTracePointContext) -> i32 {
    /// SIGCHLD to SIGURG, and SIGWINCH: left to their default action, they do not kill.
    const SURVIVABLE: u64 = 0b111_1111 << 17 | 1 << 28;

    let Some(process) = process::current() else { return 0 };
    let Some(watch) = entry(&TORCH_WATCHES, &process.pid) else { return 0 };
    let signal = context.arg::<u64>(0) as u32;
    // The handler is the first word of `k_sigaction`, and zero is the default action.
    let is_handled = read::<u64>(context.arg(2)) != 0;
    let is_survivable = signal < 32 && SURVIVABLE >> signal & 1 != 0;
    // Every thread of a dying process comes through here, and one copy is enough.
    if !is_handled && !is_survivable && watch.copied_for_signal != signal {
        watch.copied_for_signal = signal;
        copy_counters(process.pid, watch, TorchTrigger::FatalSignal as u32);
    }
    0
}

/// The address of the allocators' pointers, and their number.
#[inline(always)]
fn find_allocators(watch: &TorchWatch) -> Option<(u64, u64)> {
    watch.vectors.iter().find_map(|&address| TorchWatch::elements(read_user(address)?))
}

#[inline(never)]
fn copy_counters(pid: u32, watch: &TorchWatch, trigger: u32) {
    let (pointers, count) = find_allocators(watch).unwrap_or((0, 0));
    let mut copied = 0;
    for ordinal in 0..TORCH_DEVICES {
        if ordinal >= count || !copy_device(pid, pointers, ordinal, watch.in_use_offset) {
            break;
        }
        copied += 1;
    }
    if let Some(mut record) = Record::<TorchCopied>::reserve(Kind::TorchCopied, pid) {
        record.fields().trigger = trigger;
        record.fields().is_whole = (count != 0 && copied == count).into();
        record.submit();
    }
}

/// Says whether the device was dealt with: copied, or found never to have been used.
#[inline(always)]
fn copy_device(pid: u32, pointers: u64, ordinal: u64, in_use_offset: u64) -> bool {
    let Some(allocator) = read_user::<u64>(pointers + 8 * ordinal) else { return false };
    if in_use_offset != 0 && read_user::<u64>(allocator + in_use_offset) == Some(0) {
        return true;
    }
    let Some(mut record) = Record::<TorchDevice>::reserve(Kind::TorchDevice, pid) else { return false };
    record.fields().ordinal = ordinal;
    // SAFETY: the helper checks the address.
    if unsafe { bpf_probe_read_user_buf(allocator as *const u8, &mut record.fields().window) }.is_err() {
        record.discard();
        return false;
    }
    record.submit();
    true
}
