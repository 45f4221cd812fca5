//! The stack of a refused allocation equals Python's own traceback, on every supported version.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;
use testbed::{Interpreter, Output};
use tracer_common::python::{self, FILE_BYTES, Layout, MAX_FRAMES};

use crate::harness::{Job, Machine, Need, trial, trials};
use crate::report::Report;
use crate::scratch::PYTHON;

const MICROMAMBA: Need = Need::Program("micromamba");
const EVERY_KIND: &str = "fork shapes names threads callbacks depths reuse repeats die";

pub fn trials() -> Vec<Trial> {
    type Test = (&'static str, &'static [Need], fn(u8) -> Result<()>);
    let tests: [Test; 4] = [
        ("offsets_equal_the_headers", &[MICROMAMBA], offsets_equal_the_headers),
        ("every_kind_of_stack", &[Need::Root, MICROMAMBA], every_kind_of_stack),
        ("libpython_after_a_late_attach", &[Need::Root, MICROMAMBA], libpython_after_a_late_attach),
        ("past_the_limits", &[Need::Root, MICROMAMBA], past_the_limits),
    ];
    let mut trials = trials![&[Need::Root, PYTHON]; the_system_python];
    trials.extend(trials![&[Need::Root, MICROMAMBA]; an_exec_into_another_version, unsupported_builds]);
    for minor in Interpreter::SUPPORTED {
        trials.extend(tests.map(|(name, needs, test)| {
            trial(format!("python_stacks::{name}::3.{minor}"), needs, move || test(minor))
        }));
    }
    trials
}

fn refusals(machine: &Machine, python: &Path, steps: &str) -> Job {
    let mut job: Job =
        vec![python.into(), "-B".into(), machine.workloads.directory.join("refusals.py").into()];
    job.extend(steps.split(' ').map(OsString::from));
    job
}

/// Each stack as the job printed it, with the report's entry for the same refusal.
fn pairs<'a>(report: &'a Report, job_output: &Output) -> Vec<(Vec<Value>, &'a Value)> {
    let entries = report.list("failed_allocations");
    let printed = job_output.json_lines();
    assert!(!printed.is_empty() && printed.len() == entries.len(), "{}\n{job_output}", report.json);
    let pair = |line: &Value| {
        let entry = entries.iter().find(|entry| entry["bytes"] == line["bytes"]).expect("an entry");
        (line["stack"].as_array().expect("a stack").clone(), entry)
    };
    printed.iter().map(pair).collect()
}

#[track_caller]
fn assert_equal_stacks(report: &Report, job_output: &Output) {
    for (expected, entry) in pairs(report, job_output) {
        assert_eq!(entry["stack"], Value::from(&expected[..expected.len().min(MAX_FRAMES)]));
        assert_eq!(entry["stack_is_cut"], expected.len() > MAX_FRAMES, "{} frames", expected.len());
    }
}

fn offsets_equal_the_headers(minor: u8) -> Result<()> {
    let headers = Interpreter::install(minor)?.headers;
    let scratch = tempfile::tempdir_in(testbed::cache_directory()?)?;
    let program = scratch.path().join("layout");
    macro_rules! defines {
        ($($name:ident),+) => { [$(format!("-D{}={}", stringify!($name), python::$name)),+] };
    }
    let compiled = Command::new("gcc")
        .args(defines![OBJECT_LENGTH, STRING_STATE, BYTES_DATA, THREAD_PREVIOUS, THREAD_NEXT])
        .args(defines![OWNED_BY_GENERATOR, OWNED_BY_INTERPRETER])
        .arg("-I")
        .arg(headers)
        .arg("-o")
        .arg(&program)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/e2e/python_layout.c"))
        .output()?;
    ensure!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    let non_zero = |text: &str| -> BTreeSet<String> {
        let members = text.lines().map(|line| line.trim_matches([' ', ',']));
        members.filter(|line| line.contains(':') && !line.ends_with(": 0")).map(String::from).collect()
    };
    let real = String::from_utf8(Command::new(program).output()?.stdout)?;
    assert_eq!(non_zero(&format!("{:#?}", Layout::of(minor).context("no layout")?)), non_zero(&real));
    Ok(())
}

fn trace_every_kind(python: &Path) -> Result<()> {
    // With `--stacks`, a stack that was seen before takes a shorter way.
    for options in [&[][..], &["--stacks"]] {
        let machine = Machine::new()?;
        let report = machine.launch(options, &refusals(&machine, python, EVERY_KIND))?.finish()?;
        assert_equal_stacks(&report, &report.output);
    }
    Ok(())
}

fn every_kind_of_stack(minor: u8) -> Result<()> {
    trace_every_kind(&Interpreter::install(minor)?.python)
}

fn the_system_python() -> Result<()> {
    trace_every_kind(Path::new("/usr/bin/python3"))
}

fn libpython_after_a_late_attach(minor: u8) -> Result<()> {
    let machine = Machine::new()?;
    let python = Interpreter::install(minor)?.python_on_library;
    let mut job = machine.start_ready(&refusals(&machine, &python, "use_device wait shapes die"))?;
    let tracer = machine.attach(&[], &job)?;
    job.send("")?;
    let job_output = job.finish(0)?;
    assert_equal_stacks(&tracer.finish()?, &job_output);
    Ok(())
}

fn past_the_limits(minor: u8) -> Result<()> {
    let machine = Machine::new()?;
    let python = Interpreter::install(minor)?.python_on_library;
    let report = machine.trace(&refusals(&machine, &python, "use_device limits"))?;
    let mut pairs = pairs(&report, &report.output);
    pairs[1].0[1]["line"] = Value::Null;
    pairs[2].0[1]["file"] = format!("…{}", "/a".repeat(FILE_BYTES / 2)).into();
    for (expected, entry) in pairs {
        assert_eq!(entry["stack"], Value::from(expected));
    }
    Ok(())
}

fn an_exec_into_another_version() -> Result<()> {
    let machine = Machine::new()?;
    let exec = "import os, sys, time; time.sleep(0.2); os.execv(sys.argv[1], sys.argv[1:])";
    let mut job: Job = vec![Interpreter::install(9)?.python.into(), "-c".into(), exec.into()];
    job.extend(refusals(&machine, &Interpreter::install(14)?.python, "use_device shapes"));
    let report = machine.trace(&job)?;
    assert_equal_stacks(&report, &report.output);
    Ok(())
}

fn unsupported_builds() -> Result<()> {
    let builds = [
        (Interpreter::install_free_threaded()?, "free-threaded"),
        (Interpreter::install(8)?, "older than 3.9"),
    ];
    for (interpreter, reason) in builds {
        let machine = Machine::new()?;
        let report = machine.trace(&refusals(&machine, &interpreter.python, "use_device die"))?;
        let (_, entry) = pairs(&report, &report.output)[0];
        assert!(entry["stack"][0].is_null(), "{entry}");
        assert!(report.json.to_string().contains(reason), "{}", report.json);
    }
    Ok(())
}
