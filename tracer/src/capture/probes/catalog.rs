//! The driver and runtime functions that are probed, and what a call to each one means.

use tracer_common::cookie::{CallCookie, Fetch};

use crate::model::call::{Call, ContextCall, Failure, MemoryKind};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Layer {
    Driver,
    Runtime,
}

/// A function's signature, as far as it matters.
#[derive(Clone, Copy, Debug)]
enum Shape {
    Initialise,
    /// `(*address, bytes)`
    Allocate(MemoryKind),
    /// `(*address, *pitch, width, height)`
    AllocatePitched,
    /// `(address)`
    Free,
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
    /// `(handle)`
    Release,
    /// `(*context, ordinal)`
    RetainPrimary,
    /// `(ordinal)`
    ReleasePrimary,
    /// `(ordinal)`
    ResetPrimary,
    /// `(*context, ...)`, with the ordinal in this argument.
    CreateContext(usize),
    /// `(context)`
    DestroyContext,
    /// `(context)`
    SetContext,
    /// `(context)`
    PushContext,
    PopContext,
    /// `(ordinal)`
    SetDevice,
    /// `(*uuid, ordinal)`
    Identify,
    /// `(pool, attribute, *value)`
    SetPoolAttribute,
    TrimPool,
    Unmodelled,
}

pub struct Function {
    pub symbol: &'static str,
    shape: Shape,
}

macro_rules! catalog {
    ($($($symbol:literal)|+ => $shape:expr,)*) => {
        pub const CATALOG: &[Function] = {
            use {MemoryKind::*, Shape::*};
            &[$($(Function { symbol: $symbol, shape: $shape },)+)*]
        };
    };
}

catalog! {
    "cuInit" => Initialise,
    "cuMemAlloc_v2" | "cudaMalloc" => Allocate(Device),
    "cuMemAllocPitch_v2" | "cudaMallocPitch" => AllocatePitched,
    "cuMemAllocManaged" | "cudaMallocManaged" => Allocate(Managed),
    "cuMemHostAlloc" | "cuMemAllocHost_v2" | "cudaHostAlloc" | "cudaMallocHost" => Allocate(Pinned),
    "cuMemFree_v2" | "cuMemFreeHost" | "cudaFree" | "cudaFreeHost" => Free,
    "cuMemHostRegister_v2" | "cudaHostRegister" => Register,
    "cuMemHostUnregister" | "cudaHostUnregister" => Unregister,
    "cuMemCreate" => Create,
    "cuMemMap" => Map,
    "cuMemUnmap" => Unmap,
    "cuMemRetainAllocationHandle" => Retain,
    "cuMemRelease" => Release,
    "cuDevicePrimaryCtxRetain" => RetainPrimary,
    "cuDevicePrimaryCtxRelease" | "cuDevicePrimaryCtxRelease_v2" => ReleasePrimary,
    "cuDevicePrimaryCtxReset" | "cuDevicePrimaryCtxReset_v2" => ResetPrimary,
    "cuCtxCreate_v2" => CreateContext(2),
    "cuCtxCreate_v3" => CreateContext(4),
    "cuCtxCreate_v4" => CreateContext(3),
    "cuCtxDestroy" | "cuCtxDestroy_v2" => DestroyContext,
    "cuCtxSetCurrent" => SetContext,
    "cuCtxPushCurrent" | "cuCtxPushCurrent_v2" => PushContext,
    "cuCtxPopCurrent" | "cuCtxPopCurrent_v2" => PopContext,
    "cudaSetDevice" => SetDevice,
    "cuDeviceGetUuid" | "cuDeviceGetUuid_v2" => Identify,
    "cuMemAllocAsync" | "cuMemAllocAsync_ptsz" | "cudaMallocAsync" | "cudaMallocAsync_ptsz" => Allocate(Pooled),
    "cuMemFreeAsync" | "cuMemFreeAsync_ptsz" | "cudaFreeAsync" | "cudaFreeAsync_ptsz" => Free,
    "cuMemPoolSetAttribute" | "cudaMemPoolSetAttribute" => SetPoolAttribute,
    "cuMemPoolTrimTo" | "cudaMemPoolTrimTo" => TrimPool,
    "cuMemAllocFromPoolAsync" | "cuMemAllocFromPoolAsync_ptsz" => Unmodelled,
    "cuArrayCreate_v2" | "cuArray3DCreate_v2" | "cuMipmappedArrayCreate" | "cuGraphAddMemAllocNode" => Unmodelled,
    "cudaMallocFromPoolAsync" | "cudaMallocFromPoolAsync_ptsz" => Unmodelled,
    "cudaMalloc3D" | "cudaMallocArray" | "cudaMalloc3DArray" | "cudaMallocMipmappedArray" | "cudaDeviceReset" => Unmodelled,
}

/// Where `CUmemAllocationProp` has its location: a type and then an id, four bytes each.
const LOCATION_OFFSET: u8 = 8;

/// The attribute that says how much freed memory a pool keeps across a sync.
const RELEASE_THRESHOLD: u32 = 4;

impl Layer {
    /// A file that exports this is taken for the layer, whatever its name.
    pub fn hallmark(self) -> &'static str {
        match self {
            Self::Driver => "cuMemAlloc_v2",
            Self::Runtime => "cudaMalloc",
        }
    }
}

impl Function {
    pub fn layer(&self) -> Layer {
        if self.symbol.starts_with("cuda") { Layer::Runtime } else { Layer::Driver }
    }

    /// Memory is counted from the return of the call that takes it to the entry of the call that
    /// frees it, so that an address which another thread reuses stays in order.
    pub fn cookie(&self, row: usize, attachment: u16) -> CallCookie {
        const RETURN: u8 = CallCookie::AT_RETURN;
        const GROW: u8 = RETURN | CallCookie::GROWS;
        const NOTHING: Fetch = Fetch::NOTHING;
        let fetch = |argument, offset| Fetch { argument, offset };
        let (flags, fetches) = match self.shape {
            Shape::Initialise => (CallCookie::URGENT, [NOTHING; 2]),
            Shape::Allocate(_) => (GROW, [fetch(0, 0), NOTHING]),
            Shape::AllocatePitched => (GROW, [fetch(0, 0), fetch(1, 0)]),
            Shape::Create => (GROW, [fetch(0, 0), fetch(2, LOCATION_OFFSET)]),
            Shape::Free | Shape::Unmap | Shape::Release | Shape::ResetPrimary | Shape::DestroyContext => {
                (CallCookie::SHRINKS, [NOTHING; 2])
            }
            Shape::Register | Shape::Map | Shape::SetDevice => (RETURN, [NOTHING; 2]),
            Shape::Retain => (RETURN, [fetch(0, 0), NOTHING]),
            Shape::RetainPrimary | Shape::CreateContext(_) => {
                (RETURN | CallCookie::URGENT, [fetch(0, 0), NOTHING])
            }
            Shape::Identify => (RETURN, [fetch(0, 0), fetch(0, 8)]),
            Shape::SetPoolAttribute => (RETURN, [fetch(2, 0), NOTHING]),
            Shape::Unregister
            | Shape::TrimPool
            | Shape::ReleasePrimary
            | Shape::SetContext
            | Shape::PushContext
            | Shape::PopContext
            | Shape::Unmodelled => (0, [NOTHING; 2]),
        };
        let layer = if self.layer() == Layer::Runtime { CallCookie::RUNTIME } else { 0 };
        CallCookie { row: row as u8, flags: flags | layer, attachment, fetches }
    }

    /// None for a call that failed and so changed nothing, unless it was an allocation.
    pub fn meaning(&self, arguments: [u64; 5], fetched: [u64; 2], status: i32) -> Option<Call> {
        let ordinal = |index: usize| arguments[index] as u32;
        let [first, second, ..] = arguments;
        if status != 0 {
            let (kind, bytes, ordinal) = match self.shape {
                Shape::Allocate(kind) => (kind, second, None),
                Shape::AllocatePitched => {
                    (MemoryKind::Device, arguments[2].saturating_mul(arguments[3]), None)
                }
                Shape::Register => (MemoryKind::Pinned, second, None),
                Shape::Create => match located_ordinal(fetched[1]) {
                    None => (MemoryKind::Pinned, second, None),
                    ordinal => (MemoryKind::Device, second, ordinal),
                },
                _ => return None,
            };
            return Some(Call::Fail(Failure {
                function: self.symbol.into(),
                kind,
                bytes,
                error_code: status,
                ordinal,
            }));
        }
        Some(match self.shape {
            Shape::Initialise => Call::Initialise,
            Shape::Allocate(_) | Shape::AllocatePitched if fetched[0] == 0 => return None,
            Shape::Allocate(kind) => Call::Allocate { kind, address: fetched[0], bytes: second },
            Shape::AllocatePitched => Call::Allocate {
                kind: MemoryKind::Device,
                address: fetched[0],
                bytes: fetched[1].saturating_mul(arguments[3]),
            },
            Shape::Free => Call::Free { address: first },
            Shape::Register => Call::Register { address: first, bytes: second },
            Shape::Unregister => Call::Unregister { address: first },
            Shape::Create => {
                Call::Create { handle: fetched[0], bytes: second, ordinal: located_ordinal(fetched[1]) }
            }
            Shape::Map => Call::Map { address: first, bytes: second, handle: arguments[3] },
            Shape::Unmap => Call::Unmap { address: first, bytes: second },
            Shape::Retain => Call::Retain { address: second, handle: fetched[0] },
            Shape::Release => Call::Release { handle: first },
            Shape::RetainPrimary => {
                Call::Context(ContextCall::RetainPrimary { context: fetched[0], ordinal: ordinal(1) })
            }
            Shape::ReleasePrimary => Call::Context(ContextCall::ReleasePrimary { ordinal: ordinal(0) }),
            Shape::ResetPrimary => Call::Context(ContextCall::ResetPrimary { ordinal: ordinal(0) }),
            Shape::CreateContext(at) => {
                Call::Context(ContextCall::Create { context: fetched[0], ordinal: ordinal(at) })
            }
            Shape::DestroyContext => Call::Context(ContextCall::Destroy { context: first }),
            Shape::SetContext => Call::Context(ContextCall::Set { context: first }),
            Shape::PushContext => Call::Context(ContextCall::Push { context: first }),
            Shape::PopContext => Call::Context(ContextCall::Pop),
            Shape::SetDevice => Call::Context(ContextCall::SetDevice { ordinal: ordinal(0) }),
            Shape::Identify => Call::Identify { ordinal: ordinal(1), uuid: uuid_text(fetched) },
            Shape::SetPoolAttribute if ordinal(1) != RELEASE_THRESHOLD => return None,
            Shape::SetPoolAttribute => Call::KeepInPool { keeps: fetched[0] > 0 },
            Shape::TrimPool => Call::TrimPool,
            Shape::Unmodelled => Call::Unmodelled { function: self.symbol.into() },
        })
    }
}

/// The device that a `CUmemLocation` names; none for the host.
fn located_ordinal(location: u64) -> Option<u32> {
    let id = (location >> 32) as u32;
    match location as u32 {
        1 => Some(id),
        // Part of a device: the ordinal is the first byte.
        6 => Some(id & 0xff),
        _ => None,
    }
}

/// As NVML spells it.
fn uuid_text([first, second]: [u64; 2]) -> String {
    let hex = format!("{:016x}{:016x}", first.swap_bytes(), second.swap_bytes());
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

const _: () = assert!(CATALOG.len() <= u8::MAX as usize, "a cookie has one byte for the row");
