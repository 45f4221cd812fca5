//! `gputrace estimate` agrees with arithmetic, from flags, a model's folder and a recording.

use std::fs::{self, File};

use anyhow::Result;
use libtest_mimic::Trial;
use serde_json::{Value, json};
use testbed::{GIB, Gpu, MIB};

use crate::harness::{Machine, Need, POLLS_MS, trials};
use crate::verbs::assert_says;

/// Each token takes 2 × 8 × 128 × 32 × 2 bytes, so 8,192 of them take a GiB.
const FLAGS: &str = "--layers 32 --kv-heads 8 --head-size 128 --context 8192";

/// The same shape, with more attention heads than KV heads.
const CONFIG: &str = r#"{
  "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096,
  "max_position_embeddings": 16384, "torch_dtype": "bfloat16", "quantization_config": {"bits": 4}
}"#;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[];
        flags_give_the_verdict_and_the_largest_load,
        a_folder_gives_the_shape_and_one_copy_of_the_weights,
        a_sliding_window_caps_the_cache,
    ];
    trials.extend(trials![&[Need::NoRealGpu]; the_memory_is_the_devices_own]);
    trials.extend(trials![&[Need::Root]; activations_scale_from_a_recording]);
    trials
}

fn estimate(machine: &Machine, words: &str, exit_code: i32) -> Result<Value> {
    let output = machine.verb(&format!("estimate --format json {words}"), exit_code)?;
    Ok(serde_json::from_str(&output.stdout.join("\n"))?)
}

#[track_caller]
fn assert_gib(estimate: &Value, expected_gib: [f64; 3]) {
    let found = ["weights_bytes", "activations_bytes", "kv_cache_bytes"].map(|name| estimate[name].as_f64());
    assert_eq!(found, expected_gib.map(|gib| Some(gib * GIB as f64)), "{estimate:#}");
}

fn flags_give_the_verdict_and_the_largest_load() -> Result<()> {
    let machine = Machine::new()?;
    let with = |more: &str| format!("{FLAGS} --weights 16G --memory 24G {more}");
    let full = estimate(&machine, &with("--batch 6"), 0)?;
    assert_gib(&full, [16.0, 2.0, 6.0]);
    assert_eq!(
        json!([full["fits"], full["largest_batch"], full["largest_context_tokens"]]),
        json!([true, 6, 8192])
    );
    assert_gib(&estimate(&machine, &with("--batch 2 --beams 3 --double-cache"), 123)?, [16.0, 2.0, 12.0]);
    assert_gib(&estimate(&machine, &with("--tensor-parallel 4 --cache-type fp8"), 0)?, [4.0, 2.0, 0.125]);
    assert_gib(&estimate(&machine, &with("--tensor-parallel 16 --activations 1G"), 0)?, [1.0, 1.0, 0.125]);

    let text = machine.verb(&format!("estimate {}", with("--batch 12 --paged")), 123)?;
    assert_says(&text, &["does not fit", "6.00 GiB too much", "4096 tokens at this batch", "worst case"]);
    assert_says(&machine.verb(&format!("estimate {}", with("--tensor-parallel 3")), 125)?, &["evenly"]);
    assert_says(&machine.verb("estimate --layers 2", 125)?, &["--weights"]);
    Ok(())
}

fn a_folder_gives_the_shape_and_one_copy_of_the_weights() -> Result<()> {
    let machine = Machine::new()?;
    let utf16 = format!("\u{feff}{CONFIG}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let marked = format!("\u{feff}{}", CONFIG.replace('\n', "\r\n")).into_bytes();
    fs::write(machine.path("config.json"), CONFIG)?;
    assert_says(&machine.verb("estimate . --memory 24G", 125)?, &["--weights"]);

    fs::write(
        machine.path("model.safetensors.index.json"),
        json!({"metadata": {"total_size": 5 * GIB}}).to_string(),
    )?;
    assert_gib(&estimate(&machine, "config.json --memory 24G", 0)?, [5.0, 2.0, 2.0]);

    for name in ["blob", "model-00001-of-00002.safetensors", "pytorch_model.bin"] {
        File::create(machine.path(name))?.set_len(2 * GIB)?;
    }
    std::os::unix::fs::symlink("blob", machine.path("model-00002-of-00002.safetensors"))?;
    for saved in [utf16, marked] {
        fs::write(machine.path("config.json"), saved)?;
        let found = estimate(&machine, ". --memory 24G", 0)?;
        assert_gib(&found, [4.0, 2.0, 2.0]);
        assert_eq!(found["largest_context_tokens"], 16384);
    }

    fs::write(machine.path("config.json"), CONFIG.replace("4}", "4},"))?;
    assert_says(&machine.verb("estimate . --memory 24G", 125)?, &["config.json", "trailing comma at line 4"]);
    Ok(())
}

fn a_sliding_window_caps_the_cache() -> Result<()> {
    let machine = Machine::new()?;
    let config = CONFIG.replacen('{', r#"{"sliding_window": 4096, "sliding_window_pattern": 2,"#, 1);
    fs::write(machine.path("config.json"), config)?;
    assert_gib(&estimate(&machine, ". --weights 1G --memory 8G", 0)?, [1.0, 2.0, 1.25]);
    assert_gib(&estimate(&machine, ". --weights 1G --memory 8G --no-window", 0)?, [1.0, 2.0, 2.0]);
    Ok(())
}

fn the_memory_is_the_devices_own() -> Result<()> {
    let (machine, words) = (Machine::new()?, format!("{FLAGS} --weights 1G"));
    assert_eq!(estimate(&machine, &words, 0)?["memory_bytes"], Gpu::CAPACITY_BYTES - Gpu::RESERVED_BYTES);
    let unknown = estimate(&machine.with("LD_LIBRARY_PATH", ""), &words, 123)?;
    assert!(unknown["fits"].is_null() && unknown["notes"].to_string().contains("--memory"), "{unknown}");
    Ok(())
}

fn activations_scale_from_a_recording() -> Result<()> {
    let machine = Machine::new()?;
    let script = format!("device 0 alloc weights 2G alloc cache 1G alloc work 512M sleep {POLLS_MS}");
    machine.trace_with("-o run.gputrace", &machine.script(&script))?;
    let words = format!("{FLAGS} --weights 2G --memory 16G --recording run.gputrace --batch 4");
    let found = estimate(&machine, &format!("{words} --recorded-batch 1"), 0)?;
    assert_eq!(found["activations_bytes"], 4 * 512 * MIB + Gpu::CONTEXT_BYTES);
    // Each sequence takes 1.5 GiB of the 14 GiB, less the context, that the weights leave.
    assert_eq!(found["largest_batch"], 9);
    assert_says(&machine.verb(&format!("estimate {words}"), 125)?, &["less than", "--recorded-batch"]);
    Ok(())
}
