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
    let instructions: Vec<_> = Decoder::new(64, function, DecoderOptions::NONE).into_iter().collect();
    if instructions.iter().any(Instruction::is_invalid) {
        return Vec::new();
    }
    instructions.iter().filter(|instruction| instruction.code() == Code::Retnq).map(Instruction::ip).collect()
}

fn cheap_x86_site(function: &[u8]) -> Option<u64> {
    let instructions: Vec<_> = Decoder::new(64, function, DecoderOptions::NONE).into_iter().collect();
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
}
