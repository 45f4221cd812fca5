//! The edges of the ranges that a job marks for profilers, and of its interpreter's life.

use aya_ebpf::{helpers::generated::bpf_probe_read_user_str, macros::uprobe, programs::ProbeContext};
use tracer_common::records::{Kind, RangeBegan, RangeEnded, RangeKind};

use crate::{
    driver::cookie,
    kernel::read_user,
    process,
    ring::{Record, announce},
    torch,
};

/// On x86-64 the address of a function's result takes the first argument's register.
const AFTER_RESULT: usize = if cfg!(bpf_target_arch = "x86_64") { 1 } else { 0 };

/// Where `nvtxEventAttributes_t` has its message's type, which the message follows.
const NVTX_MESSAGE_OFFSET: u64 = 32;
const NVTX_ASCII: u32 = 1;

#[uprobe]
fn range_began(context: ProbeContext) -> u32 {
    let Some(pid) = process::current().map(|process| process.pid) else { return 0 };
    let kind = cookie(&context);
    let name: u64 = if kind == RangeKind::Nvtx as u64 {
        context.arg(0).unwrap_or(0)
    } else if kind == RangeKind::NvtxAttributes as u64 {
        let attributes: u64 = context.arg(0).unwrap_or(0);
        match read_user::<[u64; 2]>(attributes + NVTX_MESSAGE_OFFSET) {
            Some([message_type, message]) if message_type as u32 == NVTX_ASCII => message,
            _ => 0,
        }
    } else if kind == RangeKind::RecordFunction as u64 {
        // Both of libstdc++'s string layouts start with a pointer to the text.
        context.arg(AFTER_RESULT).and_then(read_user).unwrap_or(0)
    } else {
        0
    };
    torch::after_any_release(pid);
    if let Some(mut record) = Record::<RangeBegan>::reserve(Kind::RangeBegan, pid) {
        let fields = record.fields();
        fields.kind = kind;
        // SAFETY: the helper checks the address, and leaves an empty string if it is bad.
        unsafe {
            bpf_probe_read_user_str(
                fields.name.as_mut_ptr().cast(),
                fields.name.len() as u32,
                name as *const _,
            )
        };
        record.submit();
    }
    0
}

#[uprobe]
fn range_ended(context: ProbeContext) -> u32 {
    let Some(pid) = process::current().map(|process| process.pid) else { return 0 };
    torch::after_any_release(pid);
    if let Some(mut record) = Record::<RangeEnded>::reserve(Kind::RangeEnded, pid) {
        record.fields().kind = cookie(&context);
        record.submit();
    }
    0
}

/// Python is about to free everything, so this is the end as far as the job's own code goes.
#[uprobe]
fn interpreter_finalising(_: ProbeContext) -> u32 {
    if let Some(process) = process::current() {
        announce(Kind::InterpreterFinalising, process.pid);
    }
    0
}
