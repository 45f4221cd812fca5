//! Findings about memory that keeps growing.

use std::time::Duration;

use super::{device_name, finding, size};
use crate::{
    ledger::{devices::Totals, steps::Steps},
    model::{figure::Metric, units::seconds},
    report::{
        frames::{describe_frame, own_frame},
        schema::{Device, Finding, FindingKind, Holder, Report},
    },
};

/// After the first quarter, which is warm-up, each of this many stretches must be above the last.
const STRETCHES: usize = 6;
/// Loading a model rises steadily too, so a shorter rise proves nothing.
const MIN_DEVICE_SECONDS: f64 = 2.0;
const MIN_HOST_SECONDS: f64 = 30.0;
const MIN_DEVICE_BYTES: u64 = 4 << 20;
const MIN_HOST_BYTES: u64 = 64 << 20;

struct Growth {
    from_bytes: u64,
    to_bytes: u64,
    /// In the series' own intervals.
    intervals: f64,
}

impl Growth {
    /// Zeros are intervals with no reading.
    fn of(series: &[u64]) -> Option<Self> {
        let first = series.iter().position(|&bytes| bytes > 0)?;
        let series = &series[first..=series.iter().rposition(|&bytes| bytes > 0)?];
        let length = (series.len() - series.len() / 4) / STRETCHES;
        let recent = series.get(series.len() - length * STRETCHES..).filter(|_| length > 0)?;
        let highs: Vec<u64> =
            recent.chunks(length).filter_map(|stretch| stretch.iter().max().copied()).collect();
        let (from_bytes, to_bytes) = (highs[0], highs[STRETCHES - 1]);
        let mean_rise = to_bytes.checked_sub(from_bytes)? / (STRETCHES as u64 - 1);
        // The last stretch may be cut short by the job's end.
        let is_steady = highs[..STRETCHES - 1].windows(2).all(|pair| pair[1] > pair[0] + mean_rise / 4)
            && to_bytes >= highs[STRETCHES - 2];
        (is_steady && from_bytes > 0).then_some(Self {
            from_bytes,
            to_bytes,
            intervals: (length * (STRETCHES - 1)) as f64,
        })
    }

    fn bytes(&self) -> u64 {
        self.to_bytes - self.from_bytes
    }

    /// Only if it lasted and amounted to enough. Returns the rise in bytes a second.
    fn rate(&self, interval_seconds: f64, min_seconds: f64, min_bytes: u64) -> Option<f64> {
        let seconds = self.intervals * interval_seconds;
        (seconds >= min_seconds && self.bytes() >= min_bytes.max(self.from_bytes / 100))
            .then(|| self.bytes() as f64 / seconds)
    }
}

pub fn on_device(report: &Report, totals: &Totals, steps: &Steps) -> Option<Finding> {
    let fullest = report.devices.iter().max_by_key(|device| device.peak[&Metric::GpuProcess].bytes);
    let text = by_step(report, steps, fullest).or_else(|| by_allocator(report, totals)).or_else(|| {
        let series =
            report.timeline.bytes.get(&Metric::GpuAllocations).filter(|_| report.fragmentation.is_empty())?;
        let growth = Growth::of(series)?;
        let rate = growth.rate(report.timeline.interval_seconds, MIN_DEVICE_SECONDS, MIN_DEVICE_BYTES)?;
        Some(over_time(
            "GPU allocations",
            &growth,
            rate,
            fullest.and_then(|device| room_bytes(device, Metric::GpuAllocations)),
        ))
    })?;
    // A leak's tensors are many, and were made over most of the time that it lasted.
    let span_seconds = |holder: &&Holder| holder.newest_seconds - holder.since_seconds;
    let many = || report.holders.iter().filter(|holder| holder.count >= Some(4));
    let longest_seconds = many().map(|holder| span_seconds(&holder)).fold(0.0, f64::max);
    let suspect =
        many().find(|holder| span_seconds(holder) >= longest_seconds * 0.75 && longest_seconds > 0.0);
    let next_step = match suspect
        .and_then(|holder| Some((holder, own_frame(&holder.stack).or(holder.native_stack.get(1))?)))
    {
        Some((holder, frame)) => format!(
            "Look at what keeps the memory from {}, which held {} in {} pieces at the peak.",
            describe_frame(frame),
            size(holder.bytes),
            holder.count.unwrap_or(0)
        ),
        None if report.holders.is_empty() => {
            "Run with --stacks to see which line takes the memory that is kept.".to_owned()
        }
        None => "Look at the holders for one whose count grows with the steps.".to_owned(),
    };
    finding(FindingKind::Growth, text, next_step)
}

fn by_step(report: &Report, steps: &Steps, device: Option<&Device>) -> Option<String> {
    let (floor, summary) = (steps.floor.as_ref()?, report.step_summary.as_ref()?);
    let growth = Growth::of(&floor.maxima)?;
    let step_count = growth.intervals * (floor.bucket_ns / Steps::FLOOR_NS_A_STEP) as f64;
    let step_bytes = (growth.bytes() as f64 / step_count).round().max(1.0) as u64;
    let room = device.and_then(|device| room_bytes(device, summary.metric));
    let end = room.map_or(String::new(), |bytes| match bytes / step_bytes {
        0 | 1 => "; at that rate the device is full within two steps".to_owned(),
        steps => format!("; at that rate the device is full in about {steps} more steps"),
    });
    Some(format!(
        "What is held between steps keeps growing, by {} a step, to {}{end}.",
        size(step_bytes),
        size(growth.to_bytes)
    ))
}

fn by_allocator(report: &Report, totals: &Totals) -> Option<String> {
    totals.allocators.iter().find_map(|allocator| {
        let trend = allocator.history.trend.as_ref()?;
        let growth = Growth::of(&trend.maxima)?;
        let rate = growth.rate(seconds(trend.bucket_ns), MIN_DEVICE_SECONDS, MIN_DEVICE_BYTES)?;
        let uuid = totals.devices[allocator.device].uuid.as_deref();
        let room = report.device(uuid).and_then(|device| room_bytes(device, Metric::TorchAllocated));
        Some(over_time(&format!("Tensors on {}", device_name(report, uuid)), &growth, rate, room))
    })
}

pub fn on_host(report: &Report) -> Option<Finding> {
    let growth = Growth::of(report.timeline.bytes.get(&report.tree.host_metric())?)?;
    let rate = growth.rate(report.timeline.interval_seconds, MIN_HOST_SECONDS, MIN_HOST_BYTES)?;
    let room_bytes = report
        .host
        .memory_limit_bytes
        .or(report.host.ram_total_bytes)
        .map(|bytes| bytes.saturating_sub(growth.to_bytes));
    let next_step = "Look for lists, caches or logs that gain an entry each step; the table of processes shows which one is largest.";
    finding(FindingKind::Growth, over_time("The job's host pages", &growth, rate, room_bytes), next_step)
}

/// What the device had left at its fullest, counting PyTorch's cache as room for tensors.
fn room_bytes(device: &Device, metric: Metric) -> Option<u64> {
    let peak = |metric| device.peak[&metric].bytes;
    let free_bytes = device.usable_bytes()?.saturating_sub(peak(Metric::GpuDevice)?);
    let cache_bytes = peak(Metric::TorchReserved)
        .zip(peak(metric))
        .map_or(0, |(reserved, used)| reserved.saturating_sub(used));
    Some(free_bytes + cache_bytes)
}

fn over_time(subject: &str, growth: &Growth, bytes_a_second: f64, room_bytes: Option<u64>) -> String {
    let end = room_bytes.map_or(String::new(), |room_bytes| {
        let left_seconds = (room_bytes as f64 / bytes_a_second) as u64;
        let rounding = [86_400, 3600, 60].into_iter().find(|unit| left_seconds >= 5 * unit).unwrap_or(1);
        format!(
            "; at that rate memory runs out in about {}",
            humantime::format_duration(Duration::from_secs(left_seconds / rounding * rounding))
        )
    });
    let rate = size((bytes_a_second * 60.0) as u64);
    format!(
        "{subject} keep growing, by {rate} a minute, from {} to {}{end}.",
        size(growth.from_bytes),
        size(growth.to_bytes)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rise_is_growth_and_a_ramp_a_jump_or_a_sawtooth_is_not() {
        let series = |level: fn(u64) -> u64| (0..48).map(level).collect::<Vec<_>>();
        let growth = Growth::of(&series(|at| 1000 + 10 * at)).unwrap();
        assert_eq!(growth.bytes() as f64 / growth.intervals, 10.0);
        assert!(Growth::of(&series(|at| 1000 + 10 * at.min(20))).is_none());
        assert!(Growth::of(&series(|at| if at < 30 { 1000 } else { 2000 })).is_none());
        assert!(Growth::of(&series(|at| 1000 + 10 * (at % 5))).is_none());
        assert!(Growth::of(&[1, 2, 3]).is_none());
    }
}
