//! Copies a thread's registers and the top of its stack.

use aya_ebpf::{
    bindings::pt_regs,
    helpers::generated::{bpf_probe_read_kernel, bpf_probe_read_user},
    programs::ProbeContext,
};
use tracer_common::{
    native::{CHUNK_BYTES, NativeStack, REGISTER_WORDS},
    records::Kind,
};

use crate::{
    driver::position,
    ring::{self, Record},
};

const SMALLEST_PAGE_BYTES: u64 = 4096;
const REGISTER_BYTES: usize = size_of::<pt_regs>();
const _: () = assert!(REGISTER_BYTES <= REGISTER_WORDS * 8);

/// At the entry of a driver call that may take memory, with `--stacks`.
#[inline(always)]
pub fn capture(context: &ProbeContext, pid: u32) {
    // The rest of the ring is for the records that the figures depend on.
    if ring::is_over_half_full() {
        return;
    }
    let Some(mut record) = Record::<NativeStack>::reserve(Kind::NativeStack, pid) else { return };
    let fields = record.fields();
    let registers = fields.registers.as_mut_ptr();
    // SAFETY: the destination is large enough, and the helper zeroes it if it cannot read the source.
    unsafe { bpf_probe_read_kernel(registers.cast(), REGISTER_BYTES as u32, context.regs.cast()) };

    let (_, stack) = position(context.regs);
    let start = stack & !(CHUNK_BYTES as u64 - 1);
    let (mut copied, mut is_readable) = (0, true);
    for (index, chunk) in fields.chunks.iter_mut().enumerate() {
        let address = start.wrapping_add((index * CHUNK_BYTES) as u64);
        // A failed read costs a fault, so each page is tried once. Later pages are still tried,
        // since the gap may be a local buffer that was never touched.
        if is_readable || address.is_multiple_of(SMALLEST_PAGE_BYTES) {
            // SAFETY: the length is the destination's, and the helper checks the source.
            let status =
                unsafe { bpf_probe_read_user(chunk.as_mut_ptr().cast(), CHUNK_BYTES as u32, address as _) };
            is_readable = status == 0;
            copied |= u64::from(is_readable) << index;
        }
    }
    (fields.address, fields.copied) = (start, copied);
    record.submit();
}
