//! What is kept for each thread that has made a probed call.
//!
//! The table is an array, since a lookup in a hash map is a call into the kernel, and three of
//! those would be a fifth of what a traced allocation and free add to empty probes.

use aya_ebpf::{macros::map, maps::Array};
use tracer_common::{maps::scatter, records::CALL_ARGUMENTS};

use crate::{
    kernel::{Task, current_tid},
    process,
    shared::{count_loss, replace, swap},
};

/// With 4,000 threads, one new thread in 80,000 finds all its places taken, and counts as a loss.
const SLOTS: u32 = 16_384;
const PLACES_A_THREAD: u32 = 8;

#[map]
static THREADS: Array<Thread> = Array::with_max_entries(SLOTS, 0);

/// A call that has been entered and will be reported at its return.
pub struct Pending {
    /// The stack pointer at entry; zero when no call is pending.
    pub stack: u64,
    pub cookie: u64,
    pub entered_ns: u64,
    pub arguments: [u64; CALL_ARGUMENTS],
    pub last_argument: u64,
}

pub struct Thread {
    /// The address of its `task_struct`, which the kernel gives with no call; zero while the slot is free.
    task: i64,
    /// In the host's namespace.
    tid: u32,
    pub pid: u32,
    pub has_marked_process: u8,
    pub has_announced: u8,
    last_attachment: u16,
    last_site: u64,
    pub in_driver: Pending,
    pub in_runtime: Pending,
}

impl Thread {
    /// The pid and the thread id.
    #[inline(always)]
    pub fn ids(&self) -> (u32, u32) {
        (self.pid, self.tid)
    }

    /// Whether this hit is the last one again, through another attachment to the same file. Two
    /// overlay mounts of one library cannot be told apart from outside.
    #[inline(always)]
    pub fn repeats(&mut self, site: u64, attachment: u16) -> bool {
        if site == self.last_site && attachment != self.last_attachment {
            return true;
        }
        (self.last_site, self.last_attachment) = (site, attachment);
        false
    }
}

/// The first of the thread's places that passes the test.
#[inline(always)]
fn search(task: Task, is_wanted: impl Fn(&mut Thread) -> bool) -> Option<&'static mut Thread> {
    let (first, step) = (scatter(task.0, SLOTS), (task.0 >> 6) as u32 | 1);
    (0..PLACES_A_THREAD).find_map(|place| {
        let slot = THREADS.get_ptr_mut(first.wrapping_add(place.wrapping_mul(step)) % SLOTS)?;
        // SAFETY: an array's values live as long as the map, and only a slot's owner uses more than `task`.
        let thread = unsafe { &mut *slot };
        is_wanted(thread).then_some(thread)
    })
}

/// None unless it has made a probed call.
#[inline(always)]
pub fn find(task: Task) -> Option<&'static mut Thread> {
    search(task, |thread| thread.task == task.0 as i64)
}

/// None outside the tree.
#[inline(always)]
pub fn current() -> Option<&'static mut Thread> {
    find(Task::current()).or_else(enrol)
}

#[inline(always)]
fn enrol() -> Option<&'static mut Thread> {
    let pid = process::current_or_joined();
    if pid == 0 {
        return None;
    }
    let task = Task::current();
    let Some(thread) = search(task, |thread| replace(&mut thread.task, 0, task.0 as i64) == 0) else {
        count_loss();
        return None;
    };
    (thread.pid, thread.has_marked_process, thread.has_announced, thread.last_site) = (pid, 0, 0, 0);
    (thread.tid, thread.in_driver.stack, thread.in_runtime.stack) = (current_tid(), 0, 0);
    Some(thread)
}

/// Says whether the thread had made a probed call.
#[inline(never)]
pub fn forget(task: Task) -> bool {
    find(task).map(|thread| swap(&mut thread.task, 0)).is_some()
}
