//! The one line that shows a running job's memory while gputrace is attached.

use crate::{
    ledger::Ledger,
    model::{
        figure::Metric,
        host::Source,
        units::{Unit, seconds},
    },
};

pub fn line(ledger: &Ledger, unit: Unit) -> String {
    let gauges = &ledger.totals.tree.gauges;
    let gpu = if ledger.is_active(Source::Nvml) { Metric::GpuProcess } else { Metric::GpuAllocations };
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
