//! Makes up PyTorch's allocator in plain bytes, for tests.

use std::cell::Cell;

use zerocopy::IntoBytes;

use super::layout::Window;
use crate::capture::memory::Memory;

const MIB: i64 = 1 << 20;
/// What [`window`] leaves free.
pub const FREE_BYTES: u64 = 34 << 20;
const BASE: u64 = 0x10_0000;
const HEAD_BYTES: usize = 6 * 96;
const TAIL_BYTES: usize = 3 * 96 + 8;

/// Three large tensors of 30 MiB in all, down from 50, in 64 MiB of segments.
pub fn window(head_offset: usize, gap_bytes: usize) -> Window {
    let large = |current, peak| {
        [[current, peak, peak, peak - current], [0; 4], [current, peak, peak, peak - current]]
    };
    let bytes = large(30 * MIB, 50 * MIB);
    let head = [large(3, 5), large(2, 2), large(3, 5), large(1, 1), bytes, large(64 * MIB, 64 * MIB)];
    let tail = [bytes, large(2 * MIB, 4 * MIB), large(29 * MIB, 49 * MIB)];
    let parts = [&vec![0; head_offset], head.as_bytes(), &vec![0x7f; gap_bytes], tail.as_bytes()];
    let mut bytes = parts.concat();
    bytes.resize(size_of::<Window>(), 0);
    bytes.try_into().unwrap()
}

/// A process's memory, which counts how often it is read.
#[derive(Default)]
pub struct Heap {
    pub bytes: Vec<u8>,
    pub reads: Cell<usize>,
    /// As system calls, each of which may hold many reads.
    pub calls: Cell<usize>,
}

impl Memory for Heap {
    fn read_some(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.reads.update(|reads| reads + 1);
        self.calls.update(|calls| calls + 1);
        let mapped = self.bytes.get(address.wrapping_sub(BASE) as usize..).unwrap_or_default();
        let len = mapped.len().min(buffer.len());
        buffer[..len].copy_from_slice(&mapped[..len]);
        len
    }

    fn read_each<T: zerocopy::FromBytes + IntoBytes>(&self, addresses: &[u64]) -> Option<Vec<T>> {
        let calls = self.calls.get();
        let values = addresses.iter().map(|&address| self.read(address)).collect();
        self.calls.set(calls + 1);
        values
    }
}

impl Heap {
    pub fn put(&mut self, bytes: &[u8]) -> u64 {
        let address = BASE + self.bytes.len() as u64;
        self.bytes.extend(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        address
    }

    pub fn set(&mut self, address: u64, words: &[u64]) {
        words.write_to_prefix(&mut self.bytes[(address - BASE) as usize..]).unwrap();
    }

    /// A device allocator, and the address of its pool.
    pub fn device(&mut self, (head_offset, gap_bytes): (usize, usize)) -> (u64, u64) {
        let allocator = self.put(&window(head_offset, gap_bytes));
        self.put(&[0; 512]);
        (allocator, allocator + (head_offset + HEAD_BYTES + gap_bytes + TAIL_BYTES + 128) as u64)
    }

    /// Gives a pool a set with a block of each size, and returns the set's nodes, root first.
    pub fn fill_pool(&mut self, pool: u64, sizes: &[u64]) -> Vec<u64> {
        let header = pool + 8;
        let mut nodes = vec![0; sizes.len()];
        for (position, &bytes) in sizes.iter().enumerate().rev() {
            let block = self.put([0, 0, bytes, bytes, pool].as_bytes());
            let [left, right] = [1, 2].map(|side| nodes.get(2 * position + side).copied().unwrap_or(0));
            nodes[position] = self.put([0, header, left, right, block].as_bytes());
        }
        self.set(header, &[0, nodes[0], 0, 0, sizes.len() as u64]);
        nodes
    }

    /// The allocator of all devices. Returns the address of the library's pointer to it.
    pub fn allocator(&mut self, devices: &[u64], vector_offset: usize) -> u64 {
        let name = self.put(b"N3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocatorE\0");
        let type_info = self.put([0, name].as_bytes());
        let methods = self.put(type_info.as_bytes()) + 8;
        let begin = self.put(devices.as_bytes());
        let end = begin + size_of_val(devices) as u64;
        let object = self.put(&vec![0; vector_offset + 24]);
        self.set(object, &[methods]);
        self.set(object + vector_offset as u64, &[begin, end, end]);
        self.put(object.as_bytes())
    }
}
