//! Each failed allocation is listed once, with its stack, what was held and its cause.

use anyhow::Result;
use libtest_mimic::Trial;
use serde_json::{Value, json};
use testbed::{Gpu, MIB, Output, Process, Torch};

use crate::cgroup::Cgroup;
use crate::fragmentation::assert_free_blocks;
use crate::harness::{MODES, Machine, Need, POLLS_MS, torch_trials, trials};
use crate::report::{Report, assert_mentions};

const GIB: u64 = 1024 * MIB;

/// Leaves two free blocks of 5 GiB around a tensor, and about 3 GiB free on the device.
const SPLIT: &str = "alloc whole 12G free whole alloc a 5G alloc wedge 2G alloc b 5G free a free b";
const LIMIT: &str = "alloc kept 1G fraction 0.25 overflow 6G";
const NEIGHBOUR: &str = "alloc kept 1G overflow 10G";
/// Leaves too little for 8 GiB more.
const FILL: &str = "alloc kept 10G alloc small 1K other-library 128M";

pub fn trials() -> Vec<Trial> {
    let versions = Torch::versions();
    let mut trials = torch_trials![&versions, &MODES; each_error_has_one_entry_and_its_cause];
    trials.extend(torch_trials![&versions[..1], &MODES; a_recovered_refusal_is_a_retry]);
    trials.extend(torch_trials![&versions[..1], &MODES[..1];
        fragmentation_comes_with_the_free_blocks,
        a_limit_and_an_exit_at_once,
        a_neighbour_and_an_exit_at_once,
        an_unknown_cause_without_nvml,
        an_error_in_a_backward_pass_says_why_it_has_no_stack,
        the_job_behaves_as_untraced,
    ]);
    trials.extend(trials![&[Need::Root]; a_sibling_is_no_neighbour]);
    trials
        .extend(trials![&[Need::Root, Need::MemoryCgroup]; a_kill_for_host_memory, another_kill_is_not_one]);
    trials
}

fn start_neighbour(machine: &Machine, ordinal: usize) -> Result<Process> {
    machine.start_ready(&machine.script(&format!("device {ordinal} alloc a 8G wait ready")))
}

/// Compares with what the workload's `overflow` printed.
#[track_caller]
fn assert_error(failed: &Value, truth: &Value, cause: &str, other_libraries_bytes: u64, others: &Value) {
    let counter = |name: &str| truth["devices"][0][name].as_u64().expect(name);
    let expected = json!({
        "pid": truth["pid"],
        "call": "torch.OutOfMemoryError",
        "bytes": truth["asked_bytes"],
        "count": 1,
        "device": Gpu::uuid(counter("ordinal") as usize),
        "cause": cause,
        "stack": truth["stack"],
        "stack_is_cut": false,
        "held": {
            "tensors_bytes": counter("allocated_bytes"),
            "cache_bytes": counter("reserved_bytes") - counter("allocated_bytes"),
            "other_libraries_bytes": other_libraries_bytes,
            "context_and_rest_bytes": Gpu::CONTEXT_BYTES,
            "other_processes": others,
            "free_bytes": truth["free_bytes"],
        },
    });
    for (field, value) in expected.as_object().into_iter().flatten() {
        assert_eq!(&failed[field], value, "{field} of the error whose cause is {cause}");
    }
}

fn each_error_has_one_entry_and_its_cause(machine: Machine) -> Result<()> {
    let machine = machine.with("GPUSIM_DEVICES", "3");
    let neighbour = start_neighbour(&machine, 1)?;
    // Only a poll at rest tells a context from a call under way, and none need come between the two errors.
    let twice = format!("{FILL} sleep {POLLS_MS} overflow 8G overflow 8G");
    let script = format!("{twice} device 1 {NEIGHBOUR} device 2 {LIMIT} sleep {POLLS_MS}");
    let report = machine.trace(&machine.tensors(&script))?;
    let outsider = json!([{
        "pid": neighbour.pid(), "name": "workload", "bytes": 8 * GIB + Gpu::CONTEXT_BYTES, "in_job": false,
    }]);
    let capacity = ("capacity", 128 * MIB, &json!([]));
    let expected = [capacity, capacity, ("neighbour", 0, &outsider), ("limit", 0, &json!([]))];
    let (listed, truths) = (report.list("failed_allocations"), report.output.json_lines());
    assert_eq!(listed.len(), expected.len(), "{}", report.output);
    for ((failed, truth), (cause, libraries_bytes, others)) in listed.iter().zip(&truths).zip(expected) {
        assert_error(failed, truth, cause, libraries_bytes, others);
    }
    Ok(())
}

fn fragmentation_comes_with_the_free_blocks(machine: Machine) -> Result<()> {
    let report = machine.trace(&machine.tensors(&format!("{SPLIT} overflow 9G blocks sleep 500")))?;
    let (failed, truths) = (report.only("failed_allocations"), report.output.json_lines());
    assert_error(failed, &truths[0], "fragmentation", 0, &json!([]));
    assert_free_blocks(&failed["free_blocks"], &truths[1]);
    assert_eq!(failed["largest_free_block_bytes"], 5 * GIB);
    report.assert_finding("fragmentation", &["9.00 GiB", "5.00 GiB", "expandable_segments:True"]);
    Ok(())
}

fn a_recovered_refusal_is_a_retry(machine: Machine) -> Result<()> {
    let script = "alloc a 9G alloc wedge 20M free a alloc b 10G report sleep 300";
    let report = machine.trace(&machine.tensors(script))?;
    let retries = &report.output.json_lines()[0]["devices"][0]["retries"];
    assert_ne!(retries, 0);
    assert_eq!(&report.only("fragmentation")["retries"], retries);
    report.assert_none("failed_allocations");
    Ok(())
}

/// The error is the job's first dealing with the device, and its last.
fn exit_at_once(machine: &Machine, script: &str, cause: &str) -> Result<Report> {
    let job = machine.tensors(&format!("{script} overflow-and-exit 10G 3"));
    let report = machine.launch(&[], &job)?.finish_with(3)?;
    let failed = report.only("failed_allocations");
    assert_eq!((&failed["bytes"], &failed["cause"]), (&json!(10 * GIB), &json!(cause)), "{failed}");
    let functions = failed["stack"].as_array().into_iter().flatten().map(|frame| &frame["function"]);
    assert_eq!(functions.collect::<Vec<_>>(), ["alloc", "overflow_and_exit", "main", "<module>"]);
    Ok(report)
}

fn a_limit_and_an_exit_at_once(machine: Machine) -> Result<()> {
    exit_at_once(&machine, "fraction 0.25", "limit")?
        .assert_finding("out_of_memory", &["10.00 GiB", "set_per_process_memory_fraction"]);
    Ok(())
}

fn a_neighbour_and_an_exit_at_once(machine: Machine) -> Result<()> {
    let neighbour = start_neighbour(&machine, 0)?;
    exit_at_once(&machine, "", "neighbour")?
        .assert_finding("out_of_memory", &[&format!("workload (pid {})", neighbour.pid())]);
    Ok(())
}

fn an_unknown_cause_without_nvml(machine: Machine) -> Result<()> {
    let machine = machine.with("GPUSIM_NVML", "fail-at-init");
    let _neighbour = start_neighbour(&machine, 0)?;
    // PyTorch itself needs NVML to word its error.
    let report = exit_at_once(&machine, "setenv GPUSIM_NVML working alloc kept 1G", "unknown")?;
    let held = &report.only("failed_allocations")["held"];
    assert_eq!((&held["tensors_bytes"], &held["free_bytes"]), (&json!(GIB), &Value::Null));
    Ok(())
}

fn an_error_in_a_backward_pass_says_why_it_has_no_stack(machine: Machine) -> Result<()> {
    let report = machine.trace(&machine.tensors("overflow-in-backward 20G"))?;
    let failed = report.only("failed_allocations");
    assert_eq!((&failed["bytes"], &failed["in_backward"]), (&json!(20 * GIB), &json!(true)), "{failed}");
    report.assert_finding("out_of_memory", &["20.00 GiB in the backward pass"]);
    assert_mentions(&report.output, &["(backward pass)", "no Python stack"]);
    Ok(())
}

fn a_sibling_is_no_neighbour() -> Result<()> {
    let machine = Machine::new()?;
    let script = format!(
        "fork {{ device 0 alloc a 8G say sibling meet meet }}
        device 0 meet sleep {POLLS_MS} try alloc b 10G meet join"
    );
    let report = machine.trace(&machine.script(&script))?;
    let failed = report.only("failed_allocations");
    assert_eq!(failed["cause"], "capacity");
    let pid = report.output.numbers("sibling")[0];
    let sibling =
        json!({"pid": pid, "name": "workload", "bytes": 8 * GIB + Gpu::CONTEXT_BYTES, "in_job": true});
    assert_eq!(failed["held"]["other_processes"], json!([sibling]));
    Ok(())
}

/// It catches one error and goes on, and then dies of another.
fn the_job_behaves_as_untraced(machine: Machine) -> Result<()> {
    let job = machine.tensors(&format!("{FILL} overflow 8G alloc more 1G report alloc fatal 7G"));
    let without_pid = |output: &Output| {
        let pid = output.numbers("out-of-memory")[0];
        let text = output.stdout.join("\n");
        text.replace(&format!("memory {pid}\n"), "memory\n").replace(&format!("\"pid\": {pid},"), "")
    };
    let untraced = machine.start(&job)?.finish(1)?;
    assert!(untraced.to_string().contains("OutOfMemoryError"), "{untraced}");
    for options in [&[][..], &["--stacks", "--phases"]] {
        let report = machine.launch(options, &job)?.finish_with(1)?;
        assert_eq!(without_pid(&report.output), without_pid(&untraced));
        assert!(report.output.stderr.starts_with(&untraced.stderr), "{}\nagainst\n{untraced}", report.output);
        let sizes: Vec<_> = report.list("failed_allocations").iter().map(|it| &it["bytes"]).collect();
        assert_eq!(sizes, [8 * GIB, 7 * GIB]);
        report.assert_finding("out_of_memory", &["7.00 GiB", "tensors.py:", "GPU 0", "too small"]);
    }
    Ok(())
}

const HOST_LIMIT_BYTES: u64 = 128 * MIB;

fn trace_until_killed(script: &str) -> Result<Report> {
    let (machine, cgroup) = (Machine::new()?, Cgroup::new()?);
    cgroup.limit(HOST_LIMIT_BYTES)?;
    machine.launch(&[], &cgroup.confine(machine.script(script)))?.finish_with(137)
}

fn a_kill_for_host_memory() -> Result<()> {
    let report = trace_until_killed("say victim touch a 256M")?;
    let kill = report.only("oom_kills");
    assert_eq!(kill["pid"], report.output.numbers("victim")[0]);
    assert_eq!((&kill["name"], &kill["limit_bytes"]), (&json!("workload"), &json!(HOST_LIMIT_BYTES)));
    // Libraries are resident but charged elsewhere, and page tables the other way about.
    let peak_bytes = kill["host_peak_bytes"].as_u64().unwrap_or(0);
    assert!(peak_bytes.abs_diff(HOST_LIMIT_BYTES) < 8 * MIB, "{kill}");
    report.assert_finding("killed_for_memory", &["workload", "limit of 128"]);
    Ok(())
}

fn another_kill_is_not_one() -> Result<()> {
    let report = trace_until_killed("touch a 100M kill")?;
    report.assert_none("oom_kills");
    report.assert_none("findings");
    Ok(())
}
