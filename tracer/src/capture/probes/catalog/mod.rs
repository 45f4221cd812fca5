//! The driver and runtime functions that are probed. A new allocator is a row here.

mod layouts;
mod shape;

use std::path::Path;

use crate::model::{call::MemoryKind, host::Vendor};
use shape::Shape;

/// A kind of library.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Layer {
    /// NVIDIA's `libcuda`.
    Driver,
    /// NVIDIA's `libcudart`, which is probed only where the driver is not.
    Runtime,
    Hip,
    LevelZero,
}

impl Layer {
    pub const ALL: [Self; 4] = [Self::Driver, Self::Runtime, Self::Hip, Self::LevelZero];

    /// A file that exports this is taken for the layer, whatever its name.
    pub fn hallmark(self) -> &'static str {
        match self {
            Self::Driver => "cuMemAlloc_v2",
            Self::Runtime => "cudaMalloc",
            Self::Hip => "hipMalloc",
            Self::LevelZero => "zeMemAllocDevice",
        }
    }

    /// By its usual name, for a file that has not been read or cannot be.
    pub fn named(path: &Path) -> Option<Self> {
        let names = [
            ("libcuda.so", Self::Driver),
            ("libamdhip64.so", Self::Hip),
            ("libze_loader.so", Self::LevelZero),
        ];
        let name = path.file_name()?.as_encoded_bytes();
        names.into_iter().find(|(start, _)| name.starts_with(start.as_bytes())).map(|(_, layer)| layer)
    }

    pub fn vendor(self) -> Vendor {
        match self {
            Self::Driver | Self::Runtime => Vendor::Nvidia,
            Self::Hip => Vendor::Amd,
            Self::LevelZero => Vendor::Intel,
        }
    }
}

pub struct Function {
    pub symbol: &'static str,
    pub layer: Layer,
    shape: Shape,
}

macro_rules! catalog {
    ($($layer:ident { $($($symbol:literal)|+ => $shape:expr,)* })*) => {
        pub const CATALOG: &[Function] = {
            use {MemoryKind::*, Shape::*};
            &[$($($(Function { symbol: $symbol, layer: Layer::$layer, shape: $shape },)+)*)*]
        };
    };
}

// Imports (IPC handles, shareable handles, pool pointers) add no memory, and so have no row.
catalog! {
    Driver {
        "cuInit" => Initialise,
        "cuMemAlloc_v2" => Allocate(Device),
        "cuMemAllocPitch_v2" => AllocatePitched,
        "cuMemAllocManaged" => Allocate(Managed),
        "cuMemHostAlloc" | "cuMemAllocHost_v2" => Allocate(Pinned),
        "cuMemAllocAsync" | "cuMemAllocAsync_ptsz" => AllocateOnStream,
        "cuMemAllocFromPoolAsync" | "cuMemAllocFromPoolAsync_ptsz" => AllocateFromPool,
        "cuArrayCreate_v2" => FlatArray,
        "cuArray3DCreate_v2" => DeepArray { is_mipmapped: false },
        "cuMipmappedArrayCreate" => DeepArray { is_mipmapped: true },
        "cuMemFree_v2" | "cuMemFreeHost" | "cuMemFreeAsync" | "cuMemFreeAsync_ptsz" => Free(0),
        "cuArrayDestroy" | "cuMipmappedArrayDestroy" => Free(0),
        "cuMemHostRegister_v2" => Register,
        "cuMemHostUnregister" => Unregister,
        "cuMemCreate" => Create,
        "cuMemMap" => Map,
        "cuMemUnmap" => Unmap,
        "cuMemRetainAllocationHandle" => Retain,
        "cuMemRelease" => Release(0),
        "cuMemPoolCreate" => CreatePool,
        "cuDeviceGetDefaultMemPool" | "cuDeviceGetMemPool" => NamePool,
        "cuMemPoolSetAttribute" => SetPoolAttribute,
        "cuMemPoolTrimTo" | "cuMemPoolDestroy" => TrimPool,
        "cuStreamCreate" | "cuStreamCreateWithPriority" => CreateStream,
        "cuStreamDestroy_v2" => Forget,
        "cuStreamBeginCapture_v2" | "cuStreamBeginCapture_v2_ptsz" => BeginCapture,
        "cuStreamBeginCaptureToGraph" | "cuStreamBeginCaptureToGraph_ptsz" => BeginCapture,
        "cuStreamEndCapture" | "cuStreamEndCapture_ptsz" => EndCapture,
        "cuGraphAddMemAllocNode" => Unmodelled,
        "cuDevicePrimaryCtxRetain" => RetainPrimary,
        "cuDevicePrimaryCtxRelease" | "cuDevicePrimaryCtxRelease_v2" => ReleasePrimary,
        "cuDevicePrimaryCtxReset" | "cuDevicePrimaryCtxReset_v2" => ResetPrimary,
        "cuCtxCreate_v2" => CreateContext(2),
        "cuCtxCreate_v3" => CreateContext(4),
        "cuCtxCreate_v4" => CreateContext(3),
        "cuGreenCtxCreate" => AliasOrdinal(2),
        "cuCtxFromGreenCtx" => AliasHandle,
        "cuCtxDestroy" | "cuCtxDestroy_v2" | "cuCtxDetach" => DestroyContext,
        "cuCtxSetCurrent" => SetContext,
        "cuCtxPushCurrent" | "cuCtxPushCurrent_v2" => PushContext,
        "cuCtxPopCurrent" | "cuCtxPopCurrent_v2" => PopContext,
        "cuDeviceGetUuid" | "cuDeviceGetUuid_v2" => Identify,
    }
    Runtime {
        "cudaMalloc" => Allocate(Device),
        "cudaMallocPitch" => AllocatePitched,
        "cudaMallocManaged" => Allocate(Managed),
        "cudaHostAlloc" | "cudaMallocHost" => Allocate(Pinned),
        "cudaMallocAsync" | "cudaMallocAsync_ptsz" => AllocateOnStream,
        "cudaMallocFromPoolAsync" | "cudaMallocFromPoolAsync_ptsz" => AllocateFromPool,
        "cudaMallocArray" => ChannelArray,
        "cudaFree" | "cudaFreeHost" | "cudaFreeAsync" | "cudaFreeAsync_ptsz" | "cudaFreeArray" => Free(0),
        "cudaHostRegister" => Register,
        "cudaHostUnregister" => Unregister,
        "cudaMemPoolCreate" => CreatePool,
        "cudaDeviceGetDefaultMemPool" => NamePool,
        "cudaMemPoolSetAttribute" => SetPoolAttribute,
        "cudaMemPoolTrimTo" => TrimPool,
        "cudaSetDevice" => SetDevice,
        "cudaDeviceReset" => ResetCurrent,
        "cudaMalloc3D" | "cudaMalloc3DArray" | "cudaMallocMipmappedArray" => Unmodelled,
    }
    Hip {
        "hipMalloc" | "hipExtMallocWithFlags" => Allocate(Device),
        "hipMallocPitch" | "hipMemAllocPitch" => AllocatePitched,
        "hipMallocManaged" => Allocate(Managed),
        "hipHostMalloc" | "hipHostAlloc" | "hipMallocHost" | "hipMemAllocHost" => Allocate(Pinned),
        "hipMallocAsync" => AllocateOnStream,
        "hipMallocFromPoolAsync" => AllocateFromPool,
        "hipMallocArray" => ChannelArray,
        "hipArrayCreate" => FlatArray,
        "hipArray3DCreate" => DeepArray { is_mipmapped: false },
        "hipFree" | "hipHostFree" | "hipFreeHost" | "hipFreeAsync" | "hipFreeArray" | "hipArrayDestroy" => Free(0),
        "hipHostRegister" => Register,
        "hipHostUnregister" => Unregister,
        "hipMemCreate" => Create,
        "hipMemMap" => Map,
        "hipMemUnmap" => Unmap,
        "hipMemRetainAllocationHandle" => Retain,
        "hipMemRelease" => Release(0),
        "hipMemPoolCreate" => CreatePool,
        "hipDeviceGetDefaultMemPool" | "hipDeviceGetMemPool" => NamePool,
        "hipMemPoolSetAttribute" => SetPoolAttribute,
        "hipMemPoolTrimTo" | "hipMemPoolDestroy" => TrimPool,
        "hipStreamCreate" | "hipStreamCreateWithFlags" | "hipStreamCreateWithPriority" => CreateStream,
        "hipStreamDestroy" => Forget,
        "hipStreamBeginCapture" => BeginCapture,
        "hipStreamEndCapture" => EndCapture,
        "hipSetDevice" => SetDevice,
        "hipDeviceReset" => ResetCurrent,
        "hipDevicePrimaryCtxRetain" => AliasOrdinal(1),
        "hipCtxCreate" => CreateContext(2),
        "hipCtxSetCurrent" => SetContext,
        "hipCtxPushCurrent" => PushContext,
        "hipCtxPopCurrent" => PopContext,
        "hipMalloc3D" | "hipMalloc3DArray" | "hipMallocMipmappedArray" | "hipGraphAddMemAllocNode" => Unmodelled,
    }
    LevelZero {
        "zeInit" | "zeInitDrivers" => Initialise,
        "zeMemAllocDevice" => ZeroDevice,
        "zeMemAllocHost" => ZeroHost,
        "zeMemAllocShared" => ZeroShared,
        "zeMemFree" => Free(1),
        "zeMemFreeExt" => Free(2),
        "zePhysicalMemCreate" => ZeroPhysical,
        "zePhysicalMemDestroy" => Release(1),
        "zeDevicePciGetPropertiesExt" => ZeroLocate,
        "zeImageCreate" => Unmodelled,
    }
}

const _: () = assert!(CATALOG.len() <= u8::MAX as usize, "a cookie has one byte for the row");
