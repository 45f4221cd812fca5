//! Calls to GPU drivers and runtimes. Two programs serve every function; its cookie says how.

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC, pt_regs},
    helpers::generated::bpf_get_attach_cookie,
    macros::{map, uprobe, uretprobe},
    maps::HashMap,
    programs::{ProbeContext, RetProbeContext},
};
use tracer_common::{
    cookie::{CallCookie, Fetch},
    records::{CALL_ARGUMENTS, Call, Kind},
};

use crate::{
    kernel::{current_tid, now_ns, read_user},
    native_stack, process, python_stack,
    ring::Record,
    shared::{WANTS_STACKS, count_loss, entry},
    torch,
};

/// The same in every driver and runtime that is probed.
const OUT_OF_MEMORY: i32 = 2;

/// A call that has been entered and will be reported at its return.
#[derive(Default)]
struct Pending {
    /// The stack pointer at entry; zero when no call is pending.
    stack: u64,
    cookie: u64,
    entered_ns: u64,
    arguments: [u64; CALL_ARGUMENTS],
}

#[derive(Default)]
struct Thread {
    pid: u32,
    has_marked_process: u16,
    last_attachment: u16,
    last_site: u64,
    in_driver: Pending,
    in_runtime: Pending,
}

/// Keyed by thread id in the host's namespace.
#[map]
static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(65_536, BPF_F_NO_PREALLOC);

/// Says whether the thread had made a probed call.
#[inline(always)]
pub fn forget_thread(tid: u32) -> bool {
    THREADS.remove(tid).is_ok()
}

#[inline(always)]
fn current_thread() -> Option<&'static mut Thread> {
    let tid = current_tid();
    if let Some(thread) = entry(&THREADS, &tid) {
        return Some(thread);
    }
    let fresh = Thread { pid: process::current()?.pid, ..Thread::default() };
    if THREADS.insert(tid, fresh, BPF_ANY.into()).is_err() {
        count_loss();
    }
    entry(&THREADS, &tid)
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
fn position(registers: *const pt_regs) -> (u64, u64) {
    // SAFETY: a uprobe's context is the thread's registers.
    let registers = unsafe { &*registers };
    #[cfg(bpf_target_arch = "x86_64")]
    return (registers.rip, registers.rsp);
    #[cfg(bpf_target_arch = "aarch64")]
    return (registers.pc, registers.sp);
}

#[uprobe]
fn call_entered(context: ProbeContext) -> u32 {
    let Some(thread) = current_thread() else { return 0 };
    let raw_cookie = cookie(&context);
    let cookie = decode(raw_cookie);
    let (site, stack) = position(context.regs);
    if site == thread.last_site && cookie.attachment != thread.last_attachment {
        return 0;
    }
    (thread.last_site, thread.last_attachment) = (site, cookie.attachment);
    if !is_counted_layer(thread, cookie) {
        return 0;
    }
    let pending =
        if cookie.has(CallCookie::RUNTIME) { &mut thread.in_runtime } else { &mut thread.in_driver };
    // Exports may call each other; the outermost call stands for them all.
    if stack < pending.stack {
        return 0;
    }
    let argument = |index| context.arg::<u64>(index).unwrap_or(0);
    pending.arguments = [argument(0), argument(1), argument(2), argument(3), argument(4)];
    if cookie.has(CallCookie::AT_RETURN) {
        (pending.stack, pending.cookie, pending.entered_ns) = (stack, raw_cookie, now_ns());
        // At entry, since the return probe is about to replace the return address on the stack.
        if WANTS_STACKS.load() != 0 && cookie.has(CallCookie::GROWS) {
            native_stack::capture(&context, thread.pid, pending.arguments[1]);
        }
    } else {
        (pending.stack, pending.entered_ns) = (0, 0);
        report(thread.pid, pending, cookie, 0, 0);
    }
    0
}

/// The stack is taken between two functions, so that one state reaches it and it is verified once.
#[uretprobe]
fn call_returned(context: RetProbeContext) -> u32 {
    let Some(thread) = entry(&THREADS, &current_tid()) else { return 0 };
    let python_stack = if wants_stack(&context, thread) { python_stack::capture(thread.pid) } else { 0 };
    report_return(&context, thread, python_stack);
    0
}

/// The call that is returning, unless it is one made inside another.
#[inline(always)]
fn returning<'a>(context: &RetProbeContext, thread: &'a mut Thread) -> Option<&'a mut Pending> {
    let is_runtime = decode(cookie(context)).has(CallCookie::RUNTIME);
    let pending = if is_runtime { &mut thread.in_runtime } else { &mut thread.in_driver };
    let (_, stack) = position(context.regs);
    (pending.stack != 0 && stack >= pending.stack).then_some(pending)
}

#[inline(never)]
fn wants_stack(context: &RetProbeContext, thread: &mut Thread) -> bool {
    returning(context, thread).is_some_and(|pending| decode(pending.cookie).has(CallCookie::GROWS))
        && (context.ret::<u64>() as i32 == OUT_OF_MEMORY || WANTS_STACKS.load() != 0)
}

#[inline(never)]
fn report_return(context: &RetProbeContext, thread: &mut Thread, python_stack: u64) {
    let pid = thread.pid;
    let Some(pending) = returning(context, thread) else { return };
    pending.stack = 0;
    let cookie = decode(pending.cookie);
    // The runtime call in which the driver was first seen has just been counted there.
    if !(cookie.has(CallCookie::RUNTIME) && uses_driver()) {
        report(pid, pending, cookie, context.ret::<u64>() as i32, python_stack);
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
        && cookie.has(CallCookie::GROWS | CallCookie::SHRINKS)
        && let Some(process) = process::current()
    {
        process.uses_driver = 1;
        thread.has_marked_process = 1;
    }
    true
}

#[inline(always)]
fn report(pid: u32, call: &Pending, cookie: CallCookie, status: i32, python_stack: u64) {
    if cookie.has(CallCookie::GROWS | CallCookie::SHRINKS) {
        torch::before_driver_change(pid, cookie.has(CallCookie::GROWS));
    }
    let Some(mut record) = Record::<Call>::reserve(Kind::Call, pid) else { return };
    let fields = record.fields();
    fields.entered_ns = call.entered_ns;
    fields.arguments = call.arguments;
    fields.fetched = [fetch(call, cookie.fetches[0], status), fetch(call, cookie.fetches[1], status)];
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
fn fetch(call: &Pending, wanted: Fetch, status: i32) -> u64 {
    // Spelled out, since the verifier loses track of an index that is checked and then reloaded.
    let base = match wanted.argument {
        0 => call.arguments[0],
        1 => call.arguments[1],
        2 => call.arguments[2],
        _ => return 0,
    };
    read_user(base + u64::from(wanted.offset)).unwrap_or_else(|| {
        if status == 0 {
            count_loss();
        }
        0
    })
}
