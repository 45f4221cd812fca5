//! Finds one function's unwind description in a file, without loading the tables around it.

use gimli::constants::{DW_EH_PE_datarel, DW_EH_PE_pcrel, DW_EH_PE_sdata4, DW_EH_PE_udata4};

use super::rule::Description;

/// The one layout of `.eh_frame_hdr` that linkers write: a version, then the encodings of a pointer,
/// a count, and the sorted pairs of 32-bit offsets that follow.
const INDEX_FORMAT: [u8; 4] =
    [1, DW_EH_PE_pcrel.0 | DW_EH_PE_sdata4.0, DW_EH_PE_udata4.0, DW_EH_PE_datarel.0 | DW_EH_PE_sdata4.0];
/// Most entries have some tens of bytes.
const MAX_ENTRY_BYTES: u32 = 64 << 10;

/// The description of the last function that starts at or before `address`. All addresses are as
/// linked, including those that `read` fills a buffer from.
pub fn find(index: u64, address: u64, read: impl Fn(u64, &mut [u8]) -> Option<()>) -> Option<Description> {
    let word = |base: u64, offset_bytes: u64| {
        let mut bytes = [0; 4];
        read(base.checked_add(offset_bytes)?, &mut bytes).map(|()| u32::from_ne_bytes(bytes))
    };
    if word(index, 0)?.to_ne_bytes() != INDEX_FORMAT {
        return None;
    }
    let cell = |row: u64, column: u64| {
        index.checked_add_signed(word(index, 12 + row * 8 + column * 4)?.cast_signed().into())
    };
    let (mut low, mut high) = (0, u64::from(word(index, 8)?));
    while low < high {
        let middle = low.midpoint(high);
        if cell(middle, 0)? <= address { low = middle + 1 } else { high = middle }
    }

    let entry = |start: u64| {
        let len = word(start, 0).filter(|len| (4..=MAX_ENTRY_BYTES).contains(len))?;
        let mut bytes = vec![0; 4 + len as usize];
        read(start, &mut bytes).map(|()| bytes)
    };
    // An entry's second word is the distance from there back to its common entry.
    let own_address = cell(low.checked_sub(1)?, 1)?;
    let mut own = entry(own_address)?;
    let common = entry(own_address.checked_add(4)?.checked_sub(word(own_address, 4)?.into())?)?;
    own[4..8].copy_from_slice(&(common.len() as u32 + 4).to_ne_bytes());
    Some(Description { offset: common.len(), bytes: [common, own].concat(), address: own_address })
}
