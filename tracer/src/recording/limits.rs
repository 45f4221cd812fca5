//! Refuses events whose numbers no real run could give, which could overflow the ledger's sums or take it long.

use crate::model::{
    event::{Event, ProcessChange, Resident, What},
    torch::{DeviceCounters, TensorChange},
};

/// 256 TiB.
const MAX_BYTES: u64 = 1 << 48;
/// More than a century of uptime.
const MAX_NS: u64 = 1 << 62;
/// Processes, or their shares of devices, in one event.
pub const MAX_ITEMS: usize = 32_768;
/// In one event. A job's own list of them may repeat one up to half this often.
const MAX_DEVICES: usize = 4096;
/// In one stack, of which capture keeps a sixteenth.
const MAX_FRAMES: usize = 1024;

fn fit(sizes: impl IntoIterator<Item = u64>) -> bool {
    sizes.into_iter().all(|bytes| bytes <= MAX_BYTES)
}

fn counters_fit(counters: &DeviceCounters) -> bool {
    let DeviceCounters { allocated, reserved, .. } = counters;
    fit([allocated.bytes, allocated.peak_bytes, reserved.bytes, reserved.peak_bytes])
        && counters.ordinal < 256
}

fn totals_fit(change: &TensorChange) -> bool {
    fit([change.allocated_bytes, change.reserved_bytes]) && change.ordinal < 256
}

fn resident_fits(resident: &Resident) -> bool {
    fit([resident.bytes, resident.peak_bytes]) && resident.peak_at_ns < MAX_NS
}

pub fn is_plausible(event: &Event) -> bool {
    event.at_ns < MAX_NS
        && match &event.what {
            What::Began(run) => fit([run.resident_error_bytes]) && run.devices.len() <= MAX_DEVICES,
            What::Driver { devices, .. } => devices.len() <= MAX_DEVICES,
            What::Process { change: ProcessChange::VisibleDevices(_, uuids), .. } => {
                uuids.len() <= MAX_DEVICES
            }
            What::Stack { stack, .. } => stack.frames.len() <= MAX_FRAMES,
            What::ResidentHeldBack { bytes } => fit([*bytes]),
            What::Tensor { change, .. } => totals_fit(change) && fit([change.bytes.unsigned_abs()]),
            What::OutOfMemory { refusal, .. } => totals_fit(refusal),
            What::FreeBlocks { blocks, .. } => {
                counters_fit(&blocks.counters)
                    && fit([blocks.private_bytes])
                    && blocks.sizes.iter().all(|&(bytes, count)| fit([bytes, count << 16, count]))
            }
            What::Torch { readings, .. } => {
                readings.len() <= MAX_ITEMS / 256 * 32
                    && readings.iter().all(|reading| {
                        reading.devices.len() <= 256 && reading.devices.iter().all(counters_fit)
                    })
            }
            What::DeviceTotals { totals, .. } => {
                totals.len() <= MAX_DEVICES
                    && totals.iter().filter_map(|total| total.memory).all(|memory| {
                        fit([memory.total_bytes, memory.reserved_bytes, memory.used_bytes, memory.free_bytes])
                    })
            }
            What::Charges { charges, .. } | What::Neighbours { charges, .. } => {
                charges.len() < MAX_ITEMS && fit(charges.iter().filter_map(|charge| charge.bytes))
            }
            What::TreeResident(resident)
            | What::Process { change: ProcessChange::Resident(resident), .. } => resident_fits(resident),
            What::ResidentSweep(samples) => {
                samples.len() <= MAX_ITEMS
                    && samples.iter().all(|sample| fit([sample.bytes, sample.high_water_bytes]))
            }
            What::SharingSweep(samples) => {
                samples.len() <= MAX_ITEMS
                    && samples
                        .iter()
                        .all(|sample| fit([sample.rss_bytes, sample.pss_bytes, sample.uss_bytes]))
            }
            _ => true,
        }
}
