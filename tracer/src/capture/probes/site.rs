//! Chooses the instruction to probe near the start of a function.
//!
//! The kernel emulates a push, a jump or a nop, and must single-step anything else, which costs
//! about three times as much. NVIDIA's exports begin with a compare and then a jump.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess, Register,
};

/// What the probes read, which must still be as the caller left it.
const PRESERVED: [Register; 7] =
    [Register::RSP, Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

const MAX_SKIPPED_INSTRUCTIONS: usize = 4;

/// How many bytes into `function` to probe. `function` must be all of its code.
pub fn offset_in(function: &[u8]) -> u64 {
    if cfg!(target_arch = "x86_64") { cheap_x86_site(function).unwrap_or(0) } else { 0 }
}

/// Where `function` returns. Probes there see the end of a function that can throw, which a
/// return probe would turn into an abort. Empty unless all of the code decodes.
pub fn returns_in(function: &[u8]) -> Vec<u64> {
    if cfg!(target_arch = "aarch64") {
        const RETURN: [u8; 4] = 0xd65f_03c0_u32.to_le_bytes();
        return function
            .chunks_exact(4)
            .zip((0..).step_by(4))
            .filter(|(word, _)| *word == RETURN)
            .map(|(_, at)| at)
            .collect();
    }
    x86_returns(function)
}

fn decode(function: &[u8]) -> Vec<Instruction> {
    Decoder::new(64, function, DecoderOptions::NONE).into_iter().collect()
}

fn x86_returns(function: &[u8]) -> Vec<u64> {
    let instructions = decode(function);
    // Data among the code puts the decoder out of step, and a probe would then change an operand.
    let is_out_of_step = |instruction: &Instruction| {
        let target = instruction.near_branch_target();
        target < function.len() as u64 && instructions.binary_search_by_key(&target, Instruction::ip).is_err()
    };
    if instructions.iter().any(|instruction| instruction.is_invalid() || is_out_of_step(instruction)) {
        return Vec::new();
    }
    instructions.iter().filter(|instruction| instruction.code() == Code::Retnq).map(Instruction::ip).collect()
}

fn cheap_x86_site(function: &[u8]) -> Option<u64> {
    let instructions = decode(function);
    let position = instructions.iter().take(MAX_SKIPPED_INSTRUCTIONS + 1).position(is_emulated)?;
    let site = instructions[position].ip();
    // A branch back to the site would fire the probe twice in one call.
    let may_return_to_site = |instruction: &Instruction| {
        instruction.is_invalid() || (1..=site).contains(&instruction.near_branch_target())
    };
    (instructions[..position].iter().all(is_harmless) && !instructions.iter().any(may_return_to_site))
        .then_some(site)
}

fn is_emulated(instruction: &Instruction) -> bool {
    instruction.is_jcc_short_or_near()
        || instruction.is_jmp_short_or_near()
        || matches!(instruction.code(), Code::Push_r64 | Code::Nopd)
}

fn is_harmless(instruction: &Instruction) -> bool {
    let is_read = |access| {
        matches!(access, OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
    };
    let mut factory = InstructionInfoFactory::new();
    let effects = factory.info(instruction);
    instruction.flow_control() == FlowControl::Next
        && effects.used_memory().iter().all(|memory| is_read(memory.access()))
        && effects
            .used_registers()
            .iter()
            .all(|used| is_read(used.access()) || !PRESERVED.contains(&used.register().full_register()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    const COMPARE: &[u8] = &[0x81, 0x3d, 0, 0, 0, 0, 1, 2, 3, 4];
    const JUMP_AHEAD: &[u8] = &[0x74, 0x01];
    const PUSH: &[u8] = &[0x55];
    const RETURN: &[u8] = &[0xc3];

    fn site(parts: &[&[u8]]) -> Option<u64> {
        cheap_x86_site(&parts.concat())
    }

    #[test]
    fn moves_past_a_compare_or_a_landing_pad() {
        assert_eq!(site(&[COMPARE, JUMP_AHEAD, PUSH, RETURN]), Some(10));
        assert_eq!(site(&[&[0xf3, 0x0f, 0x1e, 0xfa], PUSH, RETURN]), Some(4));
        assert_eq!(site(&[PUSH, RETURN]), Some(0));
    }

    #[test]
    fn stays_where_the_stack_or_an_argument_would_have_changed() {
        let (lower_stack, overwrite_edi) = (&[0x48, 0x83, 0xec, 0x08][..], &[0x31, 0xff][..]);
        assert_eq!(site(&[lower_stack, PUSH, RETURN]), None);
        assert_eq!(site(&[overwrite_edi, PUSH, RETURN]), None);
    }

    #[test]
    fn stays_where_a_branch_returns_to_the_site_or_code_cannot_be_decoded() {
        let jump_back_to_site = &[0xeb, 0xfb][..];
        assert_eq!(site(&[COMPARE, JUMP_AHEAD, PUSH, jump_back_to_site]), None);
        assert_eq!(site(&[COMPARE, JUMP_AHEAD, &[0x06]]), None);
    }

    #[test]
    fn no_return_is_probed_if_a_branch_leads_into_the_middle_of_an_instruction() {
        // Over a byte of data, which is read as a push that swallows the start of `mov $0xc3, %al`.
        let (jump_over_data, data, code) = (&[0xeb, 0x01][..], &[0x6a][..], &[0xb0, 0xc3][..]);
        assert_eq!(x86_returns(&[jump_over_data, data, code, RETURN].concat()).len(), 0);
        assert_eq!(x86_returns(&[jump_over_data, PUSH, code, RETURN].concat()), [5]);
    }

    #[test]
    fn fuzz_prologues() {
        // From the processor's manual: each instruction, and whether a probe may move past it.
        const INSTRUCTIONS: [(&[u8], bool); 14] = [
            (COMPARE, true),
            (&[0xf3, 0x0f, 0x1e, 0xfa], true),       // endbr64
            (&[0x48, 0x85, 0xff], true),             // test %rdi, %rdi
            (&[0xb8, 0xc3, 0x55, 0xc3, 0x55], true), // mov $0x55c355c3, %eax
            (&[0x49, 0x89, 0xca], true),             // mov %rcx, %r10
            (&[0x48, 0x83, 0xec, 0x08], false),      // sub $8, %rsp
            (&[0x41, 0xb1, 0xc3], false),            // mov $0xc3, %r9b
            (&[0x99], false),                        // cltd, which writes %edx
            (&[0x89, 0x07], false),                  // mov %eax, (%rdi)
            (&[0xff, 0xd0], false),                  // call *%rax
            (&[0x74, 0x00], false),                  // je to the next
            (&[0x41, 0x54], false),                  // push %r12
            (PUSH, false),
            (RETURN, false),
        ];
        fuzz::run(1000, |dice| {
            let parts: Vec<_> = (0..dice.below(12)).map(|_| dice.pick(&INSTRUCTIONS)).collect();
            // Half of the functions start as most real ones do.
            let parts = [dice.pick(&[&[][..], &[INSTRUCTIONS[1], (PUSH, false)]]), &parts].concat();
            let mut code: Vec<u8> = parts.iter().flat_map(|(bytes, _)| *bytes).copied().collect();
            let start = |position| parts[..position].iter().map(|(bytes, _)| bytes.len() as u64).sum::<u64>();
            let harmless = parts.iter().take_while(|(_, is_harmless)| *is_harmless).count();
            assert!(cheap_x86_site(&code).is_none_or(|site| site == start(harmless)));
            let returns = (0..parts.len()).filter(|&position| parts[position].0 == RETURN).map(start);
            assert_eq!(x86_returns(&code), returns.collect::<Vec<_>>());

            let from = dice.index(code.len() + 1);
            dice.damage(&mut code[from..]);
            code.truncate(code.len().saturating_sub(dice.pick(&[0, 0, 1])));
            let site = cheap_x86_site(&code);
            for offset in site.into_iter().chain(x86_returns(&code)) {
                let mut before = Decoder::new(64, &code[..offset as usize], DecoderOptions::NONE).into_iter();
                assert!(before.all(|instruction| !instruction.is_invalid()), "{offset} in {code:x?}");
            }
            site.is_some()
        });
    }
}
