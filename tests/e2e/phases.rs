//! Phases and steps hold what the job itself measures by resetting PyTorch's peaks.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use testbed::{Gpu, MIB, Torch};

use crate::harness::{MODES, Machine, torch_trials};
use crate::report::Report;

const METRICS: [&str; 2] = ["torch_allocated", "torch_reserved"];

pub fn trials() -> Vec<Trial> {
    let versions = Torch::versions();
    let mut trials = torch_trials![&versions, &MODES[..1]; phases_and_steps_equal_the_jobs_own];
    trials.extend(torch_trials![&versions[..1], &MODES[1..]; the_job_need_not_reset_its_peaks]);
    trials.extend(torch_trials![&versions[..1], &MODES[..1]; steps_are_cut_at_a_named_range_as_it_ends]);
    trials
}

fn phases_and_steps_equal_the_jobs_own(machine: Machine) -> Result<()> {
    let report = machine.launch(&["--phases"], &machine.workload("phases.py", ""))?.finish()?;
    let truth = &report.output.json_lines()[0];
    assert_phases(&report, truth)?;
    assert_steps(&report, truth)?;
    assert_device_readings(&report, truth)
}

/// Each reset makes gputrace copy the counters, which could hide a gap in its own account.
fn the_job_need_not_reset_its_peaks(machine: Machine) -> Result<()> {
    let measured = &machine.start(&machine.workload("phases.py", ""))?.finish(0)?.json_lines()[0];
    let report = machine.launch(&["--phases"], &machine.workload("phases.py", "--no-resets"))?.finish()?;
    // What is reserved depends on addresses and so differs between runs, but it peaks at an edge.
    // Only the tensors' peaks need come from the other run; in expandable segments they never differ.
    let truth = &mut report.output.json_lines()[0];
    for (name, phase) in truth["phases"].as_object_mut().context("no phases")? {
        phase["peak"]["torch_allocated"] = measured["phases"][name]["peak"]["torch_allocated"].clone();
    }
    for (index, step) in truth["steps"].as_array_mut().context("no steps")?.iter_mut().enumerate() {
        step["peak"]["torch_allocated"] = measured["steps"][index]["peak"]["torch_allocated"].clone();
    }
    assert_phases(&report, truth)?;
    assert_steps(&report, truth)
}

fn assert_phases(report: &Report, truth: &Value) -> Result<()> {
    let phases = truth["phases"].as_object().context("no phases")?;
    for (name, expected) in phases {
        let phase = report.phase(name);
        assert_eq!(phase.json["count"], expected["count"], "count of {name}");
        for metric in METRICS {
            phase.peak(metric).assert_exact(expected["peak"][metric].as_u64().context("no peak")?);
            for field in ["before", "after", "change"] {
                assert_eq!(phase.json[field][metric], expected[field][metric], "{field} {metric} of {name}");
            }
        }
    }
    assert_eq!(report.list("phases").len(), phases.len(), "{}", report.output);
    Ok(())
}

fn assert_steps(report: &Report, truth: &Value) -> Result<()> {
    let (steps, truths) = (report.list("steps"), truth["steps"].as_array().context("no steps")?);
    assert_eq!(steps.len(), truths.len());
    let peaks: Vec<_> = truths.iter().filter_map(|step| step["peak"]["torch_allocated"].as_u64()).collect();
    for (index, (step, expected)) in steps.iter().zip(truths).enumerate() {
        for metric in METRICS {
            assert_eq!(step["peak"][metric]["bytes"], expected["peak"][metric], "peak {metric} of {index}");
            assert_eq!(step["after"][metric], expected["after"][metric], "{metric} after {index}");
        }
        let is_new_peak = peaks[..index].iter().all(|&earlier| earlier < peaks[index]);
        assert_eq!(
            json!([step["index"], step["tensors"], step["new_peak"]]),
            json!([index, expected["tensors"], is_new_peak])
        );
    }
    let (highest, last) = (peaks.iter().max(), peaks[peaks.len() - 1]);
    let summary = json!({
        "cut_on": "Optimizer.step#AdamW.step",
        "metric": "torch_allocated",
        "count": peaks.len(),
        "peak_bytes": highest,
        "peak_step": peaks.iter().position(|peak| Some(peak) == highest),
        "mean_bytes": peaks.iter().sum::<u64>() / peaks.len() as u64,
        "minimum_bytes": peaks.iter().min(),
        "final_bytes": last,
        "growth_bytes": last as i64 - peaks[1] as i64,
    });
    assert_eq!(report.json["step_summary"], summary);
    Ok(())
}

fn assert_device_readings(report: &Report, truth: &Value) -> Result<()> {
    let seconds = |name| report.phase(name).json["seconds"].as_f64().context("no time");
    assert!(Some(seconds("busy")?) >= truth["busy_seconds"].as_f64());
    assert!(seconds("model")? + seconds("loss")? < seconds("forward")?);

    let busy = report.phase("busy").json;
    assert_eq!(busy["utilisation"]["max_percent"], Gpu::BUSY_PERCENT, "{busy}");
    let reserved_bytes = truth["phases"]["busy"]["peak"]["torch_reserved"].as_u64().context("no peak")?;
    assert_eq!(busy["device_memory"]["max_bytes"], reserved_bytes + Gpu::CONTEXT_BYTES, "{busy}");
    assert_eq!(report.phase("emptied").json["utilisation"], Value::Null);
    Ok(())
}

fn steps_are_cut_at_a_named_range_as_it_ends(machine: Machine) -> Result<()> {
    let script = "alloc weights 100M
        push request push inner alloc a 200M pop free a pop wait first
        push request alloc a 40M alloc b 20M free a pop
        push request alloc a 400M free a free b pop";
    let mut tracer = machine.launch(&["--step-on", "request", "--unit", "B"], &machine.tensors(script))?;
    // The job goes no further until its first step has been printed.
    tracer.process.expect_on_stderr("gputrace: step 0:")?;
    tracer.process.send("")?;
    let report = tracer.finish()?;

    let lines = report.output.stderr.iter().filter_map(|line| line.strip_prefix("gputrace: step "));
    let lines: Vec<_> = lines.collect();
    let expected = [(300, 1, true), (160, 2, false), (520, 1, true)];
    assert_eq!(lines.len(), expected.len(), "{}", report.output);
    for (index, (peak_mib, tensors, is_new_peak)) in expected.into_iter().enumerate() {
        let (step, line) = (&report.list("steps")[index], lines[index]);
        assert_eq!(step["peak"]["torch_allocated"]["bytes"], peak_mib * MIB);
        assert!(line.starts_with(&format!("{index}: ")), "{line}");
        assert!(line.contains(&format!(" ms, peak {} B, {tensors} live tensor", peak_mib * MIB)), "{line}");
        assert_eq!(line.ends_with("a new peak"), is_new_peak, "{line}");
    }
    assert_eq!(report.json["step_summary"]["cut_on"], "request");
    Ok(())
}
