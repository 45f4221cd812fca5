//! Reads of kernel structures and of the job's memory, by address.

use aya_ebpf::{
    Global,
    helpers::{
        bpf_get_current_pid_tgid, bpf_probe_read_kernel, bpf_probe_read_user,
        generated::{bpf_get_current_task, bpf_ktime_get_ns},
    },
};
use tracer_common::{
    maps::State,
    offsets::{KernelOffsets, PLAIN_COUNTER_BYTES},
};

#[unsafe(no_mangle)]
// SAFETY: it holds only integers. The loader replaces the zeros.
static OFFSETS: Global<KernelOffsets> = Global::new(unsafe { core::mem::zeroed() });

/// Loads one field of [`OFFSETS`], where `Global::load` would copy them all to the small stack.
macro_rules! offset {
    ($field:ident) => {
        // SAFETY: `Global` wraps its value and nothing else. The read is volatile since the value
        // that the compiler sees is not the one that is loaded.
        u64::from(unsafe {
            (&raw const (*(&raw const OFFSETS).cast::<KernelOffsets>()).$field).read_volatile()
        })
    };
}

/// Zero if the address cannot be read.
#[inline(always)]
pub fn read<T: Default>(address: u64) -> T {
    // SAFETY: the helper checks the address, and every `T` used here is made of integers.
    unsafe { bpf_probe_read_kernel(address as *const T) }.unwrap_or_default()
}

#[inline(always)]
pub fn read_user<T>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the address, and every `T` used here is made of integers.
    unsafe { bpf_probe_read_user(address as *const T) }.ok()
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper has no precondition.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn current_tgid() -> u32 {
    (bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
pub fn current_tid() -> u32 {
    bpf_get_current_pid_tgid() as u32
}

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no precondition.
        Self(unsafe { bpf_get_current_task() })
    }

    /// The process id in the host's namespace.
    #[inline(always)]
    pub fn tgid(self) -> u32 {
        read(self.0 + offset!(task_tgid))
    }

    #[inline(always)]
    pub fn name(self) -> [u8; 16] {
        read(self.leader().0 + offset!(task_comm))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(self.0 + offset!(task_real_parent)))
    }

    #[inline(always)]
    pub fn memory(self) -> Memory {
        Memory(read(self.0 + offset!(task_mm)))
    }

    /// Its cgroup of version 2.
    #[inline(always)]
    pub fn unified_cgroup(self) -> Cgroup {
        Cgroup(read(read::<u64>(self.0 + offset!(task_cgroups)) + offset!(css_set_dfl_cgrp)))
    }

    /// The register that leads to the thread's local storage, as the kernel last saved it.
    #[inline(always)]
    pub fn thread_pointer(self) -> u64 {
        read(self.0 + offset!(task_thread_pointer))
    }

    /// Whether any thread of the process has yet to begin its exit.
    #[inline(always)]
    pub fn live_threads(self) -> i32 {
        read(read::<u64>(self.0 + offset!(task_signal)) + offset!(signal_live))
    }

    #[inline(always)]
    pub fn has_live_threads(self) -> bool {
        self.live_threads() != 0
    }

    /// The depth and address of the task's own PID namespace.
    #[inline(always)]
    pub fn namespace(self) -> (u32, u64) {
        let ids = self.ids();
        let level = read(ids + offset!(pid_level));
        (level, read(Self::id_at(ids, level) + offset!(upid_ns)))
    }

    /// The process id as the loader sees it; zero outside the loader's namespace.
    #[inline(always)]
    pub fn pid(self, state: &State) -> u32 {
        let ids = self.ids();
        let id = Self::id_at(ids, state.namespace_level);
        let is_visible = read::<u32>(ids + offset!(pid_level)) >= state.namespace_level
            && read::<u64>(id + offset!(upid_ns)) == state.namespace;
        if is_visible { read(id + offset!(upid_nr)) } else { 0 }
    }

    #[inline(always)]
    fn leader(self) -> Self {
        Self(read(self.0 + offset!(task_group_leader)))
    }

    #[inline(always)]
    fn ids(self) -> u64 {
        read(self.leader().0 + offset!(task_thread_pid))
    }

    #[inline(always)]
    fn id_at(ids: u64, level: u32) -> u64 {
        ids + offset!(pid_numbers) + u64::from(level) * offset!(upid_size)
    }
}

/// The address of a `cgroup`.
#[derive(Clone, Copy)]
pub struct Cgroup(pub u64);

impl Cgroup {
    #[inline(always)]
    pub fn id(self) -> u64 {
        read(read::<u64>(self.0 + offset!(cgroup_kn)) + offset!(kernfs_node_id))
    }

    #[inline(always)]
    pub fn hierarchy(self) -> u64 {
        read::<u32>(read::<u64>(self.0 + offset!(cgroup_root)) + offset!(cgroup_root_hierarchy_id)).into()
    }

    /// Zero for a root.
    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(self.0 + offset!(cgroup_parent)))
    }
}

/// An `mm_struct` whose type the verifier knows, so that it is read with no call into the kernel.
#[derive(Clone, Copy)]
pub struct TypedMemory(pub u64);

impl TypedMemory {
    /// The verifier allows any arithmetic on a pointer only once it has been negated.
    #[inline(always)]
    pub fn address(self) -> Memory {
        let mut address = self.0;
        // SAFETY: it changes one register, and changes it back.
        unsafe {
            core::arch::asm!("{0} = -{0}", "{0} = -{0}", inout(reg) address, options(pure, nomem, nostack))
        };
        Memory(address)
    }

    #[inline(always)]
    fn load<T>(self, offset: u64) -> T {
        // SAFETY: the verifier checks the offset against the type, and a load that faults gives zero.
        unsafe { ((self.0 + offset) as *const T).read_volatile() }
    }

    #[inline(always)]
    pub fn is_in_use(self) -> bool {
        self.load::<i32>(offset!(mm_users)) != 0
    }

    /// As [`Memory::pages`], but `counter` must be a constant.
    #[inline(always)]
    pub fn pages(self, counter: usize) -> i64 {
        // Before Linux 6.2 the counters are of a type that the verifier cannot look into.
        if offset!(mm_rss_stride) == PLAIN_COUNTER_BYTES.into() {
            return self.address().pages(counter);
        }
        self.load::<i64>(counter_offset(counter)).max(0)
    }
}

#[inline(always)]
fn counter_offset(counter: usize) -> u64 {
    offset!(mm_rss) + counter as u64 * offset!(mm_rss_stride)
}

/// The address of an `mm_struct`.
#[derive(Clone, Copy)]
pub struct Memory(pub u64);

impl Memory {
    #[inline(always)]
    pub fn counters_are_understood() -> bool {
        offset!(mm_rss_stride) != 0
    }

    #[inline(always)]
    pub fn is_in_use(self) -> bool {
        read::<i32>(self.0 + offset!(mm_users)) != 0
    }

    /// One resident counter. The shared part of a per-CPU counter can dip below zero.
    #[inline(always)]
    pub fn pages(self, counter: usize) -> i64 {
        read::<i64>(self.0 + counter_offset(counter)).max(0)
    }

    /// The address and length of the command line.
    #[inline(always)]
    pub fn arguments(self) -> (u64, u64) {
        let start: u64 = read(self.0 + offset!(mm_arg_start));
        (start, read::<u64>(self.0 + offset!(mm_arg_end)).wrapping_sub(start))
    }
}
