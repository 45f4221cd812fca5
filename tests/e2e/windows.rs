//! `--from`, `--to` and `--phase` leave out every peak that lies outside, live and replayed.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use testbed::{GIB, MIB, Torch};

use crate::harness::{MODES, Machine, Need, torch_trials, trials};
use crate::report::total;
use crate::verbs::assert_says;

pub fn trials() -> Vec<Trial> {
    let mut trials =
        trials![&[Need::Root]; times_leave_out_the_warm_up, a_window_that_never_opens_cannot_pass];
    trials.extend(torch_trials![&Torch::versions()[..1], &MODES[..1];
        a_phase_is_all_of_its_ranges,
        polled_tensors_are_sampled_in_a_window,
    ]);
    trials
}

/// Half a second after the peak of the whole run.
fn after_warm_up_seconds(machine: &Machine, metric: &str) -> Result<f64> {
    let whole = machine.replay("run.gputrace", 0)?;
    Ok(whole.tree().peak(metric).json["at_seconds"].as_f64().context("no time")? + 0.5)
}

fn times_leave_out_the_warm_up() -> Result<()> {
    let machine = Machine::new()?;
    let script =
        "device 0 touch host 256M free host alloc a 1G alloc warm 4G free warm sleep 1500 alloc b 2G";
    let live = machine.trace_with("-o run.gputrace --from 1s --to 1h", &machine.script(script))?;
    assert_eq!(live.json, machine.replay("run.gputrace --from 1s --to 1h", 0)?.json);

    let from = after_warm_up_seconds(&machine, "gpu_allocations")?;
    let windows = [
        (format!("--to {from}"), 5 * GIB),
        (format!("--from {from}"), 3 * GIB),
        (format!("--from {from} --to {}", from + 1e-6), GIB),
    ];
    for (window, bytes) in windows {
        let report = machine.replay(&format!("run.gputrace {window} --budget gpu_allocations={bytes}"), 0)?;
        let pid = report.json["tree"]["pid"].as_u64().context("no pid")?;
        for scope in [report.tree(), report.device(0), report.process(pid)] {
            scope.peak("gpu_allocations").assert_exact(bytes);
        }
        let saw_host_peak = report.tree().peak("host_rss").bytes() > Some(200 * MIB);
        assert_eq!(saw_host_peak, bytes == 5 * GIB, "{window}");
    }
    Ok(())
}

fn a_window_that_never_opens_cannot_pass() -> Result<()> {
    let machine = Machine::new()?;
    let options = ["-o", "run.gputrace", "--from", "1h", "--budget", "gpu_allocations=8G"];
    let live = machine.launch(&options, &machine.script("device 0 alloc a 1G"))?.finish_with(123)?;
    live.tree().peak("gpu_allocations").assert_unavailable();
    assert_says(&live.output, &["ended before --from"]);
    assert_says(&machine.verb("report run.gputrace --from 1h", 125)?, &["ended before --from"]);
    assert_says(&machine.verb("report run.gputrace --phase step", 125)?, &["trace the job with --phases"]);
    assert_says(&machine.verb("report run.gputrace --from 2m --to 90s", 125)?, &["--to must be later"]);
    assert_says(&machine.verb("report report.json --to 1s", 125)?, &["only a recording can be narrowed"]);
    Ok(())
}

fn a_phase_is_all_of_its_ranges(machine: Machine) -> Result<()> {
    let script = "alloc weights 100M alloc warm 4000M free warm \
        push step alloc a 200M free a pop alloc between 3000M free between \
        push step push inner alloc b 300M pop alloc c 400M free b free c pop \
        push idle pop push step alloc d 20M pop alloc late 2000M";
    let options = "--phase step --budget torch_allocated=800M";
    let live =
        machine.trace_with(&format!("--stacks -o run.gputrace {options}"), &machine.tensors(script))?;
    assert_eq!(live.json, machine.replay(&format!("run.gputrace {options}"), 0)?.json);
    assert_eq!(live.phase("step").json["count"], 3);
    for (phase, mib) in [("step", 800), ("inner", 400), ("idle", 100)] {
        let report = machine.replay(&format!("run.gputrace --phase {phase}"), 0)?;
        report.tree().peak("torch_allocated").assert_exact(mib * MIB);
        report.device(0).peak("torch_allocated").assert_exact(mib * MIB);
        assert_eq!(total(report.list("holders"), "bytes"), mib * MIB, "{phase}");
    }
    machine.replay("run.gputrace", 0)?.tree().peak("torch_allocated").assert_exact(4100 * MIB);
    machine.verb("report run.gputrace --phase step --budget torch_allocated=799M", 123)?;
    assert_says(&machine.verb("report run.gputrace --phase Step", 125)?, &["step, inner, idle"]);
    Ok(())
}

fn polled_tensors_are_sampled_in_a_window(machine: Machine) -> Result<()> {
    let script = "alloc a 100M alloc warm 4000M free warm sleep 1500 alloc b 200M sleep 500";
    machine.trace_with("-o run.gputrace", &machine.tensors(script))?;
    let from = after_warm_up_seconds(&machine, "torch_allocated")?;
    let report = machine.replay(&format!("run.gputrace --from {from}"), 0)?;
    report.tree().peak("torch_allocated").assert_bytes(300 * MIB).assert_quality("sampled");
    report.tree().peak("torch_reserved").assert_bytes(4100 * MIB);
    Ok(())
}
