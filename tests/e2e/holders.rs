//! The holders of PyTorch's memory equal those of its own history, and add up whatever is cut.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use testbed::{MIB, Torch};

use crate::harness::{MODES, Machine, torch_trials};
use crate::report::{Report, total};

/// The limits that the documentation states.
const MAX_FRAMES: usize = 64;
const MAX_STACKS: u64 = 65_536;
const SIZES_LISTED: usize = 8;

pub fn trials() -> Vec<Trial> {
    let versions = Torch::versions();
    let mut trials = torch_trials![&versions, &MODES[..1]; holders_equal_the_history];
    trials.extend(torch_trials![&versions[..1], &MODES[..1];
        earlier_memory_is_labelled,
        totals_stay_right_past_the_limits,
    ]);
    trials
}

#[track_caller]
fn assert_holders_add_up(report: &Report, peak_bytes: &Value) {
    let peak = &report.json["holders_peak"];
    assert_eq!((&peak["metric"], &peak["figure"]["bytes"]), (&json!("torch_allocated"), peak_bytes));
    assert_eq!(peak_bytes, total(report.list("holders"), "bytes"));
}

/// What the report should say of one stack of the history.
fn expected_holder(truth: &Value) -> Result<Value> {
    let sizes: Vec<u64> = serde_json::from_value(truth["sizes"].clone())?;
    let mut counts = BTreeMap::<u64, u64>::new();
    sizes.iter().for_each(|&bytes| *counts.entry(bytes).or_default() += 1);
    let largest = counts.iter().rev().take(SIZES_LISTED);
    Ok(json!({
        "bytes": sizes.iter().sum::<u64>(),
        "count": sizes.len(),
        "sizes": largest.map(|(bytes, count)| json!({"bytes": bytes, "count": count})).collect::<Vec<_>>(),
        "origin": if truth["stack"] == json!([]) { "backward" } else { "python" },
        "stack_is_cut": false,
    }))
}

fn holders_equal_the_history(machine: Machine) -> Result<()> {
    let job = machine.workload("history.py", "--steps 3 --layers 2");
    let report = machine.launch(&["--stacks"], &job)?.finish()?;
    let truth = &report.output.json_lines()[0];
    assert_holders_add_up(&report, &truth["devices"][0]["peak_allocated_bytes"]);
    for list in ["holders", "holders_at_end"] {
        let (holders, stacks) = (report.list(list), truth[list].as_array().context("no history")?);
        for stack in stacks {
            let holder = holders.iter().find(|holder| holder["stack"] == stack["stack"]);
            let holder = holder.with_context(|| format!("{list} lacks {stack}"))?;
            for (field, value) in expected_holder(stack)?.as_object().into_iter().flatten() {
                assert_eq!(&holder[field], value, "{field} in {list} of {}", stack["stack"]);
            }
        }
        assert_eq!(holders.len(), stacks.len(), "{list}");
    }
    assert!(report.list("holders").iter().any(|holder| holder["origin"] == "backward"));
    report.assert_none("phases");
    Ok(())
}

fn earlier_memory_is_labelled(machine: Machine) -> Result<()> {
    let script =
        "alloc old 100M alloc gone 40M wait ready free gone alloc new 300M alloc brief 20M free brief
        report wait done";
    let mut job = machine.start_ready(&machine.tensors(script))?;
    let tracer = machine.attach(&["--stacks"], &job)?;
    job.advance_to("done")?;
    let report = tracer.interrupt()?;
    assert_holders_add_up(&report, &job.output().json_lines()[0]["devices"][0]["peak_allocated_bytes"]);
    for (list, new_mib, count) in [("holders", 320, 2), ("holders_at_end", 300, 1)] {
        let holders = report.list(list).iter().map(|it| json!([it["origin"], it["bytes"], it["count"]]));
        let expected = [json!(["python", new_mib * MIB, count]), json!(["before_attach", 100 * MIB, null])];
        assert_eq!(holders.collect::<Vec<_>>(), expected, "{list}");
    }
    Ok(())
}

/// There are more stacks than are kept, and more names than phases may have.
fn totals_stay_right_past_the_limits(machine: Machine) -> Result<()> {
    const SCATTERED: u64 = MAX_STACKS + 1000;
    let script = format!("deep 200 a 100M deep 20 b 60M scattered {SCATTERED} 1K report");
    let report = machine.launch(&["--stacks", "--phases"], &machine.tensors(&script))?.finish()?;
    let counters = &report.output.json_lines()[0]["devices"][0];
    assert_holders_add_up(&report, &counters["peak_allocated_bytes"]);
    let holders = report.list("holders");
    assert_eq!(counters["tensors"], total(holders, "count"));

    let outline = |it: &Value| json!([it["bytes"], it["stack"].as_array().map(Vec::len), it["stack_is_cut"]]);
    assert_eq!(outline(&holders[0]), json!([100 * MIB, MAX_FRAMES, true]));
    assert_eq!(holders[0]["stack"][0]["function"], "alloc");
    // Besides the 21 calls of `deep` there are `alloc`, `main` and the module.
    assert_eq!(outline(&holders[1]), json!([60 * MIB, 24, false]));
    for holder in holders[2..].iter().filter(|holder| holder["stack_is_cut"] == false) {
        assert_eq!(holder["count"], 1, "stacks that differ were merged: {holder}");
    }

    assert!(holders.iter().any(|holder| holder["origin"] == "cut"));
    assert!((report.list("phases").len() as u64) < SCATTERED);
    assert_eq!(total(report.list("phases"), "count"), SCATTERED);
    Ok(())
}
