//! With `--stacks`, each driver allocation names the native functions that asked for it.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;
use testbed::{MIB, Torch};

use crate::harness::{Machine, Need, trials};
use crate::report::Report;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root, Need::Program("g++")];
        a_program_without_frame_pointers,
        a_forked_child,
        a_stripped_program,
        a_program_without_unwind_tables,
    ];
    trials.extend(trials![&[Need::Root]; pytorch]);
    trials
}

/// Builds and traces the C++ workload.
fn trace_callers(flags: &[&str], argument: &str) -> Result<(PathBuf, Report)> {
    let machine = Machine::new()?;
    let program = machine.scratch.path().join("callers");
    let status = Command::new("g++")
        .args(["-O2", "-fomit-frame-pointer", "-pthread", "-o"])
        .arg(&program)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/workloads/callers.cpp"))
        .args(flags)
        .arg("-ldl")
        .status()?;
    ensure!(status.success(), "cannot compile the workload");
    let report = machine.launch(&["--stacks"], &vec![program.clone().into(), argument.into()])?.finish()?;
    Ok((program, report))
}

#[derive(Debug)]
struct Stack<'a> {
    functions: Vec<&'a str>,
    files: Vec<&'a str>,
    is_cut: bool,
}

impl<'a> Stack<'a> {
    #[track_caller]
    fn holding(report: &'a Report, bytes: u64) -> Self {
        let holders = report.list("allocation_holders");
        let Some(holder) = holders.iter().find(|holder| holder["bytes"] == bytes) else {
            panic!("nothing holds {bytes} bytes: {}", Value::from(holders));
        };
        let frames = holder["native_stack"].as_array().expect("frames");
        let column = |name: &str| frames.iter().filter_map(|frame| frame[name].as_str()).collect();
        Self {
            functions: column("function"),
            files: column("file"),
            is_cut: holder["native_stack_is_cut"] == true,
        }
    }

    /// The driver was called by these, and any further frames are the C library's start-up.
    #[track_caller]
    fn assert_whole(&self, callers: &[&str]) {
        let expected = [&["cuMemAlloc_v2"], callers].concat();
        assert!(self.functions.starts_with(&expected) && !self.is_cut, "{self:#?}");
        assert!((1..=3).contains(&(self.functions.len() - expected.len())), "{self:#?}");
    }
}

fn a_program_without_frame_pointers() -> Result<()> {
    let (program, report) = trace_callers(&[], "")?;
    let weights = Stack::holding(&report, 64 * MIB);
    weights.assert_whole(&["model::Buffer<float>::grow", "model::load_weights", "main"]);
    assert!(weights.files[0].contains("libcuda.so") && program == *weights.files[1], "{weights:#?}");
    assert_eq!(weights.functions.last(), Some(&"_start"));
    Stack::holding(&report, 32 * MIB).assert_whole(&[
        "model::Buffer<char>::grow",
        "model::with_scratch",
        "main",
    ]);
    Stack::holding(&report, 16 * MIB).assert_whole(&["model::Buffer<int>::grow", "model::prefetch"]);

    let deep = Stack::holding(&report, 8 * MIB);
    assert_eq!((&deep.functions[2..], deep.is_cut), (&["model::descend"; 62][..], true));
    let large = Stack::holding(&report, 4 * MIB);
    assert_eq!((large.functions.last(), large.is_cut), (Some(&"model::with_large_frame"), true));
    report.tree().peak("gpu_allocations").assert_exact(124 * MIB);
    Ok(())
}

fn a_forked_child() -> Result<()> {
    let (_, report) = trace_callers(&["-no-pie"], "fork")?;
    Stack::holding(&report, 64 * MIB).assert_whole(&[
        "model::Buffer<float>::grow",
        "model::load_weights",
        "main",
    ]);
    Ok(())
}

/// The exported `main` lies before the other functions, and must not lend them its name.
fn a_stripped_program() -> Result<()> {
    let (_, report) = trace_callers(&["-s", "-Wl,--export-dynamic-symbol=main"], "")?;
    let stack = Stack::holding(&report, 64 * MIB);
    assert!(stack.functions[1..3].iter().all(|function| function.starts_with("0x")), "{stack:#?}");
    assert_eq!((stack.functions[3], stack.is_cut), ("main", false));
    Ok(())
}

fn a_program_without_unwind_tables() -> Result<()> {
    let (_, report) =
        trace_callers(&["-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"], "")?;
    let stack = Stack::holding(&report, 64 * MIB);
    assert_eq!((stack.functions, stack.is_cut), (vec!["cuMemAlloc_v2", "model::Buffer<float>::grow"], true));
    Ok(())
}

fn pytorch() -> Result<()> {
    let machine = Machine::with_torch(&Torch::versions()[0])?;
    let job = machine.tensors("alloc a 64M other-library 6M");
    let report = machine.launch(&["--stacks"], &job)?.finish()?;

    let tensor = Stack::holding(&report, 64 * MIB);
    let mut outwards = tensor.functions.iter();
    for wanted in
        ["cuMemAlloc_v2", "DeviceCachingAllocator::malloc", "at::native::empty_cuda", "THPVariable_empty"]
    {
        assert!(outwards.any(|function| function.ends_with(wanted)), "no {wanted} in {tensor:#?}");
    }
    let other = Stack::holding(&report, 6 * MIB);
    assert!(other.functions.contains(&"ffi_call"), "{other:#?}");
    Ok(())
}
