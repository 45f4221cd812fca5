//! Finds the offsets of kernel struct members in the running kernel's type information.
//!
//! The BTF crates build an object for each of some 150,000 types, which costs more time and
//! memory than all the rest of start-up. This keeps one position for each type instead.

use anyhow::{Context, Result, ensure};
use tracer_common::offsets::{KernelOffsets, PLAIN_COUNTER_BYTES};
use zerocopy::FromBytes;

const MAGIC: u32 = 0xeb9f;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// `typedef`, `volatile`, `const`, `restrict` and type tags: other names for the type they hold.
const ALIASES: [u32; 5] = [8, 9, 10, 11, 18];
const THREAD_POINTER: &[&str] =
    if cfg!(target_arch = "x86_64") { &["thread", "fsbase"] } else { &["thread", "uw", "tp_value"] };

pub fn kernel_offsets() -> Result<KernelOffsets> {
    let bytes = std::fs::read("/sys/kernel/btf/vmlinux").context(
        "cannot read /sys/kernel/btf/vmlinux; the kernel must be built with CONFIG_DEBUG_INFO_BTF",
    )?;
    let btf =
        Btf::parse(&bytes).context("the kernel's type information is in a form that is not understood")?;
    let [task, signal, pid, upid, mm] = ["task_struct", "signal_struct", "pid", "upid", "mm_struct"]
        .map(|name| btf.find_struct(name).with_context(|| format!("the kernel has no struct {name}")));
    let (task, signal, pid, upid, mm) = (task?, signal?, pid?, upid?, mm?);
    let offset = |parent: Type<'_>, name: &str| {
        let member = btf
            .member(parent, name)
            .with_context(|| format!("the kernel's structs have no member {name}"))?;
        anyhow::Ok(member.0)
    };
    // Only `--cgroup` reads these, and a kernel that lacks them has no cgroup to name.
    let for_cgroups = |parent, path: &[&str]| {
        btf.find_struct(parent).and_then(|parent| btf.nested_offset(parent, path)).unwrap_or(0)
    };
    let (mm_rss, mm_rss_stride) = btf.resident_counters(mm).unwrap_or((0, 0));
    ensure!(upid.size() > 0, "the kernel's struct upid is empty");
    Ok(KernelOffsets {
        task_mm: offset(task, "mm")?,
        task_tgid: offset(task, "tgid")?,
        task_comm: offset(task, "comm")?,
        task_group_leader: offset(task, "group_leader")?,
        task_real_parent: offset(task, "real_parent")?,
        task_thread_pid: offset(task, "thread_pid")?,
        task_signal: offset(task, "signal")?,
        task_thread_pointer: btf
            .nested_offset(task, THREAD_POINTER)
            .context("the kernel keeps no thread pointer")?,
        task_cgroups: for_cgroups("task_struct", &["cgroups"]),
        css_set_dfl_cgrp: for_cgroups("css_set", &["dfl_cgrp"]),
        cgroup_parent: for_cgroups("cgroup", &["self", "parent"]),
        cgroup_kn: for_cgroups("cgroup", &["kn"]),
        cgroup_root: for_cgroups("cgroup", &["root"]),
        cgroup_root_hierarchy_id: for_cgroups("cgroup_root", &["hierarchy_id"]),
        kernfs_node_id: for_cgroups("kernfs_node", &["id"]),
        signal_live: offset(signal, "live")?,
        pid_level: offset(pid, "level")?,
        pid_numbers: offset(pid, "numbers")?,
        upid_size: upid.size(),
        upid_nr: offset(upid, "nr")?,
        upid_ns: offset(upid, "ns")?,
        mm_users: offset(mm, "mm_users")?,
        mm_arg_start: offset(mm, "arg_start")?,
        mm_arg_end: offset(mm, "arg_end")?,
        mm_rss,
        mm_rss_stride,
    })
}

/// A type's words: its name, its kind and count, its size or inner type, and then its entries.
#[derive(Clone, Copy)]
struct Type<'a>(&'a [u32]);

impl Type<'_> {
    fn kind(self) -> u32 {
        self.0[1] >> 24 & 0x7f
    }

    fn size(self) -> u32 {
        self.0[2]
    }
}

struct Btf<'a> {
    types: Vec<Type<'a>>,
    strings: &'a [u8],
}

impl<'a> Btf<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ([magic, header_len, types_at, types_len, strings_at, strings_len], _) =
            <[u32; 6]>::read_from_prefix(bytes).ok()?;
        let section = |at: u32, len: u32| bytes.get((header_len + at) as usize..)?.get(..len as usize);
        let mut words =
            <[u32]>::ref_from_bytes(section(types_at, types_len).filter(|_| magic & 0xffff == MAGIC)?)
                .ok()?;
        let mut types = Vec::new();
        while let [_, info, _, ..] = *words {
            let count = info as usize & 0xff_ffff;
            let entry_words = match Type(words).kind() {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 1,
                ARRAY => 3,
                6 | 13 => 2 * count,
                STRUCT | UNION | 15 | 19 => 3 * count,
                // Its length is unknown, so nothing after it can be read; the structs may all be in.
                _ => break,
            };
            let (own, rest) = words.split_at_checked(3 + entry_words)?;
            types.push(Type(own));
            words = rest;
        }
        Some(Self { types, strings: section(strings_at, strings_len)? })
    }

    fn is_named(&self, name_at: u32, name: &str) -> bool {
        let rest = self.strings.get(name_at as usize..).and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    fn resolve(&self, id: u32) -> Option<Type<'a>> {
        let found = *self.types.get((id as usize).checked_sub(1)?)?;
        if ALIASES.contains(&found.kind()) { self.resolve(found.0[2]) } else { Some(found) }
    }

    fn find_struct(&self, name: &str) -> Option<Type<'a>> {
        self.types.iter().copied().find(|found| found.kind() == STRUCT && self.is_named(found.0[0], name))
    }

    /// A member's offset in bytes, and its type. Looks inside anonymous members.
    fn member(&self, parent: Type<'a>, name: &str) -> Option<(u32, Type<'a>)> {
        if ![STRUCT, UNION].contains(&parent.kind()) {
            return None;
        }
        parent.0[3..].chunks_exact(3).find_map(|member| {
            let (offset, own_type) = ((member[2] & 0xff_ffff) / 8, self.resolve(member[1])?);
            if self.is_named(member[0], name) {
                Some((offset, own_type))
            } else if member[0] == 0 {
                self.member(own_type, name).map(|(inner, own_type)| (offset + inner, own_type))
            } else {
                None
            }
        })
    }

    fn nested_offset(&self, parent: Type<'a>, path: &[&str]) -> Option<u32> {
        let Some((name, rest)) = path.split_first() else { return Some(0) };
        let (offset, member) = self.member(parent, name)?;
        Some(offset + self.nested_offset(member, rest)?)
    }

    /// The first counter's offset and the stride, for the two representations that are known.
    fn resident_counters(&self, mm: Type<'a>) -> Option<(u32, u32)> {
        let (offset, counters) = self.member(mm, "rss_stat")?;
        if counters.kind() == STRUCT && self.is_named(counters.0[0], "mm_rss_stat") {
            return Some((offset + self.member(counters, "count")?.0, PLAIN_COUNTER_BYTES));
        }
        let element = self.resolve(*counters.0.get(3).filter(|_| counters.kind() == ARRAY)?)?;
        let count_offset =
            self.member(element, "count").filter(|_| self.is_named(element.0[0], "percpu_counter"))?.0;
        Some((offset + count_offset, element.size()))
    }
}
