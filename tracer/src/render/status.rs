//! The lines that show a job's memory while it runs.

use crate::{
    ledger::{Ledger, steps::Step},
    model::{
        figure::Metric,
        host::Vendor,
        units::{Unit, seconds},
    },
};

pub fn line(ledger: &Ledger, unit: Unit) -> String {
    let gauges = &ledger.totals.tree.gauges;
    let gpu = if Vendor::ALL.iter().any(|vendor| ledger.is_active(vendor.source())) {
        Metric::GpuProcess
    } else {
        Metric::GpuAllocations
    };
    let mut parts = vec![format!("{:.0} s", seconds(ledger.now_ns.saturating_sub(ledger.began_ns)))];
    for (label, metric) in [("GPU", gpu), ("host", Metric::HostRss), ("tensors", Metric::TorchAllocated)] {
        let gauge = &gauges[metric];
        let now = unit.format(gauge.bytes.unwrap_or(0));
        match metric {
            _ if gauge.peak_bytes() == 0 => {}
            // Its true peak is PyTorch's own, which is settled only in the report.
            Metric::TorchAllocated => parts.push(format!("{label} {now}")),
            _ => parts.push(format!("{label} {now} (peak {})", unit.format(gauge.peak_bytes()))),
        }
    }
    parts.join(" | ")
}

pub fn step_line(step: &Step, unit: Unit) -> String {
    let milliseconds = seconds(step.ended_ns.saturating_sub(step.began_ns)) * 1000.0;
    let tensors = step.tensors.map_or(String::new(), |count| format!(", {count} live tensors"));
    let record = if step.is_new_peak { ", a new peak" } else { "" };
    format!(
        "step {}: {milliseconds:.1} ms, peak {}{tensors}{record}",
        step.index,
        unit.format(step.peak_bytes())
    )
}
