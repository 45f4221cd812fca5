//! Turns the kernel programs' records into events.

use aya::maps::{MapData, RingBuf};
use rustc_hash::FxHashMap;
use tracer_common::{
    maps::PageGauge,
    records::{self, Header, Kind, TorchTrigger},
};
use zerocopy::{FromBytes, TryFromBytes};

use super::{catalog::CATALOG, totals::resident};
use crate::{
    capture::{
        notice::{Notice, Notifier},
        program,
        sensors::torch::layout::Decoder,
    },
    model::{
        Pid, ThreadKey,
        call::{Call, ContextCall},
        event::{Event, ProcessChange, What},
        torch::{DeviceCounters, Occasion, TorchReading},
    },
};

pub struct Ring {
    buffer: RingBuf<MapData>,
    translator: Translator,
}

impl Ring {
    pub fn new(buffer: RingBuf<MapData>, notifier: Notifier) -> Self {
        Self { buffer, translator: Translator { notifier, torch: FxHashMap::default() } }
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
            Kind::Call => return self.call(records::Call::ref_from_bytes(record).ok()?),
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
            Kind::Adopted | Kind::Forked => {
                let started = records::Started::ref_from_bytes(record).ok()?;
                ProcessChange::Started {
                    parent: started.parent_pid as Pid,
                    name: program::name(&started.name),
                }
            }
            Kind::Executed => {
                self.forget(pid);
                let executed = records::Executed::ref_from_bytes(record).ok()?;
                let command_line = executed.arguments.get(..executed.arguments_len as usize)?;
                ProcessChange::Executed(program::describe(program::name(&executed.name), command_line))
            }
            Kind::Exited => {
                self.forget(pid);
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

    fn forget(&mut self, pid: Pid) {
        self.torch.remove(&pid);
        self.notifier.send(Notice::Gone(pid));
    }

    fn call(&self, record: &records::Call) -> Option<What> {
        let Header { pid, at_ns, thread, .. } = record.header;
        let call =
            CATALOG.get(record.row as usize)?.meaning(record.arguments, record.fetched, record.status)?;
        match call {
            Call::Initialise => self.notifier.send(Notice::DriverInitialising(pid)),
            Call::Context(ContextCall::RetainPrimary { .. } | ContextCall::Create { .. }) => {
                self.notifier.ask_driver()
            }
            _ => {}
        }
        let entered_ns = if record.entered_ns == 0 { at_ns } else { record.entered_ns };
        Some(What::Call { pid, thread: thread as ThreadKey, entered_ns, call })
    }

    fn torch_copied(&mut self, record: &records::TorchCopied) -> Option<What> {
        let Header { pid, at_ns, thread, .. } = record.header;
        let copy = self.torch.get_mut(&pid).and_then(|copies| copies.open.remove(&(thread as ThreadKey)));
        let (devices, has_failed) = copy.unwrap_or_default();
        let occasion = match TorchTrigger::try_read_from_bytes(&record.trigger.to_ne_bytes()).ok()? {
            TorchTrigger::DriverCall | TorchTrigger::PeakReset => Occasion::Probe,
            TorchTrigger::Exec | TorchTrigger::FatalSignal => Occasion::LikelyEnd,
            TorchTrigger::Exit => Occasion::End,
        };
        let reading = TorchReading { pid, occasion, is_whole: record.is_whole != 0 && !has_failed, devices };
        Some(What::Torch { began_ns: at_ns, readings: vec![reading] })
    }
}
