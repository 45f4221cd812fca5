//! Makes up runs for tests: events that pass the reader's limits, in any order, sensible or not.

use serde_json::{Value, from_value, json};

use crate::{
    fuzz::Dice,
    model::event::{Event, What},
};

pub const NAMES: [&str; 8] = [
    "",
    "step",
    "backward",
    "Optimizer.step#SGD.step",
    "GPU-a",
    "GPU-b",
    "/a/site-packages/é.py",
    "<b>\x1b|",
];

impl Dice {
    /// Few distinct values, so that events refer to each other, and now and then the largest.
    fn number(&mut self, count: u64, step: u64, max: u64) -> u64 {
        if self.is_rare() { self.pick(&[0, 1, max / 2 + 1, max]) } else { self.below(count) * step }
    }

    /// Replaces each `$kind` with a value, picks one of `["|", …]` and repeats `["*", …]`.
    fn fill(&mut self, shape: &Value, at_ns: u64) -> Value {
        match shape {
            Value::Object(fields) => {
                fields.iter().map(|(name, shape)| (name.clone(), self.fill(shape, at_ns))).collect()
            }
            Value::Array(items) if items[0] == "|" => {
                let choice = 1 + self.below(items.len() as u64 - 1);
                self.fill(&items[choice as usize], at_ns)
            }
            Value::Array(items) if items[0] == "*" => {
                (0..self.below(4)).map(|_| self.fill(&items[1], at_ns)).collect()
            }
            Value::Array(items) => items.iter().map(|shape| self.fill(shape, at_ns)).collect(),
            Value::String(kind) => match kind.as_str() {
                "$id" => self.number(2, 1, u32::MAX.into()).into(),
                "$ordinal" => self.number(2, 1, 255).into(),
                "$key" => self.number(4, 2 << 20, u64::MAX).into(),
                "$size" => self.number(6, 64 << 20, 1 << 48).into(),
                "$change" => (self.number(6, 64 << 20, 1 << 48) as i64 * self.pick(&[1, -1])).into(),
                "$time" => at_ns.abs_diff(self.number(3, 1 << 20, 1 << 61)).into(),
                "$name" => self.pick(&NAMES).into(),
                "$flag" => (self.below(2) == 0).into(),
                "$vendor" => self.pick(&["nvidia", "nvidia", "nvidia", "nvidia", "amd", "intel"]).into(),
                _ => shape.clone(),
            },
            _ => shape.clone(),
        }
    }

    pub fn run(&mut self, length: u64) -> Vec<Event> {
        static SHAPES: std::sync::LazyLock<Value> = std::sync::LazyLock::new(shapes);
        let opening = ["began", "source", "source", "source", "driver", "started", "started", "started"];
        let body = ["call", "call", "torch", "torch", "process", "reading", "range", "rare"];
        let mut kinds = opening.to_vec();
        kinds.extend((0..length).map(|_| self.pick(&body)));
        let mut now_ns = 1 << 30;
        let mut events = Vec::new();
        for kind in kinds {
            now_ns = (now_ns + self.number(4, 30_000_000, 1 << 55)).min(1 << 61);
            let what = from_value(self.fill(&SHAPES[kind], now_ns)).expect(kind);
            events.push(Event { at_ns: now_ns.saturating_sub(self.number(2, 1000, 1 << 40)), what });
        }
        events.extend(
            (self.below(4) > 0).then_some(Event { at_ns: now_ns, what: What::Ended { exit_code: Some(0) } }),
        );
        events
    }
}

fn call_shape() -> Value {
    let via =
        json!(["|", "thread", "thread", "host", {"ordinal": "$id"}, {"stream": "$key"}, {"handle": "$key"}]);
    let kind = json!(["|", "device", "device", "pooled", "array", "managed", "pinned"]);
    let (context, ordinal, both) =
        (json!({"context": "$key"}), json!({"ordinal": "$id"}), json!({"context": "$key", "ordinal": "$id"}));
    let allocate = json!({"allocate": {"kind": kind, "address": "$key", "bytes": "$key", "via": via}});
    let contexts = json!({"context": ["|", {"retain_primary": both}, {"release_primary": ordinal},
        {"reset_primary": ordinal}, {"create": both}, {"destroy": context}, {"set": context}, {"push": context},
        "pop", {"set_device": ordinal}, "reset_current", {"alias": {"handle": "$key", "via": via}},
        {"forget": {"handle": "$key"}}, "begin_capture", "end_capture"]});
    json!(["|", allocate, allocate, allocate, contexts, contexts, contexts, "initialise", "trim_pool",
        {"free": {"address": "$key"}}, {"register": {"address": "$key", "bytes": "$key"}},
        {"unregister": {"address": "$key"}}, {"create": {"handle": "$key", "bytes": "$key", "via": via}},
        {"map": {"address": "$key", "bytes": "$key", "handle": "$key"}},
        {"unmap": {"address": "$key", "bytes": "$key"}}, {"retain": {"address": "$key", "handle": "$key"}},
        {"release": {"handle": "$key"}}, {"keep_in_pool": {"pool": "$key", "threshold_bytes": "$key"}},
        {"name_pool": {"pool": "$key", "ordinal": "$id"}},
        {"identify": {"ordinal": "$id", "uuid": "$name"}}, {"locate": {"device": "$key", "bus_id": "$name"}},
        {"unmodelled": {"function": "$name"}},
        {"fail": {"function": "$name", "kind": kind, "bytes": "$key", "error_code": 2,
            "is_out_of_memory": "$flag", "via": via}}])
}

/// Every kind of event, as it is written in JSON.
fn shapes() -> Value {
    let caller = json!(["|", "native", {"python": "$id"}, {"python": "$id"}, "backward", "cut", "earlier"]);
    let tensor = json!({"ordinal": "$ordinal", "address": "$key", "bytes": "$change", "allocated_bytes": "$size",
        "reserved_bytes": "$size", "caller": caller});
    let counter = json!({"bytes": "$size", "peak_bytes": "$size"});
    let counters = json!({"ordinal": "$ordinal", "allocated": counter, "reserved": counter,
        "small_allocated_bytes": "$key", "small_reserved_bytes": "$key", "retries": "$key",
        "consistency": ["|", "settled", "settled", "busy", "torn"]});
    let resident = json!({"bytes": "$size", "peak_bytes": "$size", "peak_at_ns": "$time"});
    let program = json!({"name": "$name", "script": ["|", null, "$name"]});
    let began = json!({"began": {"root": ["|", null, "$id"], "devices": ["|", ["*", "$name"], ["0", "1", "GPU"]],
        "host": {"name": "$name", "kernel": "$name", "architecture": "$name", "cpus": "$id",
            "ram_total_bytes": "$key", "ram_used_bytes": "$key", "ram_free_bytes": "$key"},
        "began_unix_ns": "$key", "rank": ["|", null, "$id"], "is_attached": "$flag", "resident_error_bytes": "$size",
        "detail": {"stacks": "$flag", "phases": "$flag", "step_on": ["|", null, "step"]}}});
    let source = json!({"source": {"problem": ["|", null, null, null, "$name"],
        "source": ["|", "host_memory_probe", "allocator_probes", "allocator_probes", "nvml", "nvml", "amd_driver"]}});
    let driver = json!({"driver": {"vendor": "$vendor", "devices": ["*", {"key": "$id", "uuid": "$name",
        "index": ["|", null, "$id"], "name": "$name", "bus_id": "$name", "shares_host_memory": "$flag",
        "is_partitioned": "$flag"}]}});
    let started = json!({"process": {"pid": "$id", "change": {"started": {"parent": "$id", "name": "$name",
        "host_pid": ["|", null, "$id"]}}}});
    let followed =
        json!({"followed": {"sees_resets": "$flag", "sees_errors": "$flag", "was_running": "$flag"}});
    let change = json!(["|", {"executed": program}, {"described": program}, "finalising", "killed_for_memory",
        {"memory_limit": {"bytes": "$key"}}, {"unsupported": {"reason": "$name"}}, {"thread_exited": "$id"},
        {"resident": resident}, {"probed_late": ["$vendor", ["|", "attached", "loaded_driver", "loaded_runtime"]]},
        {"probe_failed": {"vendor": "$vendor", "reason": "$name"}}, {"visible_devices": ["$vendor", ["*", "$name"]]},
        {"torch": ["$vendor", followed]}, {"torch": ["$vendor", ["|", "pooled", {"unreadable": {"reason": "$name"}}]]},
        {"versions": {"python": "$name", "torch": "$name"}}]);
    let torch = json!(["|", {"tensor": {"pid": "$id", "change": tensor}}, {"tensor": {"pid": "$id", "change": tensor}},
        {"torch": {"began_ns": "$time", "readings": ["*", {"pid": "$id", "is_whole": "$flag",
            "occasion": ["|", "poll", "poll", "poll", "probe", "probe", "likely_end", "end"], "devices": ["*", counters]}]}},
        ["|", {"out_of_memory": {"pid": "$id", "thread": "$id", "refusal": tensor}},
            {"free_blocks": {"pid": "$id", "blocks": {"counters": counters, "sizes": ["*", ["$size", "$id"]],
                "private_bytes": "$size"}}}]]);
    let charges = json!(["*", {"device": "$id", "pid": "$id", "name": "$name", "bytes": ["|", null, "$size", "$size"]}]);
    let reading = json!(["|", {"tree_resident": resident},
        {"device_totals": {"vendor": "$vendor", "totals": ["*", {"device": "$id", "utilisation_percent": "$id",
            "memory": {"total_bytes": "$size", "reserved_bytes": "$size", "used_bytes": "$size", "free_bytes": "$size"}}]}},
        {"charges": {"vendor": "$vendor", "began_ns": "$time", "charges": charges}},
        {"resident_sweep": ["*", {"pid": "$id", "bytes": "$size", "high_water_bytes": "$size"}]},
        {"sharing_sweep": ["*", {"pid": "$id", "rss_bytes": "$size", "pss_bytes": "$size", "uss_bytes": "$size",
            "is_forked_worker": "$flag"}]}]);
    let stack = json!({"stack": {"id": "$id", "stack": {"is_cut": "$flag",
        "frames": ["*", {"function": "$name", "file": "$name", "line": ["|", null, "$id"]}]}}});
    let rare = json!(["|", stack, stack, stack, source, driver, started, {"unwound": {"sample": "$id", "stack": "$id"}},
        ["|", began, {"lost": {"total": "$key"}}, {"sharing_sweep_skipped": {"reason": "$name"}},
            {"process": {"pid": "$id", "change": "exited"}}, {"resident_held_back": {"bytes": "$size"}},
            {"charges_missing": {"vendor": "$vendor", "reason": "$name"}},
            {"neighbours": {"vendor": "$vendor", "charges": charges}},
            {"device_fault": {"vendor": "$vendor", "device": "$id", "fault": ["|", "memory", "utilisation"],
                "reason": "$name"}},
            {"cgroup": {"path": "$name", "peak_bytes": "$key", "limit_bytes": "$key", "page_cache_bytes": "$key"}}]]);
    json!({"began": began, "source": source, "driver": driver, "started": started, "torch": torch,
        "reading": reading, "rare": rare, "process": {"process": {"pid": "$id", "change": change}},
        "range": {"range": {"pid": "$id", "thread": 0, "name": ["|", null, null, "step", "$name"],
            "kind": ["|", "nvtx", "nvtx", "nvtx", "record_function", "backward"]}},
        "call": {"call": {"pid": "$id", "thread": "$id", "vendor": "$vendor", "entered_ns": "$time",
            "origin": {"caller": caller, "native": ["|", null, "$id"]}, "call": call_shape()}}})
}
