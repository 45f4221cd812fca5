//! Whatever a job has in place of PyTorch's allocator costs few reads, and gives no wild figure.

use zerocopy::IntoBytes;

use super::{
    allocator::{Allocator, Backend},
    layout::{Decoder, Window},
    sample::{FREE_BYTES, Heap, window},
};
use crate::{
    fuzz,
    model::{
        event::{Event, What},
        torch::{Consistency, DeviceCounters, FreeBlocks, Occasion, TorchReading},
    },
    recording::is_plausible,
};

/// Where the statistics start, and the gap in them.
const LAYOUTS: [(usize, usize); 4] = [(40, 0), (40, 32), (64, 32), (104, 48)];

fn assert_sane(counters: DeviceCounters) {
    let DeviceCounters { allocated, reserved, consistency, .. } = counters;
    assert!(allocated.peak_bytes <= reserved.peak_bytes, "{counters:?}");
    if consistency != Consistency::Torn {
        let small_bytes = counters.small_allocated_bytes;
        assert!([small_bytes, allocated.bytes, reserved.bytes, reserved.peak_bytes].is_sorted());
    }
    let reading = TorchReading { pid: 1, occasion: Occasion::Probe, is_whole: true, devices: vec![counters] };
    let what = What::Torch { began_ns: 0, readings: vec![reading] };
    assert!(is_plausible(&Event { at_ns: 0, what }), "{counters:?}");
}

fn found(heap: &Heap, pointer: u64) -> Option<(Allocator, Vec<DeviceCounters>)> {
    let Backend::Native(mut allocator) = Backend::at(heap, pointer) else { return None };
    let (devices, _) = allocator.read(heap, true)?;
    Some((allocator, devices))
}

fn listed_bytes(blocks: &FreeBlocks) -> u64 {
    blocks.sizes.iter().map(|(bytes, count)| bytes * count).sum()
}

#[test]
fn noise_is_never_taken_for_counters() {
    fuzz::run(100, |dice| {
        let words = [(); size_of::<Window>() / 8].map(|()| [dice.extreme(), dice.below(4)][dice.index(2)]);
        assert!(!matches!(Decoder::default().decode(0, &words.as_bytes().try_into().unwrap()), Ok(Some(_))));
        true
    });
}

#[test]
fn statistics_that_change_once_their_layout_is_known() {
    fuzz::run(500, |dice| {
        let (head_offset, gap_bytes) = dice.pick(&LAYOUTS);
        let (mut decoder, mut bytes) = (Decoder::default(), window(head_offset, gap_bytes));
        decoder.decode(0, &bytes).unwrap();
        let readings = (0..8).filter_map(|_| {
            dice.damage(&mut bytes);
            decoder.decode(0, &bytes).ok()?
        });
        readings.map(assert_sane).count() > 0
    });
}

#[test]
fn a_damaged_allocator() {
    fuzz::run(300, |dice| {
        let (mut heap, layout) = (Heap::default(), dice.pick(&LAYOUTS));
        let sizes: Vec<_> = (0..=dice.below(30)).map(|_| 512 * (1 + dice.below(2000))).collect();
        let devices: Vec<_> = (0..=dice.below(3))
            .map(|_| {
                let (device, pool) = heap.device(layout);
                heap.fill_pool(pool, &sizes);
                device
            })
            .collect();
        let pointer = heap.allocator(&devices, dice.pick(&[80, 400]));
        let (mut allocator, _) = found(&heap, pointer).unwrap();
        let whole: Vec<_> = allocator.free_blocks(&heap).iter().map(listed_bytes).collect();
        assert_eq!(whole, vec![sizes.iter().sum::<u64>(); devices.len()]);

        (0..=dice.below(8)).for_each(|_| dice.damage(&mut heap.bytes));
        heap.calls.set(0);
        let (newly_found, counters) = found(&heap, pointer).unzip();
        let again = allocator.read(&heap, true).map(|(devices, _)| devices);
        counters.into_iter().chain(again).flatten().for_each(assert_sane);
        let all: Vec<_> =
            newly_found.into_iter().chain([allocator]).flat_map(|mut it| it.free_blocks(&heap)).collect();
        for blocks in &all {
            assert_sane(blocks.counters);
            assert_eq!(listed_bytes(blocks) + blocks.private_bytes, FREE_BYTES);
            assert!(blocks.sizes.iter().all(|(bytes, _)| *bytes > 0 && bytes % 512 == 0), "{blocks:?}");
        }
        assert!(heap.calls.get() < 10_000);
        !all.is_empty()
    });
}

/// The most devices that there can be, all with a set that claims to be huge and is its own child.
fn cost_of_cycles(children: usize) -> Heap {
    let mut heap = Heap::default();
    let (device, pool) = heap.device(LAYOUTS[0]);
    let root = heap.fill_pool(pool, &[512])[0];
    heap.set(root + 16, &vec![root; children]);
    heap.set(pool + 40, &[u32::MAX.into()]);
    let pointer = heap.allocator(&[device; 256], 80);
    assert_eq!(found(&heap, pointer).unwrap().0.free_blocks(&heap), []);
    heap
}

#[test]
fn sets_with_cycles_cost_a_bounded_number_of_reads() {
    fuzz::capped(|| assert!(cost_of_cycles(1).calls.get() < 100_000));
    fuzz::capped(|| assert!(cost_of_cycles(2).reads.get() < 1_000_000));
}
