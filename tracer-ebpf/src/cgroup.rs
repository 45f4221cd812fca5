//! Takes in each process that enters the traced cgroup from outside, at that very moment.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use tracer_common::{maps::State, records::Kind};

use crate::{
    kernel::{Cgroup, Task},
    process,
    shared::state,
};

/// Levels from a process's cgroup up to the traced one. The loader's polls find any that is deeper.
const MAX_DEPTH: u32 = 32;

#[raw_tracepoint(tracepoint = "cgroup_attach_task")]
fn cgroup_attach_task(context: RawTracePointContext) -> i32 {
    admit(Task(context.arg(2)), Cgroup(context.arg(0)));
    0
}

/// `clone3` can start a child in another cgroup of version 2, which is not announced as a move.
#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn cgroup_fork(context: RawTracePointContext) -> i32 {
    let child = Task(context.arg(1));
    let cgroup = child.unified_cgroup();
    if process::current().is_none() && cgroup.0 != Task::current().unified_cgroup().0 {
        admit(child, cgroup);
    }
    0
}

#[inline(always)]
fn admit(task: Task, cgroup: Cgroup) {
    if let Some(state) = state()
        && is_traced(cgroup, state)
        && task.memory().0 != 0
        && let pid = task.pid(state)
        && pid != 0
        && pid != state.loader_pid
    {
        // A vfork child has its parent's memory until it execs, and the parent stays outside.
        process::take_in(task, Kind::MovedIn, task.memory().0 != task.parent().memory().0, state);
    }
}

#[inline(always)]
fn is_traced(mut cgroup: Cgroup, state: &State) -> bool {
    if cgroup.hierarchy() != state.cgroup_hierarchy {
        return false;
    }
    for _ in 0..MAX_DEPTH {
        if cgroup.0 == 0 {
            break;
        }
        if cgroup.id() == state.cgroup_id {
            return true;
        }
        cgroup = cgroup.parent();
    }
    false
}
