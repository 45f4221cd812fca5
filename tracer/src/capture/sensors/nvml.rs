//! Polls NVIDIA's management library, on a thread that nothing else waits for.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, mpsc},
    time::Duration,
};

use nvml_wrapper::{
    Nvml, enums::device::UsedGpuMemory, error::NvmlError, struct_wrappers::device::ProcessInfo,
};

use crate::{
    capture::{clock::now_ns, program, sink::Sink},
    model::{
        Pid,
        event::{Charge, DeviceTotal, What},
        host::{Device, DeviceMemory, Source},
    },
};

/// The lists take a lock that the job's own calls need, and polling them faster has stalled jobs.
const MIN_LIST_INTERVAL: Duration = Duration::from_millis(500);
/// A new context or a refusal brings the next list forward: this many times in a burst, and then
/// once in each `EARLY_LIST_COST_NS`.
const EARLY_LISTS: u64 = 4;
const EARLY_LIST_COST_NS: u64 = 10_000_000_000;
/// The graphics and MPS lists are slow and mostly empty, so an empty one is asked for less often.
const RARE_LIST_EVERY: u64 = 10;

pub enum Request {
    ListSoon,
    /// Poll everything now, and answer.
    Poll(mpsc::Sender<()>),
}

pub struct Card {
    pub device: Device,
    pub bus_id: String,
}

pub type Inventory = Vec<Card>;

pub fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) => {
            "NVML (libnvidia-ml.so.1) is not installed; it comes with NVIDIA's driver".to_owned()
        }
        error => format!("NVML failed: {error}"),
    }
}

/// A device that cannot be named is left out, and costs only its own figures.
pub fn inventory(nvml: &Nvml) -> Result<Vec<(Card, nvml_wrapper::Device<'_>)>, NvmlError> {
    let card = |index| {
        let handle = nvml.device_by_index(index).ok()?;
        let device = Device { uuid: handle.uuid().ok()?, index, name: handle.name().ok() };
        Some((Card { device, bus_id: handle.pci_info().map(|pci| pci.bus_id).unwrap_or_default() }, handle))
    };
    Ok((0..nvml.device_count()?).filter_map(card).collect())
}

pub fn run(
    sink: &Sink,
    requests: &mpsc::Receiver<Request>,
    interval: Duration,
    shared: &Arc<OnceLock<Inventory>>,
) {
    if let Err(error) =
        Nvml::init().and_then(|nvml| poll(Box::leak(Box::new(nvml)), sink, requests, interval, shared))
    {
        sink.source(Source::Nvml, Some(explain(&error)));
    }
}

/// The library is never shut down: that can hang like any other call, and exit does as well.
fn poll(
    nvml: &'static Nvml,
    sink: &Sink,
    requests: &mpsc::Receiver<Request>,
    interval: Duration,
    shared: &OnceLock<Inventory>,
) -> Result<(), NvmlError> {
    let (cards, handles): (Vec<_>, Vec<_>) = inventory(nvml)?.into_iter().unzip();
    let cuda = nvml.sys_cuda_driver_version().ok();
    sink.submit(What::Driver {
        version: nvml.sys_driver_version().ok(),
        cuda_version: cuda.map(|version| format!("{}.{}", version / 1000, version % 1000 / 10)),
        devices: cards.iter().map(|card| card.device.clone()).collect(),
    });
    let mut poller = Poller {
        devices: cards.iter().map(|card| card.device.index).zip(handles).collect(),
        ..Poller::default()
    };
    let _ = shared.set(cards);

    let list_interval_ns = interval.max(MIN_LIST_INTERVAL).as_nanos() as u64;
    let (mut listed_ns, mut repaid_ns) = (0, 0_u64);
    let mut is_asked = false;
    let mut tick_ns = now_ns() + interval.as_nanos() as u64;
    loop {
        let answer = match requests.recv_timeout(Duration::from_nanos(tick_ns.saturating_sub(now_ns()))) {
            Ok(Request::Poll(answer)) => Some(answer),
            // One request stands for all that come before it is met.
            Ok(Request::ListSoon) if is_asked && now_ns() < tick_ns => continue,
            Ok(Request::ListSoon) => {
                is_asked = true;
                None
            }
            Err(mpsc::RecvTimeoutError::Timeout) => None,
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
        };
        let now_ns = now_ns();
        is_asked |= sink.read(|ledger| ledger.wants_charges());
        let is_due = answer.is_some() || now_ns >= listed_ns + list_interval_ns;
        let is_early = !is_due && is_asked && repaid_ns <= now_ns + (EARLY_LISTS - 1) * EARLY_LIST_COST_NS;
        if is_early {
            repaid_ns = repaid_ns.max(now_ns) + EARLY_LIST_COST_NS;
        }
        if is_due || is_early {
            (listed_ns, is_asked) = (now_ns, false);
            poller.list(sink);
        }
        if answer.is_some() || now_ns >= tick_ns {
            tick_ns = now_ns + interval.as_nanos() as u64;
            poller.read_totals(sink);
        }
        if let Some(answer) = answer {
            let _ = answer.send(());
        }
    }
}

#[derive(Default)]
struct Poller {
    devices: Vec<(u32, nvml_wrapper::Device<'static>)>,
    lists: u64,
    has_rare_processes: bool,
    names: BTreeMap<Pid, Option<String>>,
}

impl Poller {
    fn read_totals(&self, sink: &Sink) {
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
        sink.submit(What::DeviceTotals(totals.collect()));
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
        sink.submit(What::Charges { began_ns, charges: charges.collect() });
    }
}
