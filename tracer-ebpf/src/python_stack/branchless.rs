//! Choices made by arithmetic, which the verifier follows as one path. A mask is all ones or zero.

/// Hides a value from the compiler, which would turn the arithmetic back into a branch.
#[inline(always)]
fn opaque(mut value: u64) -> u64 {
    // SAFETY: it is no instruction at all.
    unsafe { core::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack)) };
    value
}

#[inline(always)]
fn is_negative(value: u64) -> u64 {
    opaque((opaque(value) as i64 >> 63) as u64)
}

#[inline(always)]
pub fn is_zero(value: u64) -> u64 {
    is_negative(value.wrapping_sub(1) & !value)
}

/// For numbers under 2^63.
#[inline(always)]
pub fn is_below(value: u64, limit: u64) -> u64 {
    is_negative(value.wrapping_sub(limit))
}

#[inline(always)]
pub fn select(mask: u64, if_set: u64, if_clear: u64) -> u64 {
    if_clear ^ (if_set ^ if_clear) & opaque(mask)
}

/// The verifier learns only that the result has no more bits than `LIMIT`.
#[inline(always)]
pub fn at_most<const LIMIT: usize>(value: u32) -> usize {
    let room = (LIMIT as u64).wrapping_sub(value.into());
    let least = u64::from(value).wrapping_add(room & is_negative(room));
    opaque(least) as usize & const { (LIMIT + 1).next_power_of_two() - 1 }
}
