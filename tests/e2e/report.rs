//! Reads a JSON report as a user's script would, and compares its figures with expected values.

use std::fmt::Display;

use anyhow::{Context, Result};
use serde_json::Value;
use testbed::{Gpu, MIB, Output};

/// The sum of one field over a list's entries.
pub fn total<'a>(entries: impl IntoIterator<Item = &'a Value>, field: &str) -> u64 {
    entries.into_iter().filter_map(|entry| entry[field].as_u64()).sum()
}

#[track_caller]
pub fn assert_mentions(text: impl Display, phrases: &[&str]) {
    let text = text.to_string();
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

pub struct Report {
    pub json: Value,
    /// What gputrace and a launched job printed.
    pub output: Output,
}

impl Report {
    pub fn parse(json: &str, output: Output) -> Result<Self> {
        let json = serde_json::from_str(json).with_context(|| format!("not JSON: {json}"))?;
        Ok(Self { json, output })
    }

    #[track_caller]
    pub fn list(&self, name: &str) -> &[Value] {
        self.json[name].as_array().expect(name)
    }

    /// The entry of a list that must have exactly one.
    #[track_caller]
    pub fn only(&self, name: &str) -> &Value {
        let [entry] = self.list(name) else {
            panic!("expected one of {name}, not {}\n{}", self.json[name], self.output);
        };
        entry
    }

    /// Checks that there is one finding, whose text and next step between them say all these things.
    #[track_caller]
    pub fn assert_finding(&self, kind: &str, phrases: &[&str]) {
        let finding = self.only("findings");
        assert_eq!(finding["kind"], kind, "{finding}");
        for phrase in phrases {
            assert!(finding.to_string().contains(phrase), "no {phrase:?} in {finding}");
        }
    }

    #[track_caller]
    pub fn assert_none(&self, name: &str) {
        assert!(self.list(name).is_empty(), "expected no {name}, not {}", self.json[name]);
    }

    #[track_caller]
    pub fn phase(&self, name: &str) -> Scope<'_> {
        let phase = self.list("phases").iter().find(|it| it["name"] == name);
        self.scope(format!("phase {name}"), phase)
    }

    pub fn tree(&self) -> Scope<'_> {
        self.scope("the tree".into(), Some(&self.json["tree"]))
    }

    /// The simulated device with that NVML index.
    #[track_caller]
    pub fn device(&self, index: usize) -> Scope<'_> {
        let uuid = Gpu::uuid(index);
        let device = self.list("devices").iter().find(|it| it["uuid"] == uuid);
        self.scope(format!("device {index}"), device)
    }

    #[track_caller]
    pub fn process(&self, pid: u64) -> Scope<'_> {
        let process = self.list("processes").iter().find(|it| it["pid"] == pid);
        self.scope(format!("process {pid}"), process)
    }

    #[track_caller]
    pub fn scope<'a>(&'a self, name: String, json: Option<&'a Value>) -> Scope<'a> {
        let Some(json) = json else {
            panic!("{name} is not in the report: {}", self.json);
        };
        Scope { name, json, output: &self.output }
    }
}

/// The tree, a device, a process or a phase.
pub struct Scope<'a> {
    name: String,
    pub json: &'a Value,
    output: &'a Output,
}

impl Scope<'_> {
    #[track_caller]
    pub fn peak(&self, metric: &str) -> Figure {
        let json = self.json["peak"][metric].clone();
        let description = format!("peak {metric} of {} is {json}\n{}", self.name, self.output);
        Figure { json, description }
    }

    #[track_caller]
    pub fn assert_last(&self, metric: &str, bytes: u64) {
        let name = &self.name;
        assert_eq!(self.json["last"][metric], bytes, "last {metric} of {name}");
    }

    /// Tensors, cache, other libraries, and context and the rest, which must add up to the total.
    #[track_caller]
    pub fn make_up_bytes(&self) -> [Option<u64>; 4] {
        let make_up = &self.json["make_up"];
        let parts = ["tensors", "cache", "other_libraries", "context_and_rest"]
            .map(|part| make_up[format!("{part}_bytes")].as_u64());
        let sum_bytes: u64 = parts.iter().flatten().sum();
        assert_eq!(make_up["total_bytes"], sum_bytes, "{make_up}");
        parts
    }
}

pub struct Figure {
    pub json: Value,
    description: String,
}

impl Figure {
    pub fn bytes(&self) -> Option<u64> {
        self.json["bytes"].as_u64()
    }

    #[track_caller]
    fn check(&self, holds: bool, expected: String) -> &Self {
        assert!(holds, "expected {expected}, but {}", self.description);
        self
    }

    #[track_caller]
    pub fn assert_bytes(&self, bytes: u64) -> &Self {
        self.assert_near(bytes, 0)
    }

    #[track_caller]
    pub fn assert_near(&self, bytes: u64, margin_bytes: u64) -> &Self {
        let holds = self.bytes().is_some_and(|it| it.abs_diff(bytes) <= margin_bytes);
        let mib = bytes / MIB;
        self.check(holds, format!("{bytes} ± {margin_bytes} bytes ({mib} MiB)"))
    }

    #[track_caller]
    pub fn assert_quality(&self, quality: &str) -> &Self {
        self.check(self.json["quality"] == quality, quality.into())
    }

    #[track_caller]
    pub fn assert_exact(&self, bytes: u64) -> &Self {
        self.assert_bytes(bytes).assert_quality("exact")
    }

    /// Either the right value, or an admission that something is missing.
    #[track_caller]
    pub fn assert_right_or_partial(&self, bytes: u64) {
        let admitted = self.json["quality"] == "partial" && self.bytes() <= Some(bytes);
        let holds = self.bytes() == Some(bytes) || admitted;
        self.check(holds, format!("{bytes} bytes, or fewer and partial"));
    }

    /// Zero, or no value.
    #[track_caller]
    pub fn assert_nothing(&self) {
        self.check(self.bytes().unwrap_or(0) == 0, "nothing".into());
    }

    /// No value, and a reason.
    #[track_caller]
    pub fn assert_unavailable(&self) {
        let explained = self.json["reason"].as_str().is_some_and(|it| !it.is_empty());
        self.assert_quality("unavailable")
            .check(self.json["bytes"].is_null(), "no value".into())
            .check(explained, "a reason".into());
    }
}
