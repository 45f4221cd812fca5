//! What is written is read back, and so is every whole chunk of a file that is cut or damaged.

use anyhow::Result;

use super::{Reader, Writer, codec::Codec};
use crate::{
    fuzz::Dice,
    model::event::{Event, ResidentSample, What},
};

fn read(bytes: &[u8]) -> Result<Vec<Event>> {
    let mut reader = Reader::new(bytes)?;
    std::iter::from_fn(|| reader.next_event().transpose()).collect()
}

/// The file, and for each chunk of five events where it ends.
fn in_chunks(events: &[Event]) -> (Vec<u8>, Vec<usize>) {
    let (mut writer, mut codec, mut ends) = (Writer::new(Vec::new()).unwrap(), Codec::default(), Vec::new());
    for events in events.chunks(5) {
        let mut chunk = Vec::new();
        events.iter().for_each(|event| codec.encode(event, &mut chunk));
        writer.write_chunk(&chunk).unwrap();
        ends.push(writer.destination.len());
    }
    (writer.destination, ends)
}

#[test]
fn every_event_comes_back_as_it_was() {
    for seed in 0..30 {
        let events = Dice::new(seed).run(300);
        let file = Writer::write_all(Vec::new(), events.clone()).unwrap();
        assert!(read(&file).unwrap() == events, "seed {seed}");
    }
}

#[test]
fn a_file_cut_at_any_byte_gives_its_whole_chunks() {
    let events = Dice::new(2).run(20);
    let (file, ends) = in_chunks(&events);
    for len in 0..=file.len() {
        let whole = (5 * ends.iter().filter(|&&end| end <= len).count()).min(events.len());
        assert!(read(&file[..len]).unwrap() == events[..whole], "cut at {len}");
    }
}

#[test]
fn zeros_left_by_a_dead_host_are_a_cut() {
    let events = Dice::new(2).run(20);
    let (file, ends) = in_chunks(&events);
    for len in ends[0]..ends[2] {
        let mut zeroed = file.clone();
        zeroed[len..].fill(0);
        let kept = read(&zeroed).unwrap_or_else(|error| panic!("zeros from {len}: {error}"));
        assert!(kept.len() >= 5 && events.starts_with(&kept), "zeros from {len}");
    }
}

#[test]
fn a_changed_byte_never_changes_an_event() {
    let events = Dice::new(2).run(10);
    let (file, _) = in_chunks(&events);
    for at in 0..file.len() {
        let mut damaged = file.clone();
        damaged[at] ^= 1 << (at % 8);
        let is_noticed = |kept: Vec<Event>| kept.len() < events.len() && events.starts_with(&kept);
        assert!(read(&damaged).ok().is_none_or(is_noticed), "byte {at}");
    }
}

#[test]
fn a_large_idle_job_is_not_taken_for_a_bomb() {
    let sample = |pid| ResidentSample { pid, bytes: 1 << 30, high_water_bytes: 1 << 30 };
    let sweep = What::ResidentSweep((0..200).map(sample).collect());
    let events: Vec<_> =
        (0..1000).map(|tick| Event { at_ns: tick * 100_000_000, what: sweep.clone() }).collect();
    assert!(read(&Writer::write_all(Vec::new(), events.clone()).unwrap()).unwrap() == events);
}
