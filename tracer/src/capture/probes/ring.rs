//! Turns the kernel programs' records into events.

use aya::maps::{MapData, RingBuf};
use rustc_hash::FxHashMap;
use tracer_common::{
    maps::PageGauge,
    records::{self, Header, Kind, TorchTrigger},
};
use zerocopy::{FromBytes, FromZeros, IntoBytes, TryFromBytes};

use super::{catalog::CATALOG, totals::resident};
use crate::{
    capture::{
        notice::{Notice, Notifier},
        program,
        sensors::torch::layout::Decoder,
        stacks::callers::Callers,
    },
    model::{
        Pid, ThreadKey,
        call::{Call, ContextCall},
        event::{Event, ProcessChange, RangeKind, TracedCall, What},
        host::Vendor,
        stack::{Caller, Origin},
        torch::{DeviceCounters, Occasion, TensorChange, TorchReading},
    },
};

pub struct Ring {
    buffer: RingBuf<MapData>,
    translator: Translator,
}

impl Ring {
    pub fn new(buffer: RingBuf<MapData>, notifier: Notifier, callers: Callers) -> Self {
        Self { buffer, translator: Translator { notifier, callers, torch: FxHashMap::default() } }
    }

    /// Stops after the first record that is later than `until_ns`, so that it ends under any load.
    pub fn drain(&mut self, until_ns: u64, mut apply: impl FnMut(Event)) {
        while let Some(record) = self.buffer.next() {
            let Ok((header, _)) = Header::read_from_prefix(&record) else { continue };
            if let Some(what) = self.translator.translate(&header, &record) {
                apply(Event { at_ns: header.at_ns, what });
            }
            if header.at_ns > until_ns {
                break;
            }
        }
    }
}

struct Translator {
    notifier: Notifier,
    callers: Callers,
    torch: FxHashMap<Pid, TorchCopies>,
}

#[derive(Default)]
struct TorchCopies {
    decoder: Decoder,
    /// Each thread's copy so far, and whether any device of it could not be understood.
    open: FxHashMap<ThreadKey, (Vec<DeviceCounters>, bool)>,
}

impl Translator {
    fn translate(&mut self, header: &Header, record: &[u8]) -> Option<What> {
        let (pid, thread) = (header.pid, header.thread as ThreadKey);
        let change = match Kind::try_read_from_bytes(&header.kind.to_ne_bytes()).ok()? {
            Kind::Call => {
                let mut call = records::Call::new_zeroed();
                call.as_mut_bytes().get_mut(..record.len())?.copy_from_slice(record);
                return self.call(&call);
            }
            Kind::Tensor => return Some(What::Tensor { pid, change: self.tensor(record, false)? }),
            Kind::OutOfMemory => {
                self.notifier.send(Notice::OutOfMemory(pid));
                self.notifier.note_refusal();
                return Some(What::OutOfMemory { pid, thread, refusal: self.tensor(record, true)? });
            }
            Kind::RangeBegan => {
                let began = records::RangeBegan::ref_from_bytes(record).ok()?;
                let kind = range_kind(began.kind)?;
                let name = match program::name(&began.name) {
                    _ if kind == RangeKind::Backward => "backward".to_owned(),
                    name if name.is_empty() => "(unnamed)".to_owned(),
                    name => name,
                };
                return Some(What::Range { pid, thread, kind, name: Some(name) });
            }
            Kind::RangeEnded => {
                let kind = range_kind(records::RangeEnded::ref_from_bytes(record).ok()?.kind)?;
                return Some(What::Range { pid, thread, kind, name: None });
            }
            Kind::FirstCall => {
                self.notifier.send(Notice::DriverInitialising(pid, false));
                return None;
            }
            Kind::Python => return self.callers.accept_python(pid, record),
            Kind::NativeStack => {
                self.callers.accept_native(pid, thread, record);
                return None;
            }
            Kind::InterpreterFinalising => ProcessChange::Finalising,
            Kind::KilledForMemory => {
                self.notifier.send(Notice::KilledForMemory(pid));
                ProcessChange::KilledForMemory
            }
            Kind::TorchDevice => {
                let device = records::TorchDevice::ref_from_bytes(record).ok()?;
                let copies = self.torch.entry(pid).or_default();
                let (devices, has_failed) = copies.open.entry(thread).or_default();
                match copies.decoder.decode(device.ordinal as u32, &device.window) {
                    Ok(counters) => devices.extend(counters),
                    Err(_) => *has_failed = true,
                }
                return None;
            }
            Kind::TorchCopied => {
                return self.torch_copied(records::TorchCopied::ref_from_bytes(record).ok()?);
            }
            kind @ (Kind::Adopted | Kind::Joined | Kind::MovedIn | Kind::Forked) => {
                match kind {
                    Kind::Joined => self.notifier.send(Notice::Joined(pid)),
                    Kind::MovedIn => self.notifier.send(Notice::MovedIn(pid)),
                    _ => {}
                }
                let started = records::Started::ref_from_bytes(record).ok()?;
                ProcessChange::Started {
                    parent: started.parent_pid,
                    host_pid: Some(started.host_pid),
                    name: program::name(&started.name),
                }
            }
            Kind::Executed => {
                self.forget(pid, Notice::Executed(pid));
                let executed = records::Executed::ref_from_bytes(record).ok()?;
                let command_line = executed.arguments.get(..executed.arguments_len as usize)?;
                ProcessChange::Executed(program::describe(program::name(&executed.name), command_line))
            }
            Kind::Exited => {
                self.forget(pid, Notice::Exited(pid));
                ProcessChange::Exited
            }
            Kind::ThreadExited => ProcessChange::ThreadExited(thread),
            Kind::AddressSpaceFreed => {
                let freed = records::AddressSpaceFreed::ref_from_bytes(record).ok()?;
                ProcessChange::Resident(resident(PageGauge {
                    pages: 0,
                    peak_pages: freed.peak_pages,
                    peak_at_ns: freed.peak_at_ns,
                }))
            }
        };
        Some(What::Process { pid, change })
    }

    fn forget(&mut self, pid: Pid, notice: Notice) {
        self.torch.remove(&pid);
        self.callers.forget(pid);
        self.notifier.send(notice);
    }

    fn tensor(&self, record: &[u8], is_refusal: bool) -> Option<TensorChange> {
        let tensor = records::Tensor::ref_from_bytes(record).ok()?;
        let caller = self.callers.python(tensor.header.pid, tensor.python_stack);
        // The job's own numbers, which must not be able to overflow a sum. A refusal is in none.
        let held_bytes = if is_refusal { 0 } else { tensor.bytes.unsigned_abs() };
        (held_bytes.max(tensor.allocated_bytes).max(tensor.reserved_bytes) < 1 << 48).then_some(
            TensorChange {
                ordinal: tensor.ordinal,
                address: tensor.address,
                bytes: tensor.bytes,
                allocated_bytes: tensor.allocated_bytes,
                reserved_bytes: tensor.reserved_bytes,
                caller: if tensor.is_autograd_thread != 0 && caller == Caller::Native {
                    Caller::Backward
                } else {
                    caller
                },
            },
        )
    }

    fn call(&mut self, record: &records::Call) -> Option<What> {
        let Header { pid, at_ns, thread, .. } = record.header;
        let origin = Origin {
            caller: self.callers.python(pid, record.python_stack),
            native: self.callers.take_native(thread as ThreadKey),
        };
        let function = CATALOG.get(record.row as usize)?;
        let (vendor, call) = (function.layer.vendor(), function.meaning(record)?);
        match &call {
            Call::Fail(failure) if failure.is_device_full() => self.notifier.note_refusal(),
            Call::Initialise => self.notifier.send(Notice::DriverInitialising(pid, vendor == Vendor::Nvidia)),
            Call::Context(ContextCall::RetainPrimary { .. } | ContextCall::Create { .. }) => {
                self.notifier.ask_drivers()
            }
            _ => {}
        }
        let entered_ns = if record.entered_ns == 0 { at_ns } else { record.entered_ns };
        Some(What::Call(TracedCall { pid, thread: thread as ThreadKey, vendor, entered_ns, origin, call }))
    }

    fn torch_copied(&mut self, record: &records::TorchCopied) -> Option<What> {
        let Header { pid, at_ns, thread, .. } = record.header;
        let copy = self.torch.get_mut(&pid).and_then(|copies| copies.open.remove(&(thread as ThreadKey)));
        let (devices, has_failed) = copy.unwrap_or_default();
        let occasion = match TorchTrigger::try_read_from_bytes(&record.trigger.to_ne_bytes()).ok()? {
            TorchTrigger::Moment | TorchTrigger::PeakReset => Occasion::Probe,
            TorchTrigger::Exec | TorchTrigger::FatalSignal => Occasion::LikelyEnd,
            TorchTrigger::Exit => Occasion::End,
        };
        let reading = TorchReading { pid, occasion, is_whole: record.is_whole != 0 && !has_failed, devices };
        Some(What::Torch { began_ns: at_ns, readings: vec![reading] })
    }
}

fn range_kind(cookie: u64) -> Option<RangeKind> {
    Some(match records::RangeKind::try_read_from_bytes(&cookie.to_ne_bytes()).ok()? {
        records::RangeKind::Nvtx | records::RangeKind::NvtxAttributes | records::RangeKind::NvtxWide => {
            RangeKind::Nvtx
        }
        records::RangeKind::RecordFunction => RangeKind::RecordFunction,
        records::RangeKind::Backward => RangeKind::Backward,
    })
}

#[cfg(test)]
mod fuzz;
