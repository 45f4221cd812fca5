//! The registers and calling convention of each architecture, in DWARF's numbering.

/// Higher numbers are vector and status registers, which no walk needs.
pub const REGISTERS: usize = 32;

/// A thread's registers in one frame; None where the value is not known.
pub type Registers = [Option<u64>; REGISTERS];

pub struct Machine {
    pub stack_pointer: usize,
    pub return_address: usize,
    /// How much of the stack a call takes for its return address.
    pub call_bytes: u64,
    /// Clears the signature that pointer authentication adds to a return address.
    pub address_mask: u64,
    pub vendor: gimli::Vendor,
    /// The position in `pt_regs` of the instruction pointer.
    pub instruction_word: usize,
    /// The number and the position in `pt_regs` of each register that a caller's frame may depend on.
    pub register_words: &'static [(usize, usize)],
}

pub const X86_64: Machine = Machine {
    stack_pointer: 7,
    return_address: 16,
    call_bytes: 8,
    address_mask: u64::MAX,
    vendor: gimli::Vendor::Default,
    instruction_word: 16,
    register_words: &[(3, 5), (6, 4), (7, 19), (12, 3), (13, 2), (14, 1), (15, 0)],
};

#[rustfmt::skip]
pub const ARM64: Machine = Machine {
    stack_pointer: 31,
    return_address: 30,
    call_bytes: 0,
    address_mask: (1 << 48) - 1,
    vendor: gimli::Vendor::AArch64,
    instruction_word: 32,
    register_words: &[
        (19, 19), (20, 20), (21, 21), (22, 22), (23, 23), (24, 24), (25, 25),
        (26, 26), (27, 27), (28, 28), (29, 29), (30, 30), (31, 31),
    ],
};

pub const HOST: &Machine = if cfg!(target_arch = "x86_64") { &X86_64 } else { &ARM64 };

impl Machine {
    pub fn registers(&self, pt_regs: &[u64]) -> Registers {
        let mut registers = [None; REGISTERS];
        for &(number, word) in self.register_words {
            registers[number] = pt_regs.get(word).copied();
        }
        registers
    }
}
