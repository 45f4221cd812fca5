//! Lists the free blocks of one device allocator, by walking its two `std::set`s of them.
//!
//! The allocator runs on meanwhile, so a walk counts only if its statistics are the same before
//! and after, and if the sizes found add up to no more than those statistics say is free.

use std::collections::BTreeMap;

use zerocopy::{FromBytes, IntoBytes};

use super::layout::{BLOCK_BYTES, Decoder, Window};
use crate::{
    capture::memory::Memory,
    model::{
        Ordinal,
        torch::{Consistency, FreeBlocks},
    },
};

/// Far more than a badly fragmented job has. It bounds a walk to some tens of milliseconds.
const MAX_BLOCKS: u64 = 65_536;
/// In all the walks of one process at one time, whether they succeed or not.
pub const MAX_VISITS: u64 = 8 * MAX_BLOCKS;
/// A red-black tree is at most twice as deep as a balanced one.
const MAX_DEPTH: u32 = 2 * (MAX_BLOCKS.ilog2() + 1);
/// The pools follow the statistics within this many words.
const SEARCHED_WORDS: usize = 96;
const BLOCK_WORDS: usize = 16;

/// libstdc++'s `_Rb_tree_node<Block*>`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Node {
    colour: u64,
    parent: u64,
    children: [u64; 2],
    block: u64,
}

pub fn read(
    memory: &impl Memory,
    decoder: &mut Decoder,
    ordinal: Ordinal,
    allocator: u64,
    spare_visits: &mut u64,
) -> Option<FreeBlocks> {
    let window: Window = memory.read(allocator)?;
    let counters = decoder
        .decode(ordinal, &window)
        .ok()?
        .filter(|counters| counters.consistency == Consistency::Settled)?;
    let (free_bytes, pools_offset) = decoder.cache(&window)?;
    let pools = allocator.wrapping_add(pools_offset as u64);
    let words: [u64; SEARCHED_WORDS] = memory.read(pools)?;

    let mut counts = BTreeMap::new();
    let mut found_bytes = 0_u64;
    // A set's header is a colour, the root, the two ends and the count.
    for (header, address) in words.windows(5).zip((0..).map(|index| pools.wrapping_add(8 * index))) {
        let Some(size_offset) = pool_set(memory, address, header[1], header[4]) else { continue };
        for bytes in walk(memory, header[1], header[4], size_offset, spare_visits)? {
            let is_a_size = bytes > 0 && bytes % BLOCK_BYTES as u64 == 0;
            found_bytes = found_bytes.checked_add(bytes).filter(|_| is_a_size)?;
            *counts.entry(bytes).or_insert(0) += 1;
        }
    }
    let private_bytes = free_bytes.checked_sub(found_bytes)?;
    // With nothing found, private pools cannot be told from sets that were not recognised.
    let is_understood = found_bytes > 0 || free_bytes == 0;
    (is_understood && memory.read(allocator) == Some(window)).then(|| FreeBlocks {
        counters,
        sizes: counts.into_iter().rev().collect(),
        private_bytes,
    })
}

/// If `header` heads a pool's set of free blocks, the offset of a block's size.
fn pool_set(memory: &impl Memory, header: u64, root: u64, count: u64) -> Option<u64> {
    let root: Node = (1..=u64::from(u32::MAX)).contains(&count).then(|| memory.read(root))??;
    let block: [u64; BLOCK_WORDS] = memory.read(root.block).filter(|_| root.parent == header)?;
    // That set is the pool's first member, after its comparison function. A block points back at
    // its pool, two words after its size. The pool's other sets fail this test.
    let pool_position = block.iter().position(|&word| word == header.wrapping_sub(8))?;
    Some(8 * pool_position.checked_sub(2)? as u64)
}

/// A level at a time, so that a walk takes a few calls however many blocks there are.
fn walk(
    memory: &impl Memory,
    root: u64,
    count: u64,
    size_offset: u64,
    spare_visits: &mut u64,
) -> Option<Vec<u64>> {
    let (mut level, mut sizes) = (vec![root], Vec::new());
    for _ in 0..MAX_DEPTH {
        if (sizes.len() + level.len()) as u64 > count.min(MAX_BLOCKS) {
            return None;
        }
        *spare_visits = spare_visits.checked_sub(level.len() as u64)?;
        let nodes: Vec<Node> = memory.read_each(&level)?;
        sizes.extend(nodes.iter().map(|node| node.block.wrapping_add(size_offset)));
        level = nodes.iter().flat_map(|node| node.children).filter(|&child| child != 0).collect();
        if level.is_empty() {
            return memory.read_each(&sizes).filter(|_| sizes.len() as u64 == count);
        }
    }
    None
}
