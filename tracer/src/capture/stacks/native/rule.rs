//! How to get from a frame to its caller's.
//!
//! A rule is followed exactly or not at all. A guess, such as a frame pointer that may be none,
//! could drop callers from a stack that then looks whole.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, NativeEndian, Operation, Register, RegisterRule,
    UnwindContext, UnwindExpression, UnwindSection,
};

use super::machine::{Machine, REGISTERS, Registers};

/// A function's entry in `.eh_frame`, copied out together with the common entry that it extends.
pub struct Description {
    /// The common entry and then the function's, which points back at it.
    pub bytes: Vec<u8>,
    /// Where the function's entry starts in `bytes`.
    pub offset: usize,
    /// Where the function's entry was linked.
    pub address: u64,
}

/// A register plus an offset, or the word in memory there.
#[derive(Clone, Copy)]
struct Value {
    /// None for the canonical frame address, which is the caller's stack pointer.
    base: Option<Register>,
    offset_bytes: i64,
    is_in_memory: bool,
}

pub struct Rule {
    frame_address: Value,
    /// The registers that differ in the caller; None where one cannot be recovered.
    restored: Vec<(usize, Option<Value>)>,
    /// The function has no caller: it is where a thread starts.
    pub is_outermost: bool,
    /// The caller was interrupted by a signal, and made no call.
    pub is_signal: bool,
}

impl Rule {
    /// For a function that has yet to touch the stack.
    pub fn at_entry(machine: &Machine) -> Self {
        let call_bytes = machine.call_bytes as i64;
        let base = Some(Register(machine.stack_pointer as u16));
        let pushed = Value { base: None, offset_bytes: -call_bytes, is_in_memory: true };
        Self {
            frame_address: Value { base, offset_bytes: call_bytes, is_in_memory: false },
            restored: (call_bytes != 0)
                .then_some((machine.return_address, Some(pushed)))
                .into_iter()
                .collect(),
            is_outermost: false,
            is_signal: false,
        }
    }

    /// None if the description does not cover the linked address, or is not understood.
    pub fn parse(machine: &Machine, description: &Description, address: u64) -> Option<Self> {
        let mut section = EhFrame::new(&description.bytes, NativeEndian);
        section.set_vendor(machine.vendor);
        let bases = BaseAddresses::default()
            .set_eh_frame(description.address.wrapping_sub(description.offset as u64));
        let entry = section
            .fde_from_offset(&bases, EhFrameOffset(description.offset), EhFrame::cie_from_offset)
            .ok()?;
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&section, &bases, &mut context, address).ok()?;

        // Expressions can loop, so only the shapes for realigned stacks and signal frames are read.
        let computed = |expression: &UnwindExpression<usize>| {
            let mut operations = expression.get(&section).ok()?.operations(entry.cie().encoding());
            let Operation::RegisterOffset { register, offset, .. } = operations.next().ok()?? else {
                return None;
            };
            let is_in_memory = match (operations.next().ok()?, operations.next().ok()?) {
                (None, _) => false,
                (Some(Operation::Deref { size: 8, space: false, .. }), None) => true,
                _ => return None,
            };
            Some(Value { base: Some(register), offset_bytes: offset, is_in_memory })
        };
        let sum = |base, offset_bytes| Some(Value { base, offset_bytes, is_in_memory: false });
        let load = |at: Value| (!at.is_in_memory).then_some(Value { is_in_memory: true, ..at });

        let frame_address = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => sum(Some(*register), *offset),
            CfaRule::Expression(expression) => computed(expression),
        }?;
        let restored = row.registers().filter(|(register, _)| usize::from(register.0) < REGISTERS).map(
            |(register, rule)| {
                let value = match rule {
                    RegisterRule::SameValue => sum(Some(*register), 0),
                    RegisterRule::Register(other) => sum(Some(*other), 0),
                    RegisterRule::Offset(offset) => sum(None, *offset).and_then(load),
                    RegisterRule::ValOffset(offset) => sum(None, *offset),
                    RegisterRule::Expression(expression) => computed(expression).and_then(load),
                    RegisterRule::ValExpression(expression) => computed(expression),
                    _ => None,
                };
                (usize::from(register.0), value)
            },
        );
        let return_address = row.register(Register(machine.return_address as u16));
        Some(Self {
            frame_address,
            restored: restored.collect(),
            is_outermost: return_address == Some(RegisterRule::Undefined),
            is_signal: entry.is_signal_trampoline(),
        })
    }

    /// Turns `registers` into the caller's, and gives the address at which it will resume.
    pub fn follow(
        &self,
        machine: &Machine,
        registers: &mut Registers,
        read: impl Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        let own = *registers;
        let evaluate = |value: Value, frame_address: Option<u64>| {
            let base = value.base.map_or(frame_address, |register| *own.get(usize::from(register.0))?)?;
            let sum = base.checked_add_signed(value.offset_bytes)?;
            if value.is_in_memory { read(sum) } else { Some(sum) }
        };
        let frame_address = evaluate(self.frame_address, None)?;
        registers[machine.stack_pointer] = Some(frame_address);
        for &(number, value) in &self.restored {
            registers[number] = value.and_then(|value| evaluate(value, Some(frame_address)));
        }
        // Taken, since the caller's own return address was overwritten by its call.
        Some(registers[machine.return_address].take()? & machine.address_mask)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::{
        super::{
            eh_frame,
            machine::{ARM64, X86_64},
        },
        *,
    };
    use crate::fuzz;

    const FUNCTION: u64 = 0x1000;
    const STACK: u64 = 0x8000;

    /// Of a function of 256 bytes that has these instructions.
    fn description(machine: &Machine, instructions: &[u8]) -> Description {
        let entry =
            |parts: &[&[u8]]| [&(parts.concat().len() as u32).to_ne_bytes(), &parts.concat()[..]].concat();
        let common = entry(&[&[0; 4], &[1, 0, 1, 0x78, machine.return_address as u8]]);
        let back_bytes = common.len() as u32 + 4;
        let own =
            entry(&[&back_bytes.to_ne_bytes(), &FUNCTION.to_ne_bytes(), &256u64.to_ne_bytes(), instructions]);
        Description { offset: common.len(), bytes: [common, own].concat(), address: 0x5000 }
    }

    fn rule(machine: &Machine, instructions: &[u8], at_bytes: u64) -> Option<Rule> {
        Rule::parse(machine, &description(machine, instructions), FUNCTION + at_bytes)
    }

    fn stack(words: &[u64]) -> impl Fn(u64) -> Option<u64> {
        |address| words.get(address.checked_sub(STACK)? as usize / 8).copied()
    }

    #[test]
    fn arm64_returns_through_the_link_register_and_then_through_signed_addresses() {
        let mut pt_regs = [0; 34];
        (pt_regs[30], pt_regs[31]) = (0x1111, STACK);
        let mut registers = ARM64.registers(&pt_regs);
        let words = [0x9000, 0x002a_0000_0000_2222];
        assert_eq!(Rule::at_entry(&ARM64).follow(&ARM64, &mut registers, stack(&words)), Some(0x1111));

        // Signs the return address; the frame is sp + 32, with x29 and x30 at its bottom.
        let signed = rule(&ARM64, &[0x2d, 0x0c, 31, 32, 0x80 | 29, 4, 0x80 | 30, 3], 8).unwrap();
        assert_eq!(signed.follow(&ARM64, &mut registers, stack(&words)), Some(0x2222));
        assert_eq!((registers[29], registers[31]), (Some(0x9000), Some(STACK + 32)));

        let leaf = rule(&ARM64, &[0x0c, 31, 0], 8).unwrap();
        assert_eq!(leaf.follow(&ARM64, &mut registers, stack(&words)), None);
        assert!(!leaf.is_outermost);
        assert!(rule(&ARM64, &[0x0c, 31, 0, 0x07, 30], 8).unwrap().is_outermost);
    }

    #[test]
    fn a_realigned_frame_is_found_through_memory() {
        let mut registers = [None; REGISTERS];
        registers[6] = Some(STACK + 8);
        // The frame's address is at rbp - 8, and the caller's rbp at rbp.
        let realigned = rule(&X86_64, &[0x0f, 3, 0x76, 0x78, 0x06, 0x10, 6, 2, 0x76, 0, 0x80 | 16, 1], 8);
        let words = [STACK + 32, 0x9000, 0, 0x2222];
        assert_eq!(realigned.unwrap().follow(&X86_64, &mut registers, stack(&words)), Some(0x2222));
        assert_eq!((registers[6], registers[7]), (Some(0x9000), Some(STACK + 32)));
    }

    #[test]
    fn there_is_no_rule_past_the_function_or_for_an_expression_that_loops() {
        let plain = [0x0c, 7, 8, 0x80 | 16, 1];
        assert!(rule(&X86_64, &plain, 255).is_some());
        assert!(rule(&X86_64, &plain, 256).is_none());
        assert!(rule(&X86_64, &[0x0f, 5, 0x77, 8, 0x2f, 0xfd, 0xff], 8).is_none());
    }

    #[test]
    fn fuzz_unwind_tables() {
        // Advances, frame addresses, saved registers, remembered states and expressions.
        const INSTRUCTIONS: [&[u8]; 9] = [
            &[0x41],
            &[0x0e, 16],
            &[0x0d, 6],
            &[0x80 | 6, 2],
            &[0x09, 3, 12],
            &[0x0a],
            &[0x0a, 0x0b],
            &[0x0f, 3, 0x76, 0x78, 0x06],
            &[0x10, 6, 2, 0x76, 0],
        ];
        fuzz::run(2000, |dice| {
            let machine = dice.pick(&[&X86_64, &ARM64]);
            let mut instructions = vec![0x0c, 7, 8, 0x80 | machine.return_address as u8, 1];
            (0..dice.below(8)).for_each(|_| instructions.extend(dice.pick(&INSTRUCTIONS)));
            let Description { bytes, offset, .. } = description(machine, &instructions);
            // An index at address zero, with one row, and then the entries.
            let index = [0x3b03_1b01, 16, 1, FUNCTION as u32, 20 + offset as u32].map(u32::to_le_bytes);
            let mut file = [index.as_flattened(), &bytes].concat();
            let reads = Cell::new(0);
            let find = |file: &[u8]| {
                eh_frame::find(0, FUNCTION + 8, |address, bytes| {
                    reads.update(|reads| reads + 1);
                    file.get(address as usize..)?.get(..bytes.len()).map(|found| bytes.copy_from_slice(found))
                })
            };
            assert_eq!(find(&file).unwrap().bytes, bytes);
            let from = dice.pick(&[0, file.len() - instructions.len()]);
            dice.damage(&mut file[from..]);
            reads.set(0);
            let found = find(&file);
            // A binary search of 32-bit length, and the two entries.
            assert!(reads.replace(0) <= 32 + 8);
            let Some(rule) = found.and_then(|found| Rule::parse(machine, &found, FUNCTION + 8)) else {
                return false;
            };
            let mut registers = [(); REGISTERS].map(|()| Some(dice.extreme()));
            let word = dice.extreme();
            let resumes_at = rule.follow(machine, &mut registers, |_| {
                reads.update(|reads| reads + 1);
                Some(word)
            });
            assert!(reads.get() <= 1 + REGISTERS);
            assert!(resumes_at.is_none_or(|address| address <= machine.address_mask));
            true
        });
    }
}
