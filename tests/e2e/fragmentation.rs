//! The pools and free blocks of PyTorch's cache equal those of its own statistics and snapshot.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use serde_json::Value;
use testbed::{Gpu, Torch};

use crate::harness::{MODES, Machine, POLLS_MS, torch_trials};

/// Leaves holes in both pools, two of them alike.
const HOLES: &str = "alloc whole 900M free whole
    alloc a 100M alloc b 30M alloc c 100M alloc d 50000001 alloc e 7M alloc f 20M
    alloc g 1000 alloc h 70K alloc i 300K alloc j 512 free a free c free e free g free i";

pub fn trials() -> Vec<Trial> {
    let versions = Torch::versions();
    let mut trials = torch_trials![&versions, &MODES; free_blocks_equal_the_snapshot];
    let with_pools: Vec<_> = versions.into_iter().filter(|version| has_private_pools(version)).collect();
    trials.extend(torch_trials![&with_pools, &MODES[..1]; a_private_pool_is_set_apart]);
    trials
}

fn has_private_pools(version: &str) -> bool {
    version.split('.').map_while(|part| part.parse::<u32>().ok()).ge([2, 6])
}

/// Compares with what the workload's `blocks` printed.
#[track_caller]
pub fn assert_free_blocks(blocks: &Value, truth: &Value) {
    for field in ["sizes", "private_pool_bytes"] {
        assert_eq!(blocks[field], truth[field], "{field} of {blocks}");
    }
    for counter in ["allocated_bytes", "reserved_bytes"] {
        assert_eq!(blocks[counter], truth["devices"][0][counter], "{counter}");
    }
    assert_eq!(blocks["largest_bytes"], truth["sizes"][0]["bytes"]);
    assert_eq!(blocks["quality"], "sampled");
}

fn free_blocks_equal_the_snapshot(machine: Machine) -> Result<()> {
    // Device 0 ends at its fullest, and device 1 well below.
    let script = format!(
        "device 1 {HOLES} alloc extra 2G blocks sleep {POLLS_MS} free extra empty-cache blocks
        device 0 alloc k 3M alloc l 5K blocks sleep {POLLS_MS} exit"
    );
    let report = machine.trace(&machine.tensors(&script))?;
    let truths = report.output.json_lines();
    let is_expandable = !machine.gpu.env()[std::ffi::OsStr::new("PYTORCH_CUDA_ALLOC_CONF")].is_empty();
    for (index, fullest, last) in [(1, &truths[0], &truths[1]), (0, &truths[2], &truths[2])] {
        let cache = report.list("fragmentation").iter().find(|it| it["device"] == Gpu::uuid(index));
        let cache = cache.with_context(|| format!("no cache on device {index}: {}", report.json))?;
        assert_free_blocks(&cache["free_blocks"], fullest);
        assert_free_blocks(&cache["last_free_blocks"], last);
        for pool in ["", "small_", "large_"] {
            for counter in ["allocated", "reserved"].map(|kind| format!("{pool}{kind}_bytes")) {
                assert_eq!(cache["at_peak"][&counter], fullest["devices"][0][&counter], "{counter}");
            }
        }
        assert_eq!(cache["expandable_segments"], is_expandable);
        assert_eq!(cache["retries"], 0);
    }
    for (metric, counter) in [("torch_allocated", "allocated_bytes"), ("torch_reserved", "reserved_bytes")] {
        let levels = report.json["timeline"]["bytes"][metric].as_array().context("no timeline")?;
        assert!(levels.contains(&truths[0]["devices"][0][counter]), "{metric} over time: {levels:?}");
    }
    Ok(())
}

fn a_private_pool_is_set_apart(machine: Machine) -> Result<()> {
    let script = format!("{HOLES} in-pool p 64M in-pool q 3M in-pool r 1K free p blocks wait ready exit");
    let mut job = machine.start_ready(&machine.tensors(&script))?;
    let report = machine.attach(&["--duration", "300ms"], &job)?.finish()?;
    let truth = &job.output().json_lines()[0];
    assert_ne!(truth["private_pool_bytes"], 0);
    assert_free_blocks(&report.only("fragmentation")["last_free_blocks"], truth);
    Ok(())
}
