//! gputrace's kernel programs. They filter, copy and count; the loader does the thinking.
//!
//! No program writes to a job's memory, signals it or makes it wait.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has no other atomic read-modify-write")]

mod cgroup;
mod driver;
mod host_memory;
mod kernel;
mod native_stack;
mod process;
mod python_stack;
mod ranges;
mod ring;
mod shared;
mod tensors;
mod threads;
mod torch;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program in which this is reachable.
    loop {}
}

/// The helpers that read user memory are open only to GPL-compatible programs.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
