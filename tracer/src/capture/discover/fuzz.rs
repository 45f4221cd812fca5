//! Whatever file a job maps costs little to read, and gets few probes, all of them inside it.

use anyhow::Result;

use super::{
    library::Library,
    sample::{Sample, file},
};
use crate::{capture::probes::catalog::Layer, fuzz, model::event::Detail};

const BACKWARD: &str = "_ZN5torch8autograd6Engine7executeEv";
const OUT_OF_MEMORY: &str = "_ZN3c1027reportOutOfMemoryToProfilerEl";
const EXPORTS: [&str; 12] = [
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "_PyRuntime",
    "Py_Version",
    "environ",
    "nvtxRangePop",
    "THPVariableClass",
    "_ZN3c104cuda20CUDACachingAllocator9allocatorE",
    "_ZN5torch8autograd8profiler25record_function_enter_newEv",
    "_ZN5torch8autograd8profilerL24record_function_exit_newEv",
    BACKWARD,
    OUT_OF_MEMORY,
];
/// A landing pad, a push, a pop and a return; and a return on ARM.
const FUNCTION: &[u8] = if cfg!(target_arch = "x86_64") {
    &[0xf3, 0x0f, 0x1e, 0xfa, 0x55, 0x5d, 0xc3]
} else {
    &[0xc0, 0x03, 0x5f, 0xd6]
};

fn read(bytes: &[u8]) -> Result<Library> {
    Library::read(&file(bytes), &Detail { stacks: true, phases: true, step_on: None })
}

fn sites(library: &Library) -> Vec<u64> {
    let hooks = [&library.hooks.rare, &library.hooks.hot, &library.hooks.exits];
    let calls = library.calls.iter().map(|(offset, _)| *offset);
    calls.chain(hooks.into_iter().flatten().map(|site| site.offset)).collect()
}

#[test]
fn a_damaged_library() {
    let whole = Sample::exporting(&EXPORTS, FUNCTION).bytes();
    let library = read(&whole).unwrap();
    // Two calls, three edges of ranges, the two ends of a backward pass and the refusal.
    assert_eq!((library.layer, sites(&library).len()), (Some(Layer::Driver), 8));
    fuzz::run(2000, move |dice| {
        let mut bytes = whole.clone();
        (0..=dice.below(3)).for_each(|_| dice.damage(&mut bytes));
        if dice.below(8) == 0 {
            bytes.truncate(dice.index(bytes.len()));
        }
        let Ok(library) = read(&bytes) else { return false };
        library.segments.load_bias(dice.extreme(), dice.extreme());
        let sites = sites(&library);
        assert!(sites.iter().all(|&offset| offset < bytes.len() as u64), "{sites:?}");
        !sites.is_empty()
    });
}

#[track_caller]
fn assert_refused(sample: &Sample, phrase: &str) {
    let error = read(&sample.bytes()).map(drop).unwrap_err().to_string();
    assert!(error.contains(phrase), "{error}");
}

#[test]
fn a_name_with_no_end_is_not_searched_to_the_end() {
    fuzz::capped(|| {
        let mut sample = Sample::exporting(&[&(OUT_OF_MEMORY.to_owned() + &"l".repeat(4 << 20))], FUNCTION);
        sample.symbols = sample.symbols.repeat(1000);
        assert_eq!(sites(&read(&sample.bytes()).unwrap()).len(), 0);
    });
}

#[test]
fn a_function_that_is_defined_over_and_over_is_refused() {
    for name in ["cuMemAlloc_v2", OUT_OF_MEMORY] {
        fuzz::capped(move || {
            let mut sample = Sample::exporting(&[name], &FUNCTION.repeat(1000));
            sample.symbols = sample.symbols.repeat(10_000);
            assert_refused(&sample, "functions to probe");
        });
    }
}

#[test]
fn long_functions_are_decoded_only_up_to_a_total() {
    fuzz::capped(|| {
        let mut sample = Sample::exporting(&["cuMemAlloc_v2"], &FUNCTION.repeat(30_000));
        sample.symbols = sample.symbols.repeat(500);
        assert!(!sites(&read(&sample.bytes()).unwrap()).is_empty());
    });
}

#[test]
fn a_function_of_countless_returns_is_not_probed() {
    let library = read(&Sample::exporting(&[BACKWARD], &FUNCTION.repeat(10_000)).bytes()).unwrap();
    assert_eq!(sites(&library).len(), 0);
}

#[test]
fn countless_segments_are_refused() {
    assert_refused(&Sample { segments: 60_000, ..Sample::exporting(&EXPORTS, FUNCTION) }, "too many");
}

#[test]
fn a_long_table_of_names_is_read_in_pieces() {
    let mut sample = Sample::exporting(&["cuMemAlloc_v2", "cuMemFree_v2"], FUNCTION);
    // The first name lies across the end of the first piece.
    let padding_bytes = (16 << 20) - 5;
    sample.names = [vec![0; padding_bytes], sample.names, vec![0; 20 << 20]].concat();
    sample.symbols.iter_mut().for_each(|[name, ..]| *name += padding_bytes as u64);
    let file = file(&sample.bytes());
    fuzz::capped(move || assert_eq!(Library::read(&file, &Detail::default()).unwrap().calls.len(), 2));
}
