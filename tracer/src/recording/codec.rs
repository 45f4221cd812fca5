//! Events as bytes: a tag, the time since the last event, and the rest.
//!
//! The few kinds that come by the million are packed as differences from the last of their kind.
//! Every other is JSON, so that a field can be added without a new version of the format.

use anyhow::{Context, Result, bail};
use integer_encoding::VarInt;

use super::polls::{DEVICE_TOTALS, TORCH, TREE_RESIDENT};
use crate::model::{
    call::{Call, ContextCall, MemoryKind, Via},
    event::{Event, TracedCall, What},
    host::Vendor,
    stack::{Caller, Origin},
    torch::TensorChange,
};

const JSON: u64 = 0;
const TENSOR: u64 = 1;
const ALLOCATE: u64 = 2;
const FREE: u64 = 3;
const SET_CONTEXT: u64 = 4;

/// Positions in these lists are part of the format.
pub(super) const VENDORS: [Vendor; 3] = [Vendor::Nvidia, Vendor::Amd, Vendor::Intel];
const KINDS: [MemoryKind; 5] =
    [MemoryKind::Device, MemoryKind::Pooled, MemoryKind::Array, MemoryKind::Managed, MemoryKind::Pinned];
const PLAIN_CALLERS: [Caller; 4] = [Caller::Native, Caller::Backward, Caller::Cut, Caller::Earlier];

/// The values that the next ones are written relative to.
#[derive(Default)]
pub struct Codec {
    at_ns: u64,
    pid: u64,
    thread: u64,
    address: u64,
    tensor_address: u64,
    allocated_bytes: u64,
    reserved_bytes: u64,
}

pub(super) fn position<T: PartialEq>(list: &[T], item: &T) -> u64 {
    list.iter().position(|listed| listed == item).expect("the format lists every variant") as u64
}

pub(super) struct Out<'a>(&'a mut Vec<u8>);

impl Out<'_> {
    pub fn number(&mut self, value: impl VarInt) {
        let mut bytes = [0; 10];
        let len = value.encode_var(&mut bytes);
        self.0.extend_from_slice(&bytes[..len]);
    }

    fn relative(&mut self, value: u64, last: &mut u64) {
        self.number(value.wrapping_sub(std::mem::replace(last, value)) as i64);
    }

    fn caller(&mut self, caller: Caller) {
        self.number(match caller {
            Caller::Python(id) => PLAIN_CALLERS.len() as u64 + u64::from(id),
            plain => position(&PLAIN_CALLERS, &plain),
        });
    }
}

pub(super) struct In<'a, 'b>(&'a mut &'b [u8]);

impl In<'_, '_> {
    pub fn number<T: VarInt>(&mut self) -> Option<T> {
        let (value, len) = T::decode_var(self.0)?;
        *self.0 = &self.0[len..];
        Some(value)
    }

    fn relative(&mut self, last: &mut u64) -> Option<u64> {
        *last = last.wrapping_add(self.number::<i64>()? as u64);
        Some(*last)
    }

    pub fn listed<T: Copy>(&mut self, list: &[T]) -> Option<T> {
        list.get(self.number::<usize>()?).copied()
    }

    fn caller(&mut self) -> Option<Caller> {
        let number: usize = self.number()?;
        PLAIN_CALLERS
            .get(number)
            .copied()
            .or_else(|| Some(Caller::Python((number - PLAIN_CALLERS.len()).try_into().ok()?)))
    }
}

impl Codec {
    pub fn encode(&mut self, event: &Event, into: &mut Vec<u8>) {
        let tag = match &event.what {
            What::Tensor { .. } => TENSOR,
            What::Call(TracedCall { call: Call::Allocate { .. }, .. }) => ALLOCATE,
            What::Call(TracedCall { call: Call::Free { .. }, .. }) => FREE,
            What::Call(TracedCall { call: Call::Context(ContextCall::Set { .. }), .. }) => SET_CONTEXT,
            What::TreeResident(_) => TREE_RESIDENT,
            What::DeviceTotals { .. } => DEVICE_TOTALS,
            What::Torch { .. } => TORCH,
            _ => JSON,
        };
        let mut out = Out(into);
        out.number(tag);
        out.relative(event.at_ns, &mut self.at_ns);
        match &event.what {
            What::Tensor { pid, change } => {
                out.relative((*pid).into(), &mut self.pid);
                out.number(change.ordinal);
                out.relative(change.address, &mut self.tensor_address);
                out.number(change.bytes);
                self.allocated_bytes = self.allocated_bytes.wrapping_add(change.bytes as u64);
                out.relative(change.allocated_bytes, &mut self.allocated_bytes);
                out.relative(change.reserved_bytes, &mut self.reserved_bytes);
                out.caller(change.caller);
            }
            What::Call(traced) if tag != JSON => self.encode_call(traced, event.at_ns, &mut out),
            What::TreeResident(resident) => out.tree_resident(resident, event.at_ns),
            What::DeviceTotals { vendor, totals } => {
                out.number(position(&VENDORS, vendor));
                out.device_totals(totals);
            }
            What::Torch { began_ns, readings } => {
                out.number(event.at_ns.wrapping_sub(*began_ns));
                out.torch(readings);
            }
            what => {
                let json = serde_json::to_vec(what).expect("an event has only string keys");
                out.number(json.len());
                out.0.extend(json);
            }
        }
    }

    fn encode_call(&mut self, traced: &TracedCall, at_ns: u64, out: &mut Out<'_>) {
        out.relative(traced.pid.into(), &mut self.pid);
        out.relative(traced.thread.into(), &mut self.thread);
        out.number(position(&VENDORS, &traced.vendor));
        out.number(at_ns.wrapping_sub(traced.entered_ns));
        out.caller(traced.origin.caller);
        out.number(traced.origin.native.map_or(0, |sample| u64::from(sample) + 1));
        match traced.call {
            Call::Allocate { kind, address, bytes, via } => {
                out.relative(address, &mut self.address);
                out.number(position(&KINDS, &kind));
                out.number(bytes);
                let (way, value): (u64, u64) = match via {
                    Via::Thread => (0, 0),
                    Via::Host => (1, 0),
                    Via::Ordinal(ordinal) => (2, ordinal.into()),
                    Via::Stream(stream) => (3, stream),
                    Via::Handle(handle) => (4, handle),
                };
                out.number(way);
                out.number(value);
            }
            Call::Free { address } => out.relative(address, &mut self.address),
            Call::Context(ContextCall::Set { context }) => out.number(context),
            _ => unreachable!("every other call is written as JSON"),
        }
    }

    /// Takes one event off the front of `bytes`.
    pub fn decode(&mut self, bytes: &mut &[u8]) -> Result<Event> {
        let mut input = In(bytes);
        let (Some(tag), Some(at_ns)) = (input.number::<u64>(), input.relative(&mut self.at_ns)) else {
            bail!("an event is cut short")
        };
        let what = match tag {
            TENSOR => self.decode_tensor(&mut input),
            ALLOCATE | FREE | SET_CONTEXT => self.decode_call(tag, at_ns, &mut input),
            TREE_RESIDENT | DEVICE_TOTALS | TORCH => input.poll(tag, at_ns),
            JSON => match input.number().and_then(|len: usize| input.0.split_off(..len)) {
                Some(json) => {
                    Some(serde_json::from_slice(json).context("an event is of a kind that is not known")?)
                }
                None => None,
            },
            _ => bail!("an event has the tag {tag}, which is not known"),
        };
        Ok(Event { at_ns, what: what.context("an event is cut short")? })
    }

    fn decode_tensor(&mut self, input: &mut In<'_, '_>) -> Option<What> {
        let pid = input.relative(&mut self.pid)? as u32;
        let (ordinal, address, bytes) =
            (input.number()?, input.relative(&mut self.tensor_address)?, input.number::<i64>()?);
        self.allocated_bytes = self.allocated_bytes.wrapping_add(bytes as u64);
        let (allocated_bytes, reserved_bytes) =
            (input.relative(&mut self.allocated_bytes)?, input.relative(&mut self.reserved_bytes)?);
        Some(What::Tensor {
            pid,
            change: TensorChange {
                ordinal,
                address,
                bytes,
                allocated_bytes,
                reserved_bytes,
                caller: input.caller()?,
            },
        })
    }

    fn decode_call(&mut self, tag: u64, at_ns: u64, input: &mut In<'_, '_>) -> Option<What> {
        let (pid, thread) = (input.relative(&mut self.pid)? as u32, input.relative(&mut self.thread)? as u32);
        let (vendor, entered_ns) = (input.listed(&VENDORS)?, at_ns.wrapping_sub(input.number()?));
        let origin = Origin {
            caller: input.caller()?,
            native: input.number::<u64>()?.checked_sub(1).map(|sample| sample as u32),
        };
        let call = match tag {
            ALLOCATE => {
                let (address, kind, bytes) =
                    (input.relative(&mut self.address)?, input.listed(&KINDS)?, input.number()?);
                let via = match (input.number::<u64>()?, input.number::<u64>()?) {
                    (0, _) => Via::Thread,
                    (1, _) => Via::Host,
                    (2, ordinal) => Via::Ordinal(ordinal as u32),
                    (3, stream) => Via::Stream(stream),
                    (4, handle) => Via::Handle(handle),
                    _ => return None,
                };
                Call::Allocate { kind, address, bytes, via }
            }
            FREE => Call::Free { address: input.relative(&mut self.address)? },
            _ => Call::Context(ContextCall::Set { context: input.number()? }),
        };
        Some(What::Call(TracedCall { pid, thread, vendor, entered_ns, origin, call }))
    }
}
