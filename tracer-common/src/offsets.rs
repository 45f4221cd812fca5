//! Where the running kernel keeps the fields that the programs read.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Byte offsets, named `struct_member`, taken from the kernel's BTF at load time.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct KernelOffsets {
    pub task_mm: u32,
    pub task_tgid: u32,
    pub task_comm: u32,
    pub task_group_leader: u32,
    pub task_real_parent: u32,
    pub task_thread_pid: u32,
    pub task_signal: u32,
    /// The user thread pointer, which is inside `task_struct::thread`.
    pub task_thread_pointer: u32,
    pub task_cgroups: u32,
    pub css_set_dfl_cgrp: u32,
    /// The parent of `cgroup::self`, the member with which every cgroup begins.
    pub cgroup_parent: u32,
    pub cgroup_kn: u32,
    pub cgroup_root: u32,
    pub cgroup_root_hierarchy_id: u32,
    pub kernfs_node_id: u32,
    pub signal_live: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_nr: u32,
    pub upid_ns: u32,
    pub mm_users: u32,
    pub mm_arg_start: u32,
    pub mm_arg_end: u32,
    /// The first resident-page counter.
    pub mm_rss: u32,
    /// From one counter to the next; zero when their type is not understood.
    pub mm_rss_stride: u32,
}

/// The stride of the plain resident counters that kernels had before 6.2.
pub const PLAIN_COUNTER_BYTES: u32 = 8;
