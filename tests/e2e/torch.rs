//! PyTorch's allocated and reserved bytes equal its own counters, to the byte.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use testbed::{Gpu, MIB, Output, Torch};

use crate::harness::{MODES, Machine, POLLS_MS, await_polls, torch_trials};
use crate::report::{Report, Scope};

const METRICS: [(&str, &str); 2] =
    [("torch_allocated", "allocated_bytes"), ("torch_reserved", "reserved_bytes")];

pub fn trials() -> Vec<Trial> {
    let versions = Torch::versions();
    // These depend on the layout of the allocator's counters and on its driver calls.
    let mut trials = torch_trials![&versions, &MODES; training_with_forked_workers, a_past_peak];
    // These depend on symbols, which change between versions.
    trials.extend(torch_trials![&versions, &MODES[..1]; a_peak_before_a_reset, the_async_backend]);
    trials
        .extend(torch_trials![&versions[..1], &MODES; regrowth_on_two_devices, a_caught_out_of_memory_error]);
    trials.extend(torch_trials![&versions[..1], &MODES[..1];
        a_peak_just_before_exit,
        a_peak_just_before_sigkill,
        a_peak_just_before_exec,
        make_up_of_the_peak,
        make_up_after_a_late_attach,
        visible_devices_set_from_python,
        a_neighbour_on_the_same_install,
        two_jobs_in_turn,
        a_fork_before_cuda,
        without_privileges,
    ]);
    trials
}

/// What PyTorch itself said at each `report` of a workload.
struct Truth(Vec<Value>);

impl Truth {
    fn from(output: &Output) -> Self {
        let reports = output.json_lines();
        assert!(!reports.is_empty(), "the job reported nothing:\n{output}");
        Self(reports)
    }

    fn series(&self, ordinal: usize, counter: &str) -> impl Iterator<Item = u64> {
        (self.0.iter())
            .flat_map(|report| report["devices"].as_array().into_iter().flatten())
            .filter(move |device| device["ordinal"] == ordinal)
            .filter_map(move |device| device[counter].as_u64())
    }

    /// The largest over all reports, and so across resets.
    fn peak_bytes(&self, ordinal: usize, counter: &str) -> u64 {
        let peak_bytes = self.series(ordinal, &format!("peak_{counter}")).max();
        peak_bytes.expect("a report on that device")
    }

    fn last_bytes(&self, ordinal: usize, counter: &str) -> u64 {
        let last_bytes = self.series(ordinal, counter).last();
        last_bytes.expect("a report on that device")
    }

    fn pid(&self) -> Result<u64> {
        self.0[0]["pid"].as_u64().context("no pid")
    }

    #[track_caller]
    fn assert_peaks(&self, ordinal: usize, scope: &Scope) {
        for (metric, counter) in METRICS {
            scope.peak(metric).assert_bytes(self.peak_bytes(ordinal, counter));
        }
    }

    #[track_caller]
    fn assert_last(&self, ordinal: usize, scope: &Scope) {
        for (metric, counter) in METRICS {
            scope.assert_last(metric, self.last_bytes(ordinal, counter));
        }
    }
}

/// For a launched job that has one GPU process, on device 0.
#[track_caller]
fn assert_exact_peaks(report: &Report) -> Result<Truth> {
    let truth = Truth::from(&report.output);
    for scope in [report.tree(), report.device(0), report.process(truth.pid()?)] {
        truth.assert_peaks(0, &scope);
        for (metric, _) in METRICS {
            scope.peak(metric).assert_quality("exact");
        }
    }
    Ok(truth)
}

fn training_with_forked_workers(machine: Machine) -> Result<()> {
    // The pauses keep the workers, with their stale counters, alive through several polls.
    let report = machine.trace(&machine.train("--steps 4 --workers 2 --layers 2 --pause-ms 100"))?;
    let truth = assert_exact_peaks(&report)?;
    // PyTorch is the only user of the driver here.
    let reserved_bytes = truth.peak_bytes(0, "reserved_bytes");
    report.tree().peak("gpu_allocations").assert_exact(reserved_bytes);

    let pid = truth.pid()?;
    let children = report.list("processes").iter().filter(|it| it["ppid"] == pid);
    let children: Vec<_> = children.filter_map(|it| it["pid"].as_u64()).collect();
    assert!(children.len() >= 2, "{}", report.json);
    for child in children {
        report.process(child).peak("torch_allocated").assert_nothing();
    }

    let script = &report.process(pid).json["script"];
    assert!(script.as_str().is_some_and(|it| it.ends_with("train.py")), "{script}");
    for fact in ["torch_version", "python_version"] {
        let (reported, actual) = (&report.json["host"][fact], &truth.0[0][fact]);
        let agrees = (reported.as_str().zip(actual.as_str()))
            .is_some_and(|(reported, actual)| reported.contains('.') && actual.starts_with(reported));
        assert!(agrees, "{fact} is {actual}, not {reported}");
    }
    Ok(())
}

/// The job is idle from before the attach until after it.
fn a_past_peak(machine: Machine) -> Result<()> {
    let script = "alloc small 1000 alloc kept 50000001 alloc spike 700000001 free spike
        empty-cache report wait ready";
    let mut job = machine.start_ready(&machine.tensors(script))?;
    let report = machine.attach(&["--duration", "300ms"], &job)?.finish()?;
    let truth = Truth::from(&job.finish(0)?);
    for scope in [report.tree(), report.device(0)] {
        truth.assert_peaks(0, &scope);
        truth.assert_last(0, &scope);
    }
    Ok(())
}

fn a_peak_before_a_reset(machine: Machine) -> Result<()> {
    let script = "alloc kept 10M sleep 300
        alloc spike 700000001 report free spike empty-cache reset-peaks
        alloc later 100M sleep 300 report";
    assert_exact_peaks(&machine.trace(&machine.tensors(script))?).map(drop)
}

/// Only the printing of one line comes between the spike and the end.
fn assert_last_peak_is_seen(machine: Machine, ending: &str, exit_code: i32) -> Result<()> {
    let script = format!("alloc kept 10M report sleep 300 alloc spike 700000001 report {ending}");
    let report = machine.launch(&[], &machine.tensors(&script))?.finish_with(exit_code)?;
    assert_exact_peaks(&report).map(drop)
}

fn a_peak_just_before_exit(machine: Machine) -> Result<()> {
    assert_last_peak_is_seen(machine, "exit", 0)
}

fn a_peak_just_before_sigkill(machine: Machine) -> Result<()> {
    assert_last_peak_is_seen(machine, "kill", 137)
}

fn a_peak_just_before_exec(machine: Machine) -> Result<()> {
    assert_last_peak_is_seen(machine, "exec", 0)
}

fn the_async_backend(machine: Machine) -> Result<()> {
    let machine = machine.with("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync");
    let script = format!("alloc a 640M sleep {POLLS_MS} alloc spike 700000001 free spike overflow 20G");
    let report = machine.trace(&machine.tensors(&script))?;
    let reserved = report.tree().peak("torch_reserved");
    reserved.assert_unavailable();
    let reason = reserved.json["reason"].to_string();
    assert!(reason.contains("cudaMallocAsync"), "{reason}");
    let peak_bytes = Truth::from(&report.output).peak_bytes(0, "allocated_bytes");
    report.tree().peak("torch_allocated").assert_bytes(peak_bytes).assert_quality("approximate");
    assert!(report.tree().peak("gpu_process").bytes() >= Some(640 * MIB + Gpu::CONTEXT_BYTES));

    let failed = report.only("failed_allocations");
    assert_eq!(
        (&failed["bytes"], &failed["cause"]),
        (&json!(20 * 1024 * MIB), &json!("capacity")),
        "{failed}"
    );
    assert_eq!(failed["stack"], report.output.json_lines()[0]["stack"]);
    Ok(())
}

fn regrowth_on_two_devices(machine: Machine) -> Result<()> {
    let script = "alloc a 600M alloc kept 40M device 1 alloc b 400M alloc also 60M wait ready
        free a free b empty-cache wait emptied
        device 0 alloc a 900M device 1 alloc b 100M report wait done";
    let mut job = machine.start_ready(&machine.tensors(script))?;
    let tracer = machine.attach(&[], &job)?;
    for stage in ["emptied", "done"] {
        job.advance_to(stage)?;
        await_polls();
    }
    let report = tracer.interrupt()?;
    let truth = Truth::from(&job.finish(0)?);
    for ordinal in 0..2 {
        let device = report.device(ordinal);
        truth.assert_peaks(ordinal, &device);
        truth.assert_last(ordinal, &device);
        let charged_bytes = truth.peak_bytes(ordinal, "reserved_bytes") + Gpu::CONTEXT_BYTES;
        device.peak("gpu_process").assert_bytes(charged_bytes);
        let charged_bytes = truth.last_bytes(ordinal, "reserved_bytes") + Gpu::CONTEXT_BYTES;
        device.assert_last("gpu_process", charged_bytes);
    }
    // The devices peaked at different times: 640 + 460 MiB at first, and 940 + 160 MiB at the end.
    let allocated = report.tree().peak("torch_allocated");
    allocated.assert_bytes(1100 * MIB);
    assert_eq!(allocated.json["upper_bytes"], (940 + 460) * MIB);
    Ok(())
}

fn a_caught_out_of_memory_error(machine: Machine) -> Result<()> {
    let script = "alloc kept 100M sleep 300 overflow 20G alloc more 200M report";
    let report = machine.trace(&machine.tensors(script))?;
    assert_exact_peaks(&report)?;
    assert_eq!(report.output.numbers("out-of-memory").len(), 1);
    assert_eq!(report.only("failed_allocations")["bytes"], 20 * 1024 * MIB);
    Ok(())
}

/// Leaves 600 MiB of tensors, 424 MiB of cache and 128 MiB taken by another library.
const LAYERS: &str = "alloc cached 424M free cached alloc live 600M other-library 128M";

fn make_up_of_the_peak(machine: Machine) -> Result<()> {
    let report = machine.trace(&machine.tensors(&format!("{LAYERS} sleep {POLLS_MS}")))?;
    let tree = report.tree();
    tree.peak("torch_allocated").assert_exact(600 * MIB);
    tree.peak("torch_reserved").assert_exact(1024 * MIB);
    tree.peak("gpu_allocations").assert_exact(1152 * MIB);
    tree.peak("gpu_process").assert_bytes(1452 * MIB);
    let expected = [600, 424, 128, 300].map(|mib| Some(mib * MIB));
    assert_eq!(tree.make_up_bytes(), expected);
    assert_eq!(report.device(0).make_up_bytes(), expected);
    Ok(())
}

fn make_up_after_a_late_attach(machine: Machine) -> Result<()> {
    let job = machine.start_ready(&machine.tensors(&format!("{LAYERS} wait ready")))?;
    let tracer = machine.attach(&[], &job)?;
    await_polls();
    let report = tracer.interrupt()?;
    let expected = [Some(600 * MIB), Some(424 * MIB), None, Some(428 * MIB)];
    assert_eq!(report.tree().make_up_bytes(), expected);
    // The tracer has made no context of its own.
    report.device(0).peak("gpu_device").assert_bytes(1452 * MIB);
    report.device(1).peak("gpu_device").assert_bytes(0);
    Ok(())
}

fn visible_devices_set_from_python(machine: Machine) -> Result<()> {
    let machine = machine.with("GPUSIM_DEVICES", "3");
    let script =
        format!("setenv CUDA_VISIBLE_DEVICES 2,0 alloc a 1G device 1 alloc b 256M sleep {POLLS_MS} report");
    let report = machine.trace(&machine.tensors(&script))?;
    let truth = Truth::from(&report.output);
    truth.assert_peaks(0, &report.device(2));
    truth.assert_peaks(1, &report.device(0));
    report.device(1).peak("torch_allocated").assert_nothing();
    Ok(())
}

fn a_neighbour_on_the_same_install(machine: Machine) -> Result<()> {
    let script = "alloc a 2G wait ready alloc b 2G reset-peaks exit";
    let mut neighbour = machine.start_ready(&machine.tensors(script))?;
    let script = "alloc a 100M wait ready alloc b 200M free b sleep 300 report";
    let mut tracer = machine.launch(&[], &machine.tensors(script))?;
    tracer.process.expect("ready")?;
    neighbour.send("")?;
    neighbour.finish(0)?;
    tracer.process.send("")?;
    assert_exact_peaks(&tracer.finish()?).map(drop)
}

fn two_jobs_in_turn(machine: Machine) -> Result<()> {
    let mut job = vec!["sh".into(), "-c".into(), r#""$@" && "$@""#.into(), "sh".into()];
    job.extend(machine.tensors("alloc a 1G sleep 300"));
    let report = machine.trace(&job)?;
    for (metric, _) in METRICS {
        report.tree().peak(metric).assert_bytes(1024 * MIB);
    }
    Ok(())
}

/// The child loads no library, so nothing but the fork shows that it has PyTorch.
fn a_fork_before_cuda(machine: Machine) -> Result<()> {
    let script = "fork alloc kept 10M push load alloc spike 700M pop free spike overflow 20G exit";
    for options in [&[][..], &["--stacks", "--phases"]] {
        let report = machine.launch(options, &machine.tensors(script))?.finish()?;
        let truth = assert_exact_peaks(&report)?;
        let failed = report.only("failed_allocations");
        assert_eq!((&failed["pid"], &failed["stack"]), (&truth.0[0]["pid"], &truth.0[0]["stack"]));
        if !options.is_empty() {
            let holder = report.only("holders");
            assert_eq!((&holder["bytes"], &holder["origin"]), (&json!(710 * MIB), &json!("python")));
            report.phase("load").peak("torch_allocated").assert_exact(710 * MIB);
        }
    }
    Ok(())
}

fn without_privileges(machine: Machine) -> Result<()> {
    let machine = machine.unprivileged()?;
    let script = format!("alloc kept 10M alloc spike 700000001 free spike sleep {POLLS_MS} report");
    let report = machine.trace(&machine.tensors(&script))?;
    Truth::from(&report.output).assert_peaks(0, &report.tree());
    report.tree().peak("torch_allocated").assert_quality("sampled");
    Ok(())
}
