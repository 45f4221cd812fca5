//! Which processes are traced: the tree, followed through fork, exec and exit.

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::bpf_probe_read_user_buf,
    macros::{map, raw_tracepoint},
    maps::HashMap,
    programs::RawTracePointContext,
};
use aya_log_ebpf::debug;
use tracer_common::{
    maps::State,
    records::{Executed, Header, Kind, Started},
};

use crate::{
    host_memory,
    kernel::{Task, current_tgid, current_tid, read},
    python_stack,
    ring::{Record, announce},
    shared::{WANTS_EVERYONE, count_loss, entry, state},
    threads, torch,
};

pub struct Process {
    /// In the loader's namespace.
    pub pid: u32,
    /// Non-zero once the driver's allocators were seen, which then stand for the runtime's.
    pub uses_driver: u32,
}

/// Keyed by process id in the host's namespace.
#[map]
static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(32_768, BPF_F_NO_PREALLOC);

/// The pids that the loader wants adopted, for the length of one adoption.
#[map]
static ROOTS: HashMap<u32, u8> = HashMap::with_max_entries(32_768, BPF_F_NO_PREALLOC);

/// Generations between a running process and its nearest traced ancestor. Parents mostly come
/// first in a pass, and the loader repeats passes, so deeper trees are found too.
const ADOPTION_DEPTH: u32 = 16;

#[inline(always)]
pub fn current() -> Option<&'static mut Process> {
    entry(&PROCESSES, &current_tgid())
}

/// The current process's pid, if it is in the tree or every caller of a GPU library is to be.
#[inline(never)]
pub fn current_or_joined() -> u32 {
    if let Some(process) = current() {
        return process.pid;
    }
    let (task, Some(state)) = (Task::current(), state().filter(|_| WANTS_EVERYONE.load() != 0)) else {
        return 0;
    };
    let pid = task.pid(state);
    if pid == 0 || pid == state.loader_pid {
        return 0;
    }
    if join(task, Kind::Joined, state).is_some() {
        host_memory::follow(task.memory(), pid);
    }
    pid
}

/// Adds the task's process to the tree and returns its pid, unless it was there already.
#[inline(always)]
fn join(task: Task, kind: Kind, state: &State) -> Option<u32> {
    let (tgid, pid) = (task.tgid(), task.pid(state));
    if PROCESSES.insert(tgid, Process { pid, uses_driver: 0 }, BPF_NOEXIST.into()).is_err() {
        if entry(&PROCESSES, &tgid).is_none() {
            count_loss();
        }
        return None;
    }
    if let Some(mut record) = Record::<Started>::reserve(kind, pid) {
        record.fields().parent_pid = task.parent().pid(state);
        record.fields().host_pid = tgid;
        record.fields().name = task.name();
        // What a newcomer holds already can be learned only while it lives.
        if kind == Kind::MovedIn { record.submit_urgently() } else { record.submit() }
    }
    Some(pid)
}

/// Runs for every task when the loader asks, and adopts the roots and their descendants.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
fn adopt(context: *const [u64; 2]) -> i32 {
    // SAFETY: a task iterator's context is two pointers, the second being the task.
    let task = unsafe { (*context)[1] };
    // Reading the pointer back makes it a plain number to the verifier.
    let task = Task(read(&raw const task as u64));
    if let Some(state) = state() {
        adopt_task(task, state);
    }
    0
}

#[inline(always)]
fn adopt_task(task: Task, state: &mut State) {
    // The iterator runs in the loader.
    (state.namespace_level, state.namespace) = Task::current().namespace();
    state.loader_pid = Task::current().pid(state);
    if task.memory().0 == 0 || task.tgid() == current_tgid() {
        return;
    }
    if ROOTS.get_ptr(task.pid(state)).is_none() && !has_traced_ancestor(task) {
        return;
    }
    if take_in(task, Kind::Adopted, state.root_is_held == 0, state) {
        state.adopted += 1;
    }
}

/// Adds a running process to the tree, and says whether it is new there.
#[inline(always)]
pub fn take_in(task: Task, kind: Kind, counts_memory: bool, state: &State) -> bool {
    let Some(pid) = join(task, kind, state) else { return false };
    host_memory::count_threads(task.live_threads().into());
    let memory = task.memory();
    if counts_memory && memory.0 != 0 {
        host_memory::follow(memory, pid);
    }
    // It may have exited on another CPU just before it was added.
    if !task.has_live_threads() {
        leave(task.tgid(), pid);
    }
    true
}

#[inline(always)]
fn has_traced_ancestor(mut task: Task) -> bool {
    for _ in 0..ADOPTION_DEPTH {
        task = task.parent();
        if entry(&PROCESSES, &task.tgid()).is_some() {
            return true;
        }
    }
    false
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn sched_process_fork(context: RawTracePointContext) -> i32 {
    let child = Task(context.arg(1));
    // In case the kernel skipped the exit of the last thread at that address.
    threads::forget(child);
    let Some(parent) = current() else { return 0 };
    host_memory::count_threads(1);
    // A new thread has its process's id, so `join` passes over it.
    if let Some(state) = state()
        && let Some(pid) = join(child, Kind::Forked, state)
    {
        host_memory::follow(child.memory(), pid);
        python_stack::inherit(parent.pid, pid);
        debug!(&context, "process {} forked {}", context.tgid(), child.tgid());
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn sched_process_exec(context: RawTracePointContext) -> i32 {
    let Some(process) = current() else { return 0 };
    let task = Task::current();
    process.uses_driver = 0;
    threads::forget(task);
    python_stack::forget_thread(current_tid());
    python_stack::renew(process.pid);
    torch::forget(process.pid);
    if let Some(mut record) = Record::<Executed>::reserve(Kind::Executed, process.pid) {
        let fields = record.fields();
        fields.name = task.name();
        let (address, len) = task.memory().arguments();
        let len = len.min(fields.arguments.len() as u64);
        // SAFETY: the helper checks the address, and zeroes the buffer if it is bad.
        let _ =
            unsafe { bpf_probe_read_user_buf(address as *const u8, &mut fields.arguments[..len as usize]) };
        fields.arguments_len = len;
        record.submit();
    }
    host_memory::follow(task.memory(), process.pid);
    debug!(&context, "process {} ran exec", context.tgid());
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn sched_process_exit(context: RawTracePointContext) -> i32 {
    // First, since another thread may just have taken the process out of the tree.
    let has_called = threads::forget(Task::current());
    python_stack::forget_thread(current_tid());
    let Some(pid) = current().map(|process| process.pid) else { return 0 };
    host_memory::count_threads(-1);
    if has_called {
        announce(Kind::ThreadExited, pid);
    }
    if !Task::current().has_live_threads() {
        leave(current_tgid(), pid);
        debug!(&context, "process {} exited", context.tgid());
    }
    0
}

#[raw_tracepoint(tracepoint = "mark_victim")]
fn mark_victim(context: RawTracePointContext) -> i32 {
    // Older kernels pass a thread id, which is nearly always the leader's; newer ones, the task.
    let victim: u64 = context.arg(0);
    let tgid = if victim >> 32 == 0 { victim as u32 } else { Task(victim).tgid() };
    if let Some(process) = entry(&PROCESSES, &tgid)
        && let Some(record) = Record::<Header>::reserve(Kind::KilledForMemory, process.pid)
    {
        record.submit_urgently();
    }
    0
}

#[inline(always)]
fn leave(tgid: u32, pid: u32) {
    // Several threads can each find themselves the last; one of them wins the removal.
    if PROCESSES.remove(tgid).is_ok() {
        python_stack::forget(pid);
        torch::forget(pid);
        announce(Kind::Exited, pid);
    }
}
