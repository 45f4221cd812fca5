//! The vendors' structures, as far as they are read. Each comes as the words at its start.

use tracer_common::records::CALL_DETAIL_WORDS;

use crate::model::call::Via;

pub type Words = [u64; CALL_DETAIL_WORDS];

fn low(word: u64) -> u32 {
    word as u32
}

fn high(word: u64) -> u32 {
    (word >> 32) as u32
}

/// Of `CUmemAllocationProp` or `CUmemPoolProps`: a type and an id, at offset 8.
pub fn location(properties: Words) -> Via {
    bare_location(properties[1])
}

/// HIP 5.2 has the location at offset 4 and the allocation's type, always 1, at 16. Versions from
/// 5.7 follow CUDA, and have there a pointer that is used only on Windows.
pub fn hip_location(properties: Words) -> Via {
    match (high(properties[0]), low(properties[2])) {
        (1, 1) => located(1, low(properties[1])),
        _ => location(properties),
    }
}

/// Of a `CUmemLocation`.
pub fn bare_location(word: u64) -> Via {
    located(low(word), high(word))
}

fn located(kind: u32, id: u32) -> Via {
    match kind {
        1 => Via::Ordinal(id),
        // Part of a device: the ordinal is the first byte.
        6 => Via::Ordinal(id & 0xff),
        _ => Via::Host,
    }
}

/// As NVML spells it.
pub fn uuid([first, second, ..]: Words) -> String {
    let hex = format!("{:016x}{:016x}", first.swap_bytes(), second.swap_bytes());
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// Of `ze_pci_ext_properties_t`: domain, bus, device and function, at offset 16.
pub fn bus_id([_, _, first, second, _]: Words) -> String {
    format!("{:04x}:{:02x}:{:02x}.{:x}", low(first), high(first), low(second), high(second))
}

/// The bytes of an array with these extents, of which any but the first may be zero for "none".
pub fn array_bytes(extents: [u64; 3], element_bytes: u64, levels: u32, is_layered: bool) -> u64 {
    let level_bytes = |level: u32| {
        let shrunk = [
            extents[0] >> level,
            extents[1] >> level,
            if is_layered { extents[2] } else { extents[2] >> level },
        ];
        shrunk.into_iter().fold(element_bytes, |bytes, extent| bytes.saturating_mul(extent.max(1)))
    };
    let widest = extents.into_iter().max().unwrap_or(0);
    (0..levels.clamp(1, 64 - widest.max(1).leading_zeros())).map(level_bytes).fold(0, u64::saturating_add)
}

/// From a word that holds a format and a number of channels. None for a packed or planar format.
pub fn element_bytes(word: u64) -> Option<u64> {
    let channel_bytes = match low(word) {
        0x01 | 0x08 => 1,
        0x02 | 0x09 | 0x10 => 2,
        0x03 | 0x0a | 0x20 => 4,
        _ => return None,
    };
    Some(channel_bytes * u64::from(high(word)))
}

/// From the runtime's description of a channel: the bits of each of four components.
pub fn channel_bytes([first, second, ..]: Words) -> u64 {
    [low(first), high(first), low(second), high(second)].into_iter().map(u64::from).sum::<u64>() / 8
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(halves: [u32; 10]) -> Words {
        zerocopy::transmute!(halves)
    }

    #[test]
    fn both_of_hips_layouts_give_their_device() {
        let (pinned, device, shareable) = (1, 1, 1);
        assert_eq!(hip_location(words([0, device, 3, 0, pinned, 0, 0, 0, 0, 0])), Via::Ordinal(3));
        assert_eq!(hip_location(words([pinned, shareable, device, 3, 0, 0, 0, 0, 0, 0])), Via::Ordinal(3));
    }

    #[test]
    fn each_level_of_a_mipmap_halves_every_extent_but_the_layers() {
        assert_eq!(array_bytes([8, 4, 0], 4, 99, false), 4 * (32 + 8 + 2 + 1));
        assert_eq!(array_bytes([4, 4, 6], 1, 2, true), 6 * (16 + 4));
        assert_eq!(array_bytes([u64::MAX; 3], 16, 1, false), u64::MAX);
    }
}
