//! Finds and reads PyTorch's caching allocator in one process.

use tracer_common::maps::{TORCH_VECTOR_CANDIDATES, TorchWatch};
use zerocopy::IntoBytes;

use super::{
    free_blocks,
    layout::{Decoder, Window},
};
use crate::{
    capture::memory::Memory,
    model::torch::{Consistency, DeviceCounters, FreeBlocks},
};

/// Where versions 2.1 to 2.16 keep the vector of device allocators. Knowing this lets the kernel
/// programs read a process that ends before the vector could be searched for.
const KNOWN_VECTOR_OFFSETS: [u64; TORCH_VECTOR_CANDIDATES] = [80, 22_512, 22_584];
const SEARCHED_WORDS: usize = 8192;
/// Vectors that are tried in one search; a real allocator has a handful.
const MAX_SEARCHED_VECTORS: usize = 64;
/// A busy allocator is locked most of the time, and a read takes about a microsecond.
const READ_ATTEMPTS: usize = 8;
const WALK_ATTEMPTS: usize = 4;

pub enum Backend {
    /// The library is still loading.
    Unset,
    Native(Allocator),
    /// `backend:cudaMallocAsync`.
    Pooled,
    /// Why it has no counters to read.
    Other(&'static str),
}

impl Backend {
    /// `pointer` is the address of the library's pointer to its allocator.
    pub fn at(memory: &impl Memory, pointer: u64) -> Self {
        let follow = |address: u64| memory.read::<u64>(address).filter(|&target| target != 0);
        let class = || {
            let object = follow(pointer)?;
            let type_info = follow(follow(object)?.wrapping_sub(8))?;
            Some((object, memory.read_string(follow(type_info.wrapping_add(8))?, 128)))
        };
        match class() {
            None => Self::Unset,
            Some((object, name)) if name.ends_with(b"NativeCachingAllocatorE") => Self::Native(Allocator {
                object,
                vector: None,
                decoder: Decoder::default(),
                used: Vec::new(),
            }),
            Some((_, name)) if name.ends_with(b"CudaMallocAsyncAllocatorE") => Self::Pooled,
            Some(_) => {
                Self::Other("the job has replaced PyTorch's allocator with one whose counters are not known")
            }
        }
    }
}

pub struct Allocator {
    pub object: u64,
    /// Set once counters have been recognised through it.
    vector: Option<u64>,
    decoder: Decoder,
    /// The ordinal and allocator of each device that had been used at the last reading.
    used: Vec<(u32, u64)>,
}

/// The devices that have been used, and whether every device could be read.
pub type Devices = (Vec<DeviceCounters>, bool);

impl Allocator {
    pub fn watch(&self) -> TorchWatch {
        TorchWatch {
            vectors: self
                .vector
                .map_or(KNOWN_VECTOR_OFFSETS.map(|offset| self.object.wrapping_add(offset)), |vector| {
                    [vector, 0, 0]
                }),
            in_use_offset: self.decoder.in_use_offset().unwrap_or(0),
            // Costs one copy if it is wrong, where the opposite could miss a peak.
            has_grown: 1,
            ..TorchWatch::default()
        }
    }

    pub fn is_found(&self) -> bool {
        self.vector.is_some()
    }

    /// None until PyTorch has set up its devices. `may_search` allows a slower look for them.
    pub fn read(&mut self, memory: &impl Memory, may_search: bool) -> Option<Devices> {
        let known = self.watch().vectors.into_iter().find_map(|vector| self.read_vector(memory, vector));
        if self.vector.is_some() || !may_search {
            return known;
        }
        let mut words = vec![0_u64; SEARCHED_WORDS];
        memory.read_some(self.object, words.as_mut_bytes());
        let shaped = words
            .windows(3)
            .zip((0..).step_by(8))
            .filter(|(words, _)| TorchWatch::elements([words[0], words[1], words[2]]).is_some());
        let object = self.object;
        let mut vectors = shaped.take(MAX_SEARCHED_VECTORS).map(|(_, offset)| object.wrapping_add(offset));
        vectors
            .find_map(|vector| self.read_vector(memory, vector).filter(|_| self.vector.is_some()))
            .or(known)
    }

    /// Of each device that has been used and would stand still for long enough.
    pub fn free_blocks(&mut self, memory: &impl Memory) -> Vec<FreeBlocks> {
        let mut spare_visits = free_blocks::MAX_VISITS;
        let read = |(ordinal, allocator)| {
            (0..WALK_ATTEMPTS).find_map(|_| {
                free_blocks::read(memory, &mut self.decoder, ordinal, allocator, &mut spare_visits)
            })
        };
        self.used.iter().copied().filter_map(read).collect()
    }

    fn read_vector(&mut self, memory: &impl Memory, vector: u64) -> Option<Devices> {
        let allocators = self.without_unused(memory, device_allocators(memory, vector)?);
        // A wrong vector must not teach the decoder a layout.
        let mut decoder = self.decoder;
        let (mut devices, mut is_whole) = (Vec::new(), true);
        for &(ordinal, allocator) in &allocators {
            match read_device(memory, &mut decoder, ordinal, allocator) {
                Some(counters) => devices.extend(counters),
                None if self.vector.is_none() => return Some((Vec::new(), false)),
                None => is_whole = false,
            }
        }
        if !devices.is_empty() {
            (self.vector, self.decoder) = (Some(vector), decoder);
            let is_used = |device: &(u32, u64)| {
                self.used.contains(device) || devices.iter().any(|counters| counters.ordinal == device.0)
            };
            self.used = allocators.into_iter().filter(is_used).collect();
        }
        Some((devices, is_whole))
    }

    /// Each rank of a job has an allocator for every device and uses one, so the rest share a read.
    fn without_unused(&self, memory: &impl Memory, allocators: Vec<u64>) -> Vec<(u32, u64)> {
        let (mut used, others): (Vec<_>, Vec<_>) =
            (0..).zip(allocators).partition(|device| self.used.contains(device));
        let marks: Option<Vec<u64>> = self.decoder.in_use_offset().and_then(|offset| {
            memory.read_each(&others.iter().map(|(_, at)| at.wrapping_add(offset)).collect::<Vec<_>>())
        });
        let may_be_used = |index: usize| marks.as_ref().is_none_or(|marks| marks[index] != 0);
        used.extend((0..others.len()).filter(|&index| may_be_used(index)).map(|index| others[index]));
        used.sort_unstable();
        used
    }
}

fn device_allocators(memory: &impl Memory, vector: u64) -> Option<Vec<u64>> {
    let (pointers, count) = TorchWatch::elements(memory.read(vector)?)?;
    let mut allocators = vec![0_u64; count as usize];
    memory.read_some(pointers, allocators.as_mut_bytes());
    Some(allocators)
}

/// None if it cannot be read, and an inner none if the device has not been used.
fn read_device(
    memory: &impl Memory,
    decoder: &mut Decoder,
    ordinal: u32,
    allocator: u64,
) -> Option<Option<DeviceCounters>> {
    let mut best = None;
    for _ in 0..READ_ATTEMPTS {
        let window: Window = memory.read(allocator)?;
        match decoder.decode(ordinal, &window) {
            Ok(None) => return Some(None),
            // A read is not atomic: a whole call can pass between its first bytes and its last.
            Ok(Some(counters))
                if counters.consistency == Consistency::Settled && memory.read(allocator) == Some(window) =>
            {
                return Some(Some(counters));
            }
            Ok(Some(counters)) if counters.consistency != Consistency::Torn => {
                best = Some(Some(DeviceCounters { consistency: Consistency::Busy, ..counters }));
            }
            // A poll cannot tell a torn read from memory that an exiting process has freed.
            _ => {}
        }
    }
    best
}
