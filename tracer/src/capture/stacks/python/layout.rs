//! Decides from an interpreter's file which layout it has, and refuses to guess.

use anyhow::{Context, Result, ensure};
use tracer_common::python::{Layout, THREAD_NEXT, THREAD_PREVIOUS};
use zerocopy::FromBytes;

use crate::capture::discover::library::Library;

const SUPPORTED: &str = "stacks need CPython 3.9 to 3.14";
/// In `PY_VERSION_HEX`. Layouts change until the first release candidate.
const RELEASE_CANDIDATE: u8 = 0xc0;

pub fn of(library: &Library) -> Result<Layout> {
    let Some(version) = library.python_version else {
        return library
            .python_minor_by_exports
            .and_then(Layout::of)
            .with_context(|| format!("this Python is older than 3.9; {SUPPORTED}"));
    };
    let [.., major, minor, _, release] = version.to_be_bytes();
    let layout = Layout::of(minor)
        .filter(|_| major == 3)
        .with_context(|| format!("this is Python {major}.{minor}; {SUPPORTED}"))?;
    ensure!(release >= RELEASE_CANDIDATE, "this is a pre-release of Python 3.{minor}; {SUPPORTED}");
    if minor < 13 {
        return Ok(layout);
    }
    let runtime = library.python_runtime.as_ref().map_or(&[][..], |(_, start)| start);
    let (words, _) = <[u64; 64]>::read_from_prefix(runtime)
        .ok()
        .filter(|(words, _)| words[0].to_ne_bytes() == *b"xdebugpy" && words[1] == version)
        .with_context(|| format!("this build of Python 3.{minor} does not describe its layout"))?;
    ensure!(words[2] == 0, "this is a free-threaded build of Python 3.{minor}; stacks need one with the GIL");
    with_debug_offsets(layout, &words)
        .with_context(|| format!("this build of Python 3.{minor} has a layout that is not known"))
}

/// `words` are the `_Py_DebugOffsets`: a group for each structure, which starts with its size.
fn with_debug_offsets(usual: Layout, words: &[u64; 64]) -> Option<Layout> {
    let (runtime, interpreter) = (3, 6);
    let (thread, frame, code) = if usual.minor_version == 13 { (19, 28, 34) } else { (22, 31, 39) };
    let small = |index: usize| u8::try_from(words[index]).ok();
    let layout = Layout {
        // The main interpreter comes just after the head of their list.
        runtime_main_interpreter: u16::try_from(words[runtime + 2]).ok()?.checked_add(8)?,
        interpreter_threads: words[interpreter + 3].try_into().ok()?,
        thread_frame: small(thread + 4)?,
        thread_id: small(thread + 5)?,
        frame_previous: small(frame + 1)?,
        frame_code: small(frame + 2)?,
        frame_instruction: small(frame + 3)?,
        frame_owner: small(frame + 5)?,
        frame_bytes: small(frame + 5)?.checked_add(1)?,
        ..usual
    };
    // Some members of a code object are not published, and are trusted if the rest are in place.
    let fixed = [
        (thread + 1, THREAD_PREVIOUS),
        (thread + 2, THREAD_NEXT),
        (code + 1, usual.code_file),
        (code + 2, usual.code_name),
        (code + 4, usual.code_line_table),
        (code + 5, usual.code_first_line),
        (code + 9, usual.code_instructions),
    ];
    let ends_before = |pointer: u8, next: u8| next.saturating_sub(pointer) >= 8;
    let last_pointer = layout.frame_previous.max(layout.frame_code).max(layout.frame_instruction);
    let is_ordered =
        ends_before(layout.thread_frame, layout.thread_id) && ends_before(last_pointer, layout.frame_owner);
    (is_ordered && fixed.iter().all(|&(index, offset)| small(index) == Some(offset))).then_some(layout)
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::fuzz;

    #[test]
    fn an_unknown_interpreter_is_refused_with_the_reason() {
        let described = |version: u64| [*b"xdebugpy", version.to_ne_bytes()].concat();
        for (version, mut start, reason) in [
            (None, vec![], "older than 3.9"),
            (Some(0x030f_00f0), vec![], "Python 3.15;"),
            (Some(0x040c_00f0), vec![], "Python 4.12;"),
            (Some(0x030c_00b1), vec![], "pre-release"),
            (Some(0x030d_00f0), vec![], "does not describe"),
            (Some(0x030d_00f0), described(0x030e_00f0), "does not describe"),
            (Some(0x030d_00f0), described(0x030d_00f0), "not known"),
        ] {
            start.resize(512, 0);
            let library =
                Library { python_version: version, python_runtime: Some((0, start)), ..Library::default() };
            let error = of(&library).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }

    /// The kernel programs copy a frame as far as `frame_bytes`, and a thread as far as its id.
    #[test]
    fn fuzz_published_offsets() {
        fuzz::run(2000, |dice| {
            let version = 0x030d_00f0;
            let mut words = [0_u64; 64];
            words[..2].copy_from_slice(&[u64::from_ne_bytes(*b"xdebugpy"), version]);
            words[20..25].copy_from_slice(&[0, 8, 16, 72, 152]);
            words[29..44].copy_from_slice(&[8, 0, 56, 72, 70, 208, 112, 120, 128, 136, 68, 52, 96, 104, 200]);
            words[20 + dice.index(24)] = dice.below(256);
            dice.damage(words[..44].as_mut_bytes());
            let python_runtime = Some((0, words.as_bytes().to_vec()));
            let library = Library { python_version: Some(version), python_runtime, ..Library::default() };
            let Ok(layout) = of(&library) else { return false };
            let pointers = [layout.frame_previous, layout.frame_code, layout.frame_instruction];
            assert!(pointers.iter().all(|&offset| u64::from(offset) + 8 <= layout.frame_bytes.into()));
            assert!(u64::from(layout.thread_frame) + 8 <= layout.thread_id.into());
            assert_eq!([layout.frame_owner, layout.thread_id].map(u64::from), [words[33], words[24]]);
            true
        });
    }
}
