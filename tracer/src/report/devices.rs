//! Describes each device, and what the peak on it or on all of them was made of.

use super::{
    figures::{Figures, Subject},
    schema::{Device, MakeUp, Utilisation},
};
use crate::{
    ledger::{
        devices::{DeviceAccount, Totals, UNKNOWN_DEVICE},
        gauge::Doubt,
        scope::Scope,
    },
    model::figure::{Metric, Quality},
};

/// A job may have used a device only between two polls, and then only the device's own gauge has it.
pub fn bound_tree(totals: &mut Totals) {
    let tree = &mut totals.tree.gauges[Metric::GpuDevice];
    for device in totals.devices.iter().filter(|device| device.scope.was_used()) {
        let card = &device.scope.gauges[Metric::GpuDevice];
        card.doubt.iter().for_each(|doubt| doubt.offer_to(&mut tree.doubt));
        tree.bytes = tree.bytes.or(card.bytes);
        card.peak.into_iter().for_each(|peak| tree.saw(peak));
    }
}

pub fn describe(totals: &Totals, figures: &Figures<'_>) -> Vec<Device> {
    let is_shown = |(id, device): &(usize, &DeviceAccount)| match *id {
        UNKNOWN_DEVICE => totals.has_unplaced_memory,
        _ => !device.is_excluded && (device.listing.is_some() || device.scope.was_used()),
    };
    let mut devices: Vec<_> = totals
        .devices
        .iter()
        .enumerate()
        .filter(is_shown)
        .map(|(_, device)| {
            let (peak, last) = figures.of(Subject::Device, &device.scope.gauges);
            let (samples, listed) = (device.utilisation, device.listing.as_ref().map(|(_, listed)| listed));
            Device {
                uuid: device.uuid.clone(),
                host: None,
                index: listed.and_then(|listed| listed.index),
                vendor: device.listing.as_ref().map(|(vendor, _)| *vendor),
                shares_host_memory: listed.is_some_and(|listed| listed.shares_host_memory),
                name: listed.and_then(|listed| listed.name.clone()),
                total_bytes: device.memory.map(|memory| memory.total_bytes),
                reserved_bytes: device.memory.map(|memory| memory.reserved_bytes).filter(|&bytes| bytes > 0),
                used_bytes: device.memory.map(|memory| memory.used_bytes),
                free_bytes: device.memory.map(|memory| memory.free_bytes),
                utilisation: (samples.samples > 0).then(|| Utilisation {
                    mean_percent: samples.sum_percent as f64 / samples.samples as f64,
                    max_percent: samples.max_percent,
                }),
                peak,
                last,
                make_up: make_up(&device.scope, figures),
            }
        })
        .collect();
    devices.sort_by_key(|device| {
        (device.uuid.is_none(), device.vendor.is_none(), device.vendor, device.index.is_none(), device.index)
    });
    devices
}

pub fn make_up(scope: &Scope, figures: &Figures<'_>) -> Option<MakeUp> {
    let snapshot = scope.make_up.filter(|snapshot| snapshot.total_bytes() > 0)?;
    let others_bytes =
        snapshot.footprint_bytes - snapshot.torch.map_or(0, |(_, reserved_bytes)| reserved_bytes);
    let is_partial = |metric: Metric| scope.gauges[metric].doubt.as_ref().is_some_and(Doubt::is_partial);
    let is_doubted = is_partial(Metric::GpuAllocations) || is_partial(Metric::GpuProcess);
    // Without the driver's figure there is no next part to merge into.
    let is_apart =
        (snapshot.is_footprint_whole && !is_partial(Metric::GpuAllocations)) || snapshot.rest_bytes.is_none();
    let is_missing_part =
        figures.0.lost_events > 0 || snapshot.rest_bytes.is_none() || (is_doubted && is_apart);
    Some(MakeUp {
        at_seconds: figures.seconds(snapshot.at_ns),
        quality: if is_missing_part { Quality::Partial } else { Quality::Sampled },
        total_bytes: snapshot.total_bytes(),
        tensors_bytes: snapshot.torch.map(|(tensors_bytes, _)| tensors_bytes),
        cache_bytes: snapshot.torch.map(|(tensors_bytes, reserved_bytes)| reserved_bytes - tensors_bytes),
        other_libraries_bytes: Some(others_bytes)
            .filter(|&bytes| is_apart && (snapshot.is_footprint_whole || bytes > 0)),
        context_and_rest_bytes: snapshot
            .rest_bytes
            .map(|rest_bytes| rest_bytes + if is_apart { 0 } else { others_bytes }),
    })
}
