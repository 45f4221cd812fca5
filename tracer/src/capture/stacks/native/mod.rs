//! Unwinds a copy of a thread's stack into named frames, by the unwind tables of its files.

mod binary;
mod code;
mod demangle;
mod eh_frame;
mod machine;
mod rule;
mod symbols;
#[cfg(test)]
mod tests;

use rustc_hash::FxHashMap;
use tracer_common::native::NativeStack;
use zerocopy::FromBytes;

use crate::{
    capture::discover::mapping::Mapping,
    model::{
        Pid,
        stack::{Frame, Stack},
    },
};
use binary::Site;
use code::Code;
use machine::HOST;
use rule::Rule;

const MAX_FRAMES: usize = 64;
/// Past this many, all are forgotten and read again as they are needed.
const MAX_REMEMBERED_SITES: usize = 16_384;

/// Unwinds copied stacks. It has a thread to itself, and may be slow.
#[derive(Default)]
pub struct Unwinder {
    code: Code,
    /// By a binary's id and an offset in it.
    sites: FxHashMap<(u64, u64), Site>,
}

impl Unwinder {
    /// Code that a traced process has mapped; it may be given twice, and the process may be gone.
    pub fn mapped(&mut self, mapping: Mapping) {
        self.code.add(mapping);
    }

    /// The process has exited or exec'd, and its earlier records have all been given.
    pub fn forget(&mut self, pid: Pid) {
        self.code.forget(pid);
    }

    /// `record` is of kind `NativeStack`.
    pub fn unwind(&mut self, pid: Pid, record: &[u8]) -> Stack {
        let mut frames = Vec::new();
        let copy = NativeStack::read_from_bytes(record).ok();
        let is_cut = copy.and_then(|copy| self.walk(pid, &copy, &mut frames)).is_none();
        Stack { frames, is_cut }
    }

    /// None unless the walk reaches the thread's start.
    fn walk(&mut self, pid: Pid, copy: &NativeStack, frames: &mut Vec<Frame>) -> Option<()> {
        let mut registers = HOST.registers(&copy.registers);
        let mut address = copy.registers[HOST.instruction_word];
        let at_entry = Rule::at_entry(HOST);
        for depth in 0..MAX_FRAMES {
            // No file holds generated code, nor the trampoline of a pending return probe.
            let (frame, rule) = self.describe(pid, address)?;
            frames.push(frame);
            let rule = if depth == 0 { &at_entry } else { rule? };
            if rule.is_outermost {
                return Some(());
            }
            let resumes_at = rule.follow(HOST, &mut registers, |address| copy.word(address))?;
            // A call may be a function's last instruction, and return to another's first.
            address = resumes_at.checked_sub(u64::from(!rule.is_signal))?;
        }
        None
    }

    fn describe(&mut self, pid: Pid, address: u64) -> Option<(Frame, Option<&Rule>)> {
        let (mapping, binary) = self.code.find(pid, address)?;
        let offset = (address - mapping.start).checked_add(mapping.offset)?;
        if self.sites.len() >= MAX_REMEMBERED_SITES {
            self.sites.clear();
        }
        let site = binary.map(|binary| {
            let read = || binary.site(offset, || self.code.spare_functions()).unwrap_or_default();
            &*self.sites.entry((binary.id, offset)).or_insert_with(read)
        });
        let frame = Frame {
            function: site.and_then(|site| site.function.clone()).unwrap_or_else(|| format!("{offset:#x}")),
            file: mapping.file.path.to_string_lossy().into_owned(),
            line: None,
        };
        Some((frame, site.and_then(|site| site.rule.as_ref())))
    }
}
