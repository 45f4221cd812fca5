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

// Imports (IPC handles, shareable handles, pool pointers, graphics resources) add no memory, and so
// have no row.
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
        "cuMemHostRegister" | "cuMemHostRegister_v2" => Register,
        "cuMemHostUnregister" => Unregister,
        "cuMemCreate" => Create,
        "cuMemMap" => Map,
        "cuMemUnmap" => Unmap,
        "cuMemRetainAllocationHandle" => Retain,
        "cuMemRelease" => Release(0),
        "cuMemExportToShareableHandle" => Export,
        "cuMemPoolCreate" => CreatePool,
        "cuDeviceGetDefaultMemPool" => DevicePool { is_default: true },
        "cuDeviceGetMemPool" => DevicePool { is_default: false },
        "cuDeviceSetMemPool" => SetDevicePool,
        "cuMemGetDefaultMemPool" => LocationPool { is_default: true },
        "cuMemGetMemPool" => LocationPool { is_default: false },
        "cuMemSetMemPool" => SetLocationPool,
        "cuMemPoolSetAttribute" => SetPoolAttribute,
        "cuMemPoolTrimTo" => TrimPool,
        "cuMemPoolDestroy" => DestroyPool,
        "cuStreamCreate" | "cuStreamCreateWithPriority" => CreateStream,
        "cuStreamDestroy" | "cuStreamDestroy_v2" => Forget,
        "cuStreamBeginCapture" | "cuStreamBeginCapture_ptsz" => BeginCapture,
        "cuStreamBeginCapture_v2" | "cuStreamBeginCapture_v2_ptsz" => BeginCapture,
        "cuStreamBeginCaptureToGraph" | "cuStreamBeginCaptureToGraph_ptsz" => BeginCapture,
        "cuStreamBeginRecaptureToGraph" | "cuStreamBeginRecaptureToGraph_ptsz" => BeginCapture,
        "cuStreamEndCapture" | "cuStreamEndCapture_ptsz" => EndCapture,
        "cuGraphAddNode" => AddNode(4),
        "cuGraphAddNode_v2" | "cuGraphAddNode_v3" => AddNode(5),
        "cuDevicePrimaryCtxRetain" => RetainPrimary,
        "cuDevicePrimaryCtxRelease" | "cuDevicePrimaryCtxRelease_v2" => ReleasePrimary,
        "cuDevicePrimaryCtxReset" | "cuDevicePrimaryCtxReset_v2" => ResetPrimary,
        "cuCtxCreate" | "cuCtxCreate_v2" => CreateContext(2),
        "cuGLCtxCreate" | "cuGLCtxCreate_v2" | "cuVDPAUCtxCreate" | "cuVDPAUCtxCreate_v2" => CreateContext(2),
        "cuCtxCreate_v3" => CreateContext(4),
        "cuCtxCreate_v4" => CreateContext(3),
        "cuGreenCtxCreate" => CreateGreen,
        "cuGreenCtxDestroy" => DestroyGreen,
        "cuCtxFromGreenCtx" | "cuGreenCtxStreamCreate" => AliasHandle,
        "cuCtxDestroy" | "cuCtxDestroy_v2" | "cuCtxDetach" => DestroyContext,
        "cuCtxSetCurrent" => SetContext,
        "cuCtxPushCurrent" | "cuCtxPushCurrent_v2" => PushContext,
        "cuCtxPopCurrent" | "cuCtxPopCurrent_v2" => PopContext,
        "cuDeviceGetUuid" | "cuDeviceGetUuid_v2" => Identify,
        "cuGraphAddMemAllocNode" | "cuMemMapArrayAsync" | "cuMemMapArrayAsync_ptsz" => Unmodelled,
        "cuCtxAttach" | "cuCheckpointProcessCheckpoint" | "cuCheckpointProcessRestore" => Unmodelled,
        // The forms with 32-bit sizes and addresses.
        "cuMemAlloc" | "cuMemAllocPitch" | "cuMemAllocHost" | "cuMemFree" => Unmodelled,
        "cuArrayCreate" | "cuArray3DCreate" => Unmodelled,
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
        "cudaDeviceGetDefaultMemPool" => DevicePool { is_default: true },
        "cudaDeviceGetMemPool" => DevicePool { is_default: false },
        "cudaDeviceSetMemPool" => SetDevicePool,
        "cudaMemGetDefaultMemPool" => LocationPool { is_default: true },
        "cudaMemGetMemPool" => LocationPool { is_default: false },
        "cudaMemSetMemPool" => SetLocationPool,
        "cudaMemPoolSetAttribute" => SetPoolAttribute,
        "cudaMemPoolTrimTo" => TrimPool,
        "cudaMemPoolDestroy" => DestroyPool,
        "cudaStreamCreate" | "cudaStreamCreateWithFlags" | "cudaStreamCreateWithPriority" => CreateStream,
        "cudaStreamDestroy" => Forget,
        "cudaStreamBeginCapture" | "cudaStreamBeginCapture_ptsz" => BeginCapture,
        "cudaStreamBeginCaptureToGraph" | "cudaStreamBeginCaptureToGraph_ptsz" => BeginCapture,
        "cudaStreamBeginRecaptureToGraph" | "cudaStreamBeginRecaptureToGraph_ptsz" => BeginCapture,
        "cudaStreamEndCapture" | "cudaStreamEndCapture_ptsz" => EndCapture,
        "cudaGreenCtxCreate" => AliasOrdinal(2),
        "cudaExecutionCtxStreamCreate" => AliasHandle,
        "cudaSetDevice" => SetDevice,
        "cudaDeviceReset" | "cudaThreadExit" => ResetCurrent,
        "cudaMalloc3D" | "cudaMalloc3DArray" | "cudaMallocMipmappedArray" => Unmodelled,
        "cudaGraphAddNode_v2" => AddNode(5),
        // `cudaGraphAddNode` has different arguments in versions 12 and 13.
        "cudaGraphAddMemAllocNode" | "cudaGraphAddNode" => Unmodelled,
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
        "hipMipmappedArrayCreate" => DeepArray { is_mipmapped: true },
        "hipFree" | "hipHostFree" | "hipFreeHost" | "hipFreeAsync" => Free(0),
        "hipFreeArray" | "hipArrayDestroy" | "hipFreeMipmappedArray" | "hipMipmappedArrayDestroy" => Free(0),
        "hipHostRegister" => Register,
        "hipHostUnregister" => Unregister,
        "hipMemCreate" => Create,
        "hipMemMap" => Map,
        "hipMemUnmap" => Unmap,
        "hipMemRetainAllocationHandle" => Retain,
        "hipMemRelease" => Release(0),
        "hipMemExportToShareableHandle" => Export,
        "hipMemPoolCreate" => CreatePool,
        "hipDeviceGetDefaultMemPool" => DevicePool { is_default: true },
        "hipDeviceGetMemPool" => DevicePool { is_default: false },
        "hipDeviceSetMemPool" => SetDevicePool,
        "hipMemGetDefaultMemPool" => LocationPool { is_default: true },
        "hipMemGetMemPool" => LocationPool { is_default: false },
        "hipMemSetMemPool" => SetLocationPool,
        "hipMemPoolSetAttribute" => SetPoolAttribute,
        "hipMemPoolTrimTo" => TrimPool,
        "hipMemPoolDestroy" => DestroyPool,
        "hipStreamCreate" | "hipStreamCreateWithFlags" | "hipStreamCreateWithPriority" => CreateStream,
        "hipExtStreamCreateWithCUMask" => CreateStream,
        "hipStreamDestroy" => Forget,
        "hipStreamBeginCapture" | "hipStreamBeginCapture_spt" | "hipStreamBeginCaptureToGraph" => BeginCapture,
        "hipStreamEndCapture" | "hipStreamEndCapture_spt" => EndCapture,
        "hipGraphAddNode" => AddNode(4),
        "hipSetDevice" => SetDevice,
        "hipDeviceReset" => ResetCurrent,
        "hipDevicePrimaryCtxRetain" => AliasOrdinal(1),
        // A context is only a name for a device: creating or popping one leaves the thread where it is.
        "hipCtxCreate" => AliasOrdinal(2),
        "hipCtxSetCurrent" | "hipCtxPushCurrent" => SetUnlessNull,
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
        "zeContextDestroy" => MayFree,
        "zeImageCreate" => Unmodelled,
    }
}

const _: () = assert!(CATALOG.len() <= u8::MAX as usize, "a cookie has one byte for the row");
