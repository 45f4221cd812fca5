//! Polls NVIDIA's management library.

mod cards;
mod lists;
mod pids;

use std::collections::BTreeMap;

use nvml_wrapper::{Nvml, error::NvmlError};

use super::drivers::{Driver, Opened};
use crate::{
    capture::{clock::now_ns, program, sink::Sink},
    model::{
        Pid,
        event::{Charge, DeviceTotal, What},
        host::{Device, Source, Vendor},
    },
};
use cards::Handle;
use lists::{List, Refusal};
use pids::Pids;

/// The graphics and MPS lists are slow and mostly empty, so an empty one is asked for less often.
const RARE_LIST_EVERY: u64 = 10;

fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) => {
            "NVML (libnvidia-ml.so.1) is not installed; it comes with NVIDIA's driver".to_owned()
        }
        error => format!("NVML failed: {error}"),
    }
}

/// The library is never shut down: that can hang like any other call, and exit does as well.
pub fn open() -> Result<Option<Opened>, String> {
    let nvml: &'static Nvml = Box::leak(Box::new(Nvml::init().map_err(|error| explain(&error))?));
    let devices = cards::enumerate(nvml).map_err(|error| explain(&error))?;
    let (version, cuda) = (nvml.sys_driver_version().ok(), nvml.sys_cuda_driver_version().ok());
    let pids = Pids::here(version.as_deref());
    Ok(Some(Opened {
        version,
        cuda_version: cuda.map(|version| format!("{}.{}", version / 1000, version % 1000 / 10)),
        devices: devices.iter().map(|(device, _)| device.clone()).collect(),
        driver: Box::new(Poller {
            devices,
            pids,
            lists: 0,
            has_rare_processes: false,
            names: BTreeMap::new(),
        }),
    }))
}

struct Poller {
    devices: Vec<(Device, Handle)>,
    pids: Pids,
    lists: u64,
    has_rare_processes: bool,
    names: BTreeMap<Pid, Option<String>>,
}

fn report_gap(sink: &Sink, reason: String) {
    sink.submit(What::ChargesMissing { vendor: Vendor::Nvidia, reason });
}

impl Driver for Poller {
    fn read_totals(&mut self, sink: &Sink) {
        let totals = self.devices.iter().map(|(device, handle)| DeviceTotal {
            device: device.key,
            memory: cards::read_memory(handle).ok(),
            utilisation_percent: handle.utilization_rates().ok().map(|rates| rates.gpu),
        });
        sink.submit(What::DeviceTotals { vendor: Vendor::Nvidia, totals: totals.collect() });
    }

    fn list(&mut self, sink: &Sink) {
        let began_ns = now_ns();
        let wants_rare =
            std::mem::take(&mut self.has_rare_processes) || self.lists.is_multiple_of(RARE_LIST_EVERY);
        let mut holdings = BTreeMap::<(u32, Pid), Option<u64>>::new();
        let mut has_answered = self.devices.iter().all(|(device, _)| device.is_partitioned);
        // A partitioned card would list its partitions' processes a second time.
        for (device, handle) in self.devices.iter().filter(|(device, _)| !device.is_partitioned) {
            let label = || device.index.map_or_else(|| device.uuid.clone(), |index| format!("GPU {index}"));
            let mut records = match lists::read(handle, List::Compute) {
                Ok(records) => records,
                // Processes are starting faster than they can be listed; the next poll will do.
                Err(Refusal::Failed(NvmlError::InsufficientSize(_))) => return,
                Err(Refusal::Failed(error)) => {
                    let problem = format!("NVML would not list the processes of {}: {error}", label());
                    sink.source(Source::Nvml, Some(problem));
                    continue;
                }
                Err(Refusal::Implausible) => {
                    let reason = "has records that make no sense; another driver version may mend that";
                    report_gap(sink, format!("NVML's process list for {} {reason}", label()));
                    Vec::new()
                }
            };
            has_answered = true;
            if wants_rare {
                let rare = [List::Graphics, List::Mps].map(|list| lists::read(handle, list));
                let rare: Vec<_> = rare.into_iter().flatten().flatten().collect();
                self.has_rare_processes |= !rare.is_empty();
                records.extend(rare);
            }
            for record in records {
                // A process in two lists has the same memory in both.
                let held = holdings.entry((device.key, record.pid)).or_default();
                *held = record.bytes.max(*held);
            }
        }
        if !has_answered {
            return;
        }
        if self.lists == 0 {
            sink.source(Source::Nvml, None);
        }
        self.lists += 1;
        let charges =
            holdings.into_iter().map(|((device, pid), bytes)| Charge { device, pid, name: None, bytes });
        let mut charges: Vec<_> = charges.collect();
        if let Some(reason) = sink.read(|ledger| self.pids.translate(&mut charges, &ledger.tree)) {
            report_gap(sink, reason);
        }
        self.names.retain(|pid, _| charges.iter().any(|charge| charge.pid == *pid));
        for charge in charges.iter_mut().filter(|charge| charge.pid != 0) {
            charge.name =
                self.names.entry(charge.pid).or_insert_with(|| program::read_name(charge.pid)).clone();
        }
        sink.submit(What::Charges { vendor: Vendor::Nvidia, began_ns, charges });
    }
}
