//! Gives the current thread's Python stack a key, and sends the stack when the key is new.
//!
//! Older kernels verify every turn of a loop, and much of a turn again for each branch in it. So
//! loops branch as little as they can, and each has a function of its own and keeps its results in
//! a map, which leaves the verifier one state to go on from wherever the loop ended.

mod branchless;
mod code;
mod walk;
mod window;

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC},
    helpers::generated::bpf_probe_read_kernel,
    macros::map,
    maps::{Array, HashMap, LruHashMap},
};
use tracer_common::{
    python::{Frames, Interpreter, Part, Stack},
    records::Kind,
};

use crate::{
    kernel::{Task, current_tgid, current_tid, now_ns},
    ring::Record,
    shared::{Sieve, WANTS_STACKS, entry},
    tensors::is_autograd_thread,
};
use window::{Stretch, Window};

/// Stands for a stack that could not be taken. No record ever defines it.
const LOST: u64 = 1;

/// A stack is recognised by its addresses, but new code can take the address of code that was freed.
/// So its contents are checked too: on each early use, and then now and again.
const CHECKED_USES: u32 = 8;
const USES_BETWEEN_CHECKS: u32 = 128;
const TIME_BETWEEN_CHECKS_NS: u64 = 1_000_000_000;

/// Keyed by pid and filled by the loader.
#[map]
static PYTHON_INTERPRETERS: HashMap<u32, Interpreter> = HashMap::with_max_entries(4096, BPF_F_NO_PREALLOC);

#[map]
static PYTHON_INTERPRETERS_SIEVE: Sieve = Sieve::new();

/// A thread's own room to work in. A CPU's would not do, since a uprobe can be preempted.
#[repr(C)]
struct Thread {
    /// Not last, since the verifier allows for offsets a little past its end.
    stretch: Stretch,
    /// The register that leads to its thread-local storage.
    pointer: u64,
    /// Where its `PyThreadState` was last found, and the head of the list that led there.
    list: u64,
    state: u64,
    /// The last state in the list that had its id, with frames or without.
    own_state: u64,
    /// Non-zero if it keeps one state for life, as a main thread and autograd's threads do.
    is_long_lived: u64,
    /// The address of its innermost frame, or zero.
    frame: u64,
    /// Of the addresses in its stack.
    hash: u64,
    /// Of those and the contents.
    key: u64,
    window: Window,
    frames: Frames,
}

/// Keyed by thread id in the host's namespace.
#[map]
static PYTHON_THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(8192, BPF_F_NO_PREALLOC);

/// Zeros to start a [`Thread`] from, which is too large for the stack.
#[map]
static PYTHON_BLANK: Array<Thread> = Array::with_max_entries(1, 0);

struct SentStack {
    key: u64,
    checked_ns: u64,
    uses: u32,
    /// Non-zero once other code was seen at the same addresses.
    is_changeable: u32,
}

/// Keyed by the hash of a stack's addresses. One that is evicted is sent again.
#[map]
static PYTHON_STACKS: LruHashMap<u64, SentStack> = LruHashMap::with_max_entries(16_384, 0);

#[inline(always)]
pub fn may_run_python(pid: u32) -> bool {
    PYTHON_INTERPRETERS_SIEVE.may_hold(pid.into())
}

/// The key of the current thread's stack; zero if it has no Python frames.
#[inline(always)]
pub fn capture(pid: u32) -> u64 {
    let Some(interpreter) = entry(&PYTHON_INTERPRETERS, &pid) else { return 0 };
    let Some(thread) = current_thread() else { return LOST };
    if !walk::take_frames(interpreter, thread) {
        return 0;
    }
    if let Some(sent) = sent_stack(thread) {
        sent.uses = sent.uses.wrapping_add(1);
        let at_ns = now_ns();
        let is_due = sent.uses < CHECKED_USES
            || sent.uses % USES_BETWEEN_CHECKS == 0
            || at_ns.wrapping_sub(sent.checked_ns) > TIME_BETWEEN_CHECKS_NS;
        // Without `--stacks` only failures come here, and they can afford the check.
        if !is_due && sent.is_changeable == 0 && WANTS_STACKS.load() != 0 {
            return sent.key;
        }
        sent.checked_ns = at_ns;
    }
    check_and_send(pid, interpreter, thread)
}

#[inline(always)]
fn current_thread() -> Option<&'static mut Thread> {
    let tid = current_tid();
    if let Some(thread) = entry(&PYTHON_THREADS, &tid) {
        return Some(thread);
    }
    PYTHON_THREADS.insert(tid, PYTHON_BLANK.get(0)?, BPF_ANY.into()).ok()?;
    let thread = entry(&PYTHON_THREADS, &tid)?;
    thread.pointer = Task::current().thread_pointer();
    thread.is_long_lived = (tid == current_tgid() || is_autograd_thread()).into();
    Some(thread)
}

#[inline(always)]
fn sent_stack(thread: &Thread) -> Option<&'static mut SentStack> {
    // SAFETY: the kernel keeps a value's memory valid until the program ends, even if it is deleted.
    PYTHON_STACKS.get_ptr_mut(thread.hash).map(|sent| unsafe { &mut *sent })
}

#[inline(never)]
fn check_and_send(pid: u32, interpreter: &Interpreter, thread: &mut Thread) -> u64 {
    code::identify_all(pid, interpreter, thread);
    let key = thread.key;
    let earlier_key = sent_stack(thread).map_or(LOST, |sent| sent.key);
    if key == LOST || key == earlier_key {
        return key;
    }
    let Some(mut record) = Record::<Stack>::reserve(Kind::Python, pid) else { return LOST };
    let fields = record.fields();
    (fields.part, fields.key) = (Part::Stack as u64, key);
    let (to, from) = (&raw mut fields.frames, &raw const thread.frames);
    // SAFETY: both are whole `Frames`. A plain copy would be verified word by word.
    unsafe { bpf_probe_read_kernel(to.cast(), size_of::<Frames>() as u32, from.cast()) };
    // New code went without a wake-up, and a job's first step can bring much of it.
    record.submit_urgently();
    // Only now, so that a thread which finds the entry writes its own record after this one. Two
    // that race both send the stack, which does no harm.
    let sent = SentStack { key, checked_ns: now_ns(), uses: 0, is_changeable: (earlier_key != LOST).into() };
    let _ = PYTHON_STACKS.insert(thread.hash, sent, BPF_ANY.into());
    key
}

/// Folds a word into a hash.
#[inline(always)]
fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

/// A forked child has its parent's interpreter, at the same addresses.
#[inline(always)]
pub fn inherit(parent_pid: u32, child_pid: u32) {
    if let Some(parent) = entry(&PYTHON_INTERPRETERS, &parent_pid) {
        PYTHON_INTERPRETERS_SIEVE.count(child_pid.into(), 1);
        let _ = PYTHON_INTERPRETERS.insert(child_pid, *parent, BPF_ANY.into());
        renew(child_pid);
    }
}

/// The process has a new image. Its entry stays, since an exec maps the program before it is
/// announced, and the loader may have been quick. A stale entry leads to no thread state.
#[inline(always)]
pub fn renew(pid: u32) {
    if let Some(interpreter) = entry(&PYTHON_INTERPRETERS, &pid) {
        interpreter.image = mix(now_ns(), u64::from(pid) << 40);
    }
}

/// The process has exited.
#[inline(always)]
pub fn forget(pid: u32) {
    let _ = PYTHON_INTERPRETERS.remove(pid);
}

#[inline(always)]
pub fn forget_thread(tid: u32) {
    let _ = PYTHON_THREADS.remove(tid);
}
