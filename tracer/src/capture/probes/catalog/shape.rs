//! The signatures of the probed functions: how to probe each, and what a call to it means.

use tracer_common::{
    cookie::{CallCookie, Fetch},
    records,
};

use super::{Function, Layer, layouts};
use crate::model::call::{Call, ContextCall, Failure, MemoryKind, Via};

/// A number in a variant is the position of the argument that the comment leaves open.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Initialise,
    /// `(*address, bytes)`
    Allocate(MemoryKind),
    /// `(*address, *pitch, width, height)`
    AllocatePitched,
    /// `(*address, bytes, stream)`
    AllocateOnStream,
    /// `(*address, bytes, pool)`
    AllocateFromPool,
    /// `(*handle, *{width, height, format})`
    FlatArray,
    /// `(*handle, *{width, height, depth, format, flags}, levels)`
    DeepArray {
        is_mipmapped: bool,
    },
    /// `(*handle, *channel, width, height, flags)`
    ChannelArray,
    /// The address.
    Free(usize),
    /// `(address, bytes)`
    Register,
    /// `(address)`
    Unregister,
    /// `(*handle, bytes, *properties)`
    Create,
    /// `(address, bytes, offset, handle)`
    Map,
    /// `(address, bytes)`
    Unmap,
    /// `(*handle, address)`
    Retain,
    /// The handle.
    Release(usize),
    /// `(*shared, handle, type)`
    Export,
    /// `(*pool, *properties)`
    CreatePool,
    /// `(*pool, ordinal)`
    DevicePool {
        is_default: bool,
    },
    /// `(ordinal, pool)`
    SetDevicePool,
    /// `(*pool, *location, type)`
    LocationPool {
        is_default: bool,
    },
    /// `(*location, type, pool)`
    SetLocationPool,
    /// `(pool, attribute, *value)`
    SetPoolAttribute,
    TrimPool,
    /// `(pool)`
    DestroyPool,
    /// `(*stream)`
    CreateStream,
    /// `(*handle, ...)`, and the ordinal that the handle stands for.
    AliasOrdinal(usize),
    /// `(*handle, other_handle)`
    AliasHandle,
    /// `(handle)`
    Forget,
    BeginCapture,
    EndCapture,
    /// The node's parameters, which begin with its type.
    AddNode(u8),
    /// `(*context, ordinal)`
    RetainPrimary,
    /// `(ordinal)`
    ReleasePrimary,
    /// `(ordinal)`
    ResetPrimary,
    ResetCurrent,
    /// `(*context, ...)`, and the ordinal.
    CreateContext(usize),
    /// `(context)`
    DestroyContext,
    /// `(*green, resources, ordinal)`
    CreateGreen,
    /// `(green)`
    DestroyGreen,
    /// `(context)`
    SetContext,
    /// `(context)`
    SetUnlessNull,
    /// `(context)`
    PushContext,
    PopContext,
    /// `(ordinal)`
    SetDevice,
    /// `(*uuid, ordinal)`
    Identify,
    /// `(context, *description, bytes, alignment, device, *address)`
    ZeroDevice,
    /// `(context, *description, bytes, alignment, *address)`
    ZeroHost,
    /// `(context, *description, *description, bytes, alignment, device, *address)`
    ZeroShared,
    /// `(context, device, *{type, next, flags, bytes}, *handle)`
    ZeroPhysical,
    /// `(device, *properties)`
    ZeroLocate,
    MayFree,
    Unmodelled,
}

/// The attribute that says how much freed memory a pool keeps across a sync.
const RELEASE_THRESHOLD: u32 = 4;
/// Flags of an array: its depth is a number of layers; it has no memory until some is mapped.
const LAYERED: u64 = 0x01 | 0x04;
const UNBACKED: u64 = 0x40 | 0x80;
/// Types of a pool's memory, of a shareable handle and of a graph's node.
const PINNED: u32 = 1;
const MANAGED: u32 = 2;
const FILE_DESCRIPTOR: u32 = 1;
const ALLOCATION_NODE: u64 = 10;
/// Level Zero's flag for physical memory on the host, and its two refusals.
const ZERO_ON_HOST: u64 = 0x02;
const ZERO_HOST_FULL: i32 = 0x7000_0002;
const ZERO_DEVICE_FULL: i32 = 0x7000_0003;
/// The refusal of every other layer.
const OUT_OF_MEMORY: i32 = 2;

/// What is learned from a pool that a call gives for, or makes current in, some place.
fn name_pool(pool: u64, via: Via, memory_type: u32, is_default: bool) -> Call {
    match via {
        _ if memory_type == MANAGED => Call::NameManagedPool { pool, via },
        Via::Ordinal(ordinal) if is_default => Call::NameDefaultPool { pool, ordinal },
        Via::Ordinal(ordinal) => Call::NamePool { pool, ordinal },
        _ => Call::Context(ContextCall::Alias { handle: pool, via }),
    }
}

impl Function {
    /// Memory is counted from the return of the call that takes it to the entry of the call that
    /// frees it, so that an address which another thread reuses stays in order.
    pub fn cookie(&self, row: usize, attachment: u16) -> CallCookie {
        use Shape::*;
        const RETURN: u8 = CallCookie::AT_RETURN;
        const GROW: u8 = RETURN | CallCookie::GROWS;
        const NONE: Fetch = Fetch::NOTHING;
        let fetch = |argument, bytes| Fetch { argument, bytes };
        let first = fetch(0, 8);
        let (flags, result, detail) = match self.shape {
            Initialise => (CallCookie::URGENT, NONE, NONE),
            Allocate(_) | AllocateOnStream => (GROW | CallCookie::BRIEF, first, NONE),
            Free(0..3) => (CallCookie::SHRINKS | CallCookie::BRIEF, NONE, NONE),
            AllocateFromPool => (GROW, first, NONE),
            AllocatePitched => (GROW, first, fetch(1, 8)),
            FlatArray => (GROW, first, fetch(1, 24)),
            DeepArray { .. } => (GROW, first, fetch(1, 40)),
            ChannelArray => (GROW, first, fetch(1, 16)),
            Create => (GROW, first, fetch(2, 24)),
            ZeroDevice => (GROW, fetch(5, 8), NONE),
            ZeroHost => (GROW, fetch(4, 8), NONE),
            ZeroShared => (GROW, fetch(Fetch::LAST_ARGUMENT, 8), NONE),
            ZeroPhysical => (GROW, fetch(3, 8), fetch(2, 32)),
            Free(_) | Unmap | Release(_) | ResetPrimary | ResetCurrent | DestroyContext => {
                (CallCookie::SHRINKS, NONE, NONE)
            }
            Register | Map | Export | SetDevicePool | SetDevice | BeginCapture => (RETURN, NONE, NONE),
            Retain | DevicePool { .. } | CreateStream | CreateGreen | AliasOrdinal(_) | AliasHandle => {
                (RETURN, first, NONE)
            }
            LocationPool { .. } => (RETURN, first, fetch(1, 8)),
            SetLocationPool => (RETURN, NONE, first),
            AddNode(at) => (RETURN, NONE, fetch(at, 4)),
            CreatePool => (RETURN, first, fetch(1, 16)),
            SetPoolAttribute => (RETURN, NONE, fetch(2, 8)),
            RetainPrimary | CreateContext(_) => (RETURN | CallCookie::URGENT, first, NONE),
            Identify => (RETURN, NONE, fetch(0, 16)),
            ZeroLocate => (RETURN, NONE, fetch(1, 32)),
            Unregister | TrimPool | DestroyPool | Forget | EndCapture | ReleasePrimary | DestroyGreen
            | SetContext | SetUnlessNull | PushContext | PopContext | MayFree | Unmodelled => (0, NONE, NONE),
        };
        let layer = match self.layer {
            Layer::Driver => 0,
            Layer::Runtime => CallCookie::RUNTIME,
            Layer::Hip | Layer::LevelZero => CallCookie::STARTS_LAZILY,
        };
        CallCookie { row: row as u8, flags: flags | layer, attachment, result, detail }
    }

    /// None for a call that failed and so changed nothing, unless it was an allocation.
    pub fn meaning(&self, call: &records::Call) -> Option<Call> {
        let Some(request) = self.request(call) else {
            return if call.status == 0 { self.other_meaning(call) } else { None };
        };
        let Ok((kind, bytes, via)) = request else {
            return (call.status == 0).then(|| Call::Unmodelled { function: self.symbol.into() });
        };
        if call.status != 0 {
            let kind = if via == Via::Host { MemoryKind::Pinned } else { kind };
            let is_out_of_memory = match (self.layer, call.status) {
                (Layer::LevelZero, ZERO_HOST_FULL) => kind == MemoryKind::Pinned,
                (Layer::LevelZero, status) => status == ZERO_DEVICE_FULL,
                (_, status) => status == OUT_OF_MEMORY,
            };
            return Some(Call::Fail(Failure {
                function: self.symbol.into(),
                kind,
                bytes,
                error_code: call.status,
                is_out_of_memory,
                via,
            }));
        }
        match self.shape {
            Shape::Register => Some(Call::Register { address: call.arguments[0], bytes }),
            Shape::Create | Shape::ZeroPhysical => Some(Call::Create { handle: call.result, bytes, via }),
            _ => (call.result != 0).then_some(Call::Allocate { kind, address: call.result, bytes, via }),
        }
    }

    /// What an allocation asked for; an error if its size cannot be worked out.
    fn request(&self, call: &records::Call) -> Option<Result<(MemoryKind, u64, Via), ()>> {
        use MemoryKind::*;
        let (arguments, detail) = (call.arguments, call.detail);
        let array = |extents, element_bytes: Option<u64>, levels, is_layered| {
            element_bytes
                .map(|element_bytes| {
                    (Array, layouts::array_bytes(extents, element_bytes, levels, is_layered), Via::Thread)
                })
                .ok_or(())
        };
        Some(Ok(match self.shape {
            Shape::Allocate(kind) => (kind, arguments[1], Via::Thread),
            Shape::AllocatePitched => {
                let row_bytes = if call.status == 0 { detail[0] } else { arguments[2] };
                (Device, row_bytes.saturating_mul(arguments[3]), Via::Thread)
            }
            Shape::AllocateOnStream => (Pooled, arguments[1], Via::Stream(arguments[2])),
            Shape::AllocateFromPool => (Pooled, arguments[1], Via::Handle(arguments[2])),
            Shape::FlatArray => {
                return Some(array([detail[0], detail[1], 0], layouts::element_bytes(detail[2]), 1, false));
            }
            Shape::DeepArray { .. } if detail[4] & UNBACKED != 0 => (Array, 0, Via::Thread),
            Shape::DeepArray { is_mipmapped } => {
                let levels = if is_mipmapped { arguments[2] as u32 } else { 1 };
                return Some(array(
                    [detail[0], detail[1], detail[2]],
                    layouts::element_bytes(detail[3]),
                    levels,
                    detail[4] & LAYERED != 0,
                ));
            }
            Shape::ChannelArray if arguments[4] & UNBACKED != 0 => (Array, 0, Via::Thread),
            Shape::ChannelArray => {
                return Some(array(
                    [arguments[2], arguments[3], 0],
                    Some(layouts::channel_bytes(detail)),
                    1,
                    false,
                ));
            }
            Shape::Register => (Pinned, arguments[1], Via::Host),
            Shape::Create if self.layer == Layer::Hip => {
                (Device, arguments[1], layouts::hip_location(detail))
            }
            Shape::Create => (Device, arguments[1], layouts::location(detail)),
            Shape::ZeroDevice => (Device, arguments[2], Via::Handle(arguments[4])),
            Shape::ZeroHost => (Pinned, arguments[2], Via::Host),
            Shape::ZeroShared => (Managed, arguments[3], Via::Handle(arguments[5])),
            Shape::ZeroPhysical if arguments[1] == 0 || detail[2] & ZERO_ON_HOST != 0 => {
                (Device, detail[3], Via::Host)
            }
            Shape::ZeroPhysical => (Device, detail[3], Via::Handle(arguments[1])),
            _ => return None,
        }))
    }

    fn other_meaning(&self, call: &records::Call) -> Option<Call> {
        let records::Call { arguments, result, detail, .. } = *call;
        let [first, second, third, ..] = arguments;
        let location = layouts::bare_location(detail[0]);
        Some(match self.shape {
            Shape::Initialise => Call::Initialise,
            Shape::Free(at) => Call::Free { address: arguments[at] },
            Shape::Unregister => Call::Unregister { address: first },
            Shape::Map => Call::Map { address: first, bytes: second, handle: arguments[3] },
            Shape::Unmap => Call::Unmap { address: first, bytes: second },
            Shape::Retain => Call::Retain { address: second, handle: result },
            Shape::Release(at) => Call::Release { handle: arguments[at] },
            Shape::Export if third as u32 == FILE_DESCRIPTOR => Call::Export { handle: second },
            Shape::CreatePool if detail[0] as u32 == MANAGED => {
                Call::NameManagedPool { pool: result, via: layouts::location(detail) }
            }
            Shape::DevicePool { is_default } => {
                name_pool(result, Via::Ordinal(second as u32), PINNED, is_default)
            }
            Shape::SetDevicePool => Call::NamePool { pool: second, ordinal: first as u32 },
            Shape::LocationPool { is_default } => name_pool(result, location, third as u32, is_default),
            Shape::SetLocationPool => name_pool(third, location, second as u32, false),
            Shape::SetPoolAttribute if second as u32 == RELEASE_THRESHOLD => {
                Call::KeepInPool { pool: first, threshold_bytes: detail[0] }
            }
            Shape::TrimPool => Call::TrimPool,
            Shape::DestroyPool => Call::DestroyPool { pool: first },
            Shape::Identify => Call::Identify { ordinal: second as u32, uuid: layouts::uuid(detail) },
            Shape::ZeroLocate => Call::Locate { device: first, bus_id: layouts::bus_id(detail) },
            Shape::MayFree => Call::MayFree { function: self.symbol.into() },
            Shape::AddNode(_) if detail[0] != ALLOCATION_NODE => return None,
            Shape::AddNode(_) | Shape::Unmodelled => Call::Unmodelled { function: self.symbol.into() },
            _ => Call::Context(self.context_meaning(call)?),
        })
    }

    fn context_meaning(&self, call: &records::Call) -> Option<ContextCall> {
        let records::Call { arguments, result, detail, .. } = *call;
        let ordinal = |index: usize| arguments[index] as u32;
        let [first, second, ..] = arguments;
        let alias = |via| ContextCall::Alias { handle: result, via };
        Some(match self.shape {
            Shape::CreatePool => alias(layouts::location(detail)),
            Shape::CreateStream => alias(Via::Thread),
            Shape::AliasOrdinal(at) => alias(Via::Ordinal(ordinal(at))),
            Shape::AliasHandle => alias(Via::Handle(second)),
            Shape::Forget => ContextCall::Forget { handle: first },
            Shape::BeginCapture => ContextCall::BeginCapture,
            Shape::EndCapture => ContextCall::EndCapture,
            Shape::RetainPrimary => ContextCall::RetainPrimary { context: result, ordinal: ordinal(1) },
            Shape::ReleasePrimary => ContextCall::ReleasePrimary { ordinal: ordinal(0) },
            Shape::ResetPrimary => ContextCall::ResetPrimary { ordinal: ordinal(0) },
            Shape::ResetCurrent => ContextCall::ResetCurrent,
            Shape::CreateContext(at) => ContextCall::Create { context: result, ordinal: ordinal(at) },
            Shape::DestroyContext => ContextCall::Destroy { context: first },
            Shape::CreateGreen => ContextCall::CreateGreen { green: result, ordinal: ordinal(2) },
            Shape::DestroyGreen => ContextCall::DestroyGreen { green: first },
            Shape::SetUnlessNull if first == 0 => return None,
            Shape::SetContext | Shape::SetUnlessNull => ContextCall::Set { context: first },
            Shape::PushContext => ContextCall::Push { context: first },
            Shape::PopContext => ContextCall::Pop,
            Shape::SetDevice => ContextCall::SetDevice { ordinal: ordinal(0) },
            _ => return None,
        })
    }
}
