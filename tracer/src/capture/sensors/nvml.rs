//! Reads NVIDIA's management library.

use std::collections::BTreeMap;

use nvml_wrapper::{
    Nvml, enums::device::UsedGpuMemory, error::NvmlError, struct_wrappers::device::ProcessInfo,
};

use super::drivers::{Driver, Opened};
use crate::{
    capture::{clock::now_ns, program, sink::Sink},
    model::{
        Pid,
        event::{Charge, DeviceTotal, What},
        host::{Device, DeviceMemory, Source, Vendor},
    },
};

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
    // A device that cannot be named is left out, and costs only its own figures.
    let describe = |index| {
        let handle = nvml.device_by_index(index).ok()?;
        let bus_id = handle
            .pci_info()
            .ok()
            .map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device));
        let device = Device {
            key: index,
            uuid: handle.uuid().ok()?,
            index: Some(index),
            name: handle.name().ok(),
            bus_id,
            ..Device::default()
        };
        Some((device, (index, handle)))
    };
    let (devices, handles) =
        (0..nvml.device_count().map_err(|error| explain(&error))?).filter_map(describe).unzip();
    let cuda = nvml.sys_cuda_driver_version().ok();
    Ok(Some(Opened {
        version: nvml.sys_driver_version().ok(),
        cuda_version: cuda.map(|version| format!("{}.{}", version / 1000, version % 1000 / 10)),
        devices,
        driver: Box::new(Poller { devices: handles, ..Poller::default() }),
    }))
}

#[derive(Default)]
struct Poller {
    devices: Vec<(u32, nvml_wrapper::Device<'static>)>,
    lists: u64,
    has_rare_processes: bool,
    names: BTreeMap<Pid, Option<String>>,
}

impl Driver for Poller {
    fn read_totals(&mut self, sink: &Sink) {
        let totals = self.devices.iter().map(|(index, handle)| DeviceTotal {
            device: *index,
            memory: handle.memory_info().ok().map(|memory| DeviceMemory {
                total_bytes: memory.total,
                reserved_bytes: memory.reserved,
                used_bytes: memory.used,
                free_bytes: memory.free,
            }),
            utilisation_percent: handle.utilization_rates().ok().map(|rates| rates.gpu),
        });
        sink.submit(What::DeviceTotals { vendor: Vendor::Nvidia, totals: totals.collect() });
    }

    fn list(&mut self, sink: &Sink) {
        let began_ns = now_ns();
        let wants_rare =
            std::mem::take(&mut self.has_rare_processes) || self.lists.is_multiple_of(RARE_LIST_EVERY);
        let mut holdings = BTreeMap::<(u32, Pid), Option<u64>>::new();
        let mut has_answered = self.devices.is_empty();
        for (index, handle) in &self.devices {
            let mut processes = match handle.running_compute_processes() {
                Ok(processes) => processes,
                // Processes started between its two calls; the next poll will do.
                Err(NvmlError::InsufficientSize(_)) => return,
                Err(error) => {
                    sink.source(
                        Source::Nvml,
                        Some(format!("NVML would not list the processes of GPU {index}: {error}")),
                    );
                    continue;
                }
            };
            has_answered = true;
            if wants_rare {
                let rare = [handle.running_graphics_processes(), handle.mps_running_compute_processes()];
                let rare: Vec<ProcessInfo> = rare.into_iter().flatten().flatten().collect();
                self.has_rare_processes |= !rare.is_empty();
                processes.extend(rare);
            }
            for process in processes {
                // Some drivers give zero, rather than nothing, to a caller in a container.
                let bytes = match process.used_gpu_memory {
                    UsedGpuMemory::Used(bytes @ 1..0x1000_0000_0000) => Some(bytes),
                    _ => None,
                };
                // A process in two lists has the same memory in both.
                let held = holdings.entry((*index, process.pid)).or_default();
                *held = bytes.max(*held);
            }
        }
        if !has_answered {
            return;
        }
        if self.lists == 0 {
            sink.source(Source::Nvml, None);
        }
        self.lists += 1;
        self.names.retain(|pid, _| holdings.keys().any(|(_, listed)| listed == pid));
        let charges = holdings.into_iter().map(|((device, pid), bytes)| {
            let name = self.names.entry(pid).or_insert_with(|| program::read_name(pid)).clone();
            Charge { device, pid, name, bytes }
        });
        sink.submit(What::Charges { vendor: Vendor::Nvidia, began_ns, charges: charges.collect() });
    }
}
