//! Calls to GPU drivers and runtimes. Two programs serve every function; its cookie says how.

use aya_ebpf::{
    EbpfContext,
    bindings::pt_regs,
    helpers::generated::{bpf_get_attach_cookie, bpf_probe_read_user},
    macros::{uprobe, uretprobe},
    programs::{ProbeContext, RetProbeContext},
};
use tracer_common::{
    cookie::{CallCookie, Fetch, HookCookie},
    records::{BriefCall, Call, Header, Kind},
};

use crate::{
    kernel::{Task, now_ns, read_user},
    native_stack, process, python_stack,
    ring::Record,
    shared::{WANTS_STACKS, clear, count_loss},
    threads::{self, Pending, Thread},
    torch,
};

/// The pid and the cookie's value, for a hit in the tree that is not a repeat.
#[inline(always)]
pub fn hook_hit(context: &ProbeContext) -> Option<(u32, u32)> {
    let cookie: HookCookie = zerocopy::transmute!(cookie(context));
    let thread = threads::current()?;
    (!thread.repeats(position(context.regs).0, cookie.attachment as u16))
        .then_some((thread.pid, cookie.value))
}

#[inline(always)]
pub fn cookie(context: &impl EbpfContext) -> u64 {
    // SAFETY: the argument is the program's own context.
    unsafe { bpf_get_attach_cookie(context.as_ptr()) }
}

#[inline(always)]
fn decode(cookie: u64) -> CallCookie {
    // SAFETY: the sizes are equal and a cookie is made of integers.
    unsafe { core::mem::transmute(cookie) }
}

/// The instruction and stack pointers.
#[inline(always)]
pub fn position(registers: *const pt_regs) -> (u64, u64) {
    // SAFETY: a uprobe's context is the thread's registers.
    let registers = unsafe { &*registers };
    #[cfg(bpf_target_arch = "x86_64")]
    return (registers.rip, registers.rsp);
    #[cfg(bpf_target_arch = "aarch64")]
    return (registers.pc, registers.sp);
}

#[uprobe]
fn call_entered(context: ProbeContext) -> u32 {
    let Some(thread) = threads::current() else { return 0 };
    let raw_cookie = cookie(&context);
    let cookie = decode(raw_cookie);
    let (site, stack) = position(context.regs);
    if thread.repeats(site, cookie.attachment) || !is_counted_layer(thread, cookie) {
        return 0;
    }
    if cookie.has(CallCookie::STARTS_LAZILY) && thread.has_announced == 0 {
        thread.has_announced = 1;
        if let Some(record) = Record::<Header>::reserve(Kind::FirstCall, thread.pid) {
            record.submit_urgently();
        }
    }
    let ids = thread.ids();
    let pending =
        if cookie.has(CallCookie::RUNTIME) { &mut thread.in_runtime } else { &mut thread.in_driver };
    // Exports may call each other; the outermost call stands for them all.
    if stack < pending.stack {
        return 0;
    }
    let argument = |index| context.arg::<u64>(index).unwrap_or(0);
    pending.arguments = [argument(0), argument(1), argument(2), argument(3), argument(4), argument(5)];
    if cookie.result.argument == Fetch::LAST_ARGUMENT {
        pending.last_argument =
            if cfg!(bpf_target_arch = "x86_64") { read_user(stack + 8).unwrap_or(0) } else { argument(6) };
    }
    if cookie.has(CallCookie::AT_RETURN) {
        (pending.stack, pending.cookie, pending.entered_ns) = (stack, raw_cookie, now_ns());
        // At entry, since the return probe is about to replace the return address on the stack.
        if WANTS_STACKS.load() != 0 && cookie.has(CallCookie::GROWS) {
            native_stack::capture(&context, ids.0);
        }
    } else {
        (pending.stack, pending.entered_ns) = (0, 0);
        report(ids, pending, cookie, 0, 0);
    }
    0
}

#[uretprobe]
fn call_returned(context: RetProbeContext) -> u32 {
    let Some(thread) = threads::find(Task::current()) else { return 0 };
    let is_notable = context.ret::<u64>() as i32 != 0 || WANTS_STACKS.load() != 0;
    if is_notable && python_stack::may_run_python(thread.pid) {
        report_return_with_stack(&context, thread);
    } else {
        report_return(&context, thread, 0);
    }
    0
}

/// The call that is returning, unless it is one made inside another.
#[inline(always)]
fn returning<'a>(context: &RetProbeContext, thread: &'a mut Thread) -> Option<&'a mut Pending> {
    // Mostly no call to the runtime is pending, and the cookie need not be asked for.
    let is_runtime = thread.in_runtime.stack != 0 && decode(cookie(context)).has(CallCookie::RUNTIME);
    let pending = if is_runtime { &mut thread.in_runtime } else { &mut thread.in_driver };
    let (_, stack) = position(context.regs);
    (pending.stack != 0 && stack >= pending.stack).then_some(pending)
}

/// Nothing but its arguments outlives the taking of the stack, so that is verified once.
#[inline(never)]
fn report_return_with_stack(context: &RetProbeContext, thread: &mut Thread) {
    let python_stack = if is_growing(context, thread) { python_stack::capture(thread.pid) } else { 0 };
    report_return(context, thread, python_stack);
}

#[inline(never)]
fn is_growing(context: &RetProbeContext, thread: &mut Thread) -> bool {
    returning(context, thread).is_some_and(|pending| decode(pending.cookie).has(CallCookie::GROWS))
}

#[inline(always)]
fn report_return(context: &RetProbeContext, thread: &mut Thread, python_stack: u64) {
    let ids = thread.ids();
    let Some(pending) = returning(context, thread) else { return };
    pending.stack = 0;
    let cookie = decode(pending.cookie);
    // The runtime call in which the driver was first seen has just been counted there.
    if !(cookie.has(CallCookie::RUNTIME) && uses_driver()) {
        report(ids, pending, cookie, context.ret::<u64>() as i32, python_stack);
    }
}

#[inline(always)]
fn uses_driver() -> bool {
    process::current().is_some_and(|process| process.uses_driver != 0)
}

/// A call that passes through both the runtime and the driver counts in the driver.
#[inline(always)]
fn is_counted_layer(thread: &mut Thread, cookie: CallCookie) -> bool {
    if cookie.has(CallCookie::RUNTIME) {
        return !uses_driver();
    }
    if thread.has_marked_process == 0
        && !cookie.has(CallCookie::STARTS_LAZILY)
        && cookie.has(CallCookie::GROWS | CallCookie::SHRINKS)
        && let Some(process) = process::current()
    {
        process.uses_driver = 1;
        thread.has_marked_process = 1;
    }
    true
}

#[inline(always)]
fn report((pid, tid): (u32, u32), call: &Pending, cookie: CallCookie, status: i32, python_stack: u64) {
    if cookie.has(CallCookie::GROWS | CallCookie::SHRINKS) {
        torch::before_driver_change(pid, cookie.has(CallCookie::GROWS));
    }
    if cookie.has(CallCookie::BRIEF) && python_stack == 0 {
        let Some(mut record) = Record::<BriefCall>::reserve_for(Kind::Call, pid, tid) else { return };
        let fields = record.fields();
        (fields.entered_ns, fields.row, fields.status) = (call.entered_ns, cookie.row.into(), status);
        fields.arguments = [call.arguments[0], call.arguments[1], call.arguments[2]];
        fetch(call, cookie.result, core::array::from_mut(&mut fields.result), status);
        return record.submit();
    }
    let Some(mut record) = Record::<Call>::reserve_for(Kind::Call, pid, tid) else { return };
    let fields = record.fields();
    fields.entered_ns = call.entered_ns;
    fields.arguments = call.arguments;
    fetch(call, cookie.result, core::array::from_mut(&mut fields.result), status);
    fetch(call, cookie.detail, &mut fields.detail, status);
    fields.python_stack = python_stack;
    fields.row = cookie.row.into();
    fields.status = status;
    if cookie.has(CallCookie::URGENT) {
        record.submit_urgently();
    } else {
        record.submit();
    }
}

#[inline(always)]
fn fetch<const WORDS: usize>(call: &Pending, wanted: Fetch, into: &mut [u64; WORDS], status: i32) {
    clear(into);
    // Spelled out, since the verifier loses track of an index that is checked and then reloaded.
    let address = match wanted.argument {
        0 => call.arguments[0],
        1 => call.arguments[1],
        2 => call.arguments[2],
        3 => call.arguments[3],
        4 => call.arguments[4],
        5 => call.arguments[5],
        _ => call.last_argument,
    };
    let bytes = u32::from(wanted.bytes).min(8 * WORDS as u32);
    if bytes != 0
        // SAFETY: the helper checks the address, and `bytes` is within `into`.
        && unsafe { bpf_probe_read_user(into.as_mut_ptr().cast(), bytes, address as *const _) } != 0
        && status == 0
    {
        count_loss();
    }
}
