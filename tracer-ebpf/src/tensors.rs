//! PyTorch's own reports of each tensor and each refusal, which it makes for its profiler.
//!
//! The allocator throws, so these are probed at entry only.

use aya_ebpf::{helpers::bpf_get_current_comm, macros::uprobe, programs::ProbeContext};
use tracer_common::records::{Kind, Tensor};

use crate::{driver, process, python_stack, ring::Record, shared::WANTS_STACKS, torch};

/// PyTorch's numbers for CUDA and HIP devices.
const GPU_TYPES: [u8; 2] = [1, 6];

/// A `c10::Device` is a type and an index, a byte each. The rest of its register is junk.
#[inline(always)]
fn gpu_ordinal(device: u64) -> Option<u32> {
    (device as u8 == GPU_TYPES[0] || device as u8 == GPU_TYPES[1]).then_some((device >> 8) as u8 as u32)
}

/// `(address, bytes, allocated, reserved, device)`
#[uprobe]
fn tensor_changed(context: ProbeContext) -> u32 {
    let argument = |index| context.arg::<u64>(index).unwrap_or(0);
    let Some(ordinal) = gpu_ordinal(argument(4)) else { return 0 };
    let Some(pid) = process::current().map(|process| process.pid) else { return 0 };
    let wants_stack = WANTS_STACKS.load() != 0 && argument(1) as i64 > 0;
    let python_stack = if wants_stack { python_stack::capture(pid) } else { 0 };
    if let Some(mut record) = Record::<Tensor>::reserve(Kind::Tensor, pid) {
        let fields = record.fields();
        (fields.address, fields.bytes) = (argument(0), argument(1) as i64);
        (fields.allocated_bytes, fields.reserved_bytes) = (argument(2), argument(3));
        (fields.python_stack, fields.ordinal) = (python_stack, ordinal);
        fields.is_autograd_thread = (wants_stack && python_stack == 0 && is_autograd_thread()).into();
        record.submit();
    }
    0
}

/// `(bytes, allocated, reserved, device)`. Counters and stack are taken here, since both change
/// as Python unwinds.
#[uprobe]
fn torch_out_of_memory(context: ProbeContext) -> u32 {
    let argument = |index| context.arg::<u64>(index).unwrap_or(0);
    let Some(ordinal) = gpu_ordinal(argument(3)) else { return 0 };
    let Some((pid, _)) = driver::hook_hit(&context) else { return 0 };
    let python_stack = python_stack::capture(pid);
    torch::copy_now(pid);
    if let Some(mut record) = Record::<Tensor>::reserve(Kind::OutOfMemory, pid) {
        let fields = record.fields();
        (fields.address, fields.bytes) = (0, argument(0) as i64);
        (fields.allocated_bytes, fields.reserved_bytes) = (argument(1), argument(2));
        (fields.python_stack, fields.ordinal) = (python_stack, ordinal);
        fields.is_autograd_thread = is_autograd_thread().into();
        record.submit_urgently();
    }
    0
}

#[inline(always)]
pub fn is_autograd_thread() -> bool {
    bpf_get_current_comm().is_ok_and(|name| {
        let [start, _]: [u64; 2] = zerocopy::transmute!(name);
        start == u64::from_ne_bytes(*b"pt_autog")
    })
}
