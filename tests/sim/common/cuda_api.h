// The parts of CUDA's binary interface that the simulator implements and the workloads call.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MIB (UINT64_C(1) << 20)

typedef uint64_t CUdeviceptr;
typedef uint64_t CUmemHandle;
typedef struct context *CUcontext;
typedef struct stream *CUstream;
typedef struct pool *CUmemoryPool;

// The driver and the runtime number these alike.
enum {
    CUDA_SUCCESS = 0,
    CUDA_INVALID_VALUE = 1,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_NOT_INITIALIZED = 3,
    CUDA_INSUFFICIENT_DRIVER = 35,
    CUDA_NO_DEVICE = 100,
    CUDA_INVALID_DEVICE = 101,
    CUDA_INVALID_CONTEXT = 201,
    CUDA_ALREADY_REGISTERED = 712,
    CUDA_NOT_SUPPORTED = 801,
};

enum { ALLOCATION_PINNED = 1, ALLOCATION_MANAGED = 2 };
enum { LOCATION_DEVICE = 1, LOCATION_HOST = 2, LOCATION_HOST_NUMA = 3, LOCATION_HOST_CURRENT = 4 };
enum { POINTER_CONTEXT = 1, POINTER_MEMORY_TYPE = 2, POINTER_IS_MANAGED = 8, POINTER_ORDINAL = 9 };
enum { MEMORY_UNREGISTERED, MEMORY_HOST, MEMORY_DEVICE, MEMORY_MANAGED };

// CUmemPoolProps starts with the same four fields.
typedef struct {
    int type, handle_types, location_type, location_id;
    uint64_t rest[2];
} CUmemAllocationProp;

typedef struct {
    size_t width, height;
    int format;
    unsigned channels;
} CUarrayDescriptor;

typedef struct {
    size_t width, height, depth;
    int format;
    unsigned channels, flags;
} CUarray3DDescriptor;

int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found);

int cuDeviceGetCount(int *count);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetName(char *name, int length, int ordinal);
int cuDeviceGetUuid(uint8_t *uuid, int ordinal);
int cuDeviceGetUuid_v2(uint8_t *uuid, int ordinal);
int cuDeviceGetPCIBusId(char *id, int length, int ordinal);
int cuDeviceTotalMem_v2(size_t *bytes, int ordinal);
int cuDeviceGetAttribute(int *value, int attribute, int ordinal);

int cuDevicePrimaryCtxRetain(CUcontext *context, int ordinal);
int cuDevicePrimaryCtxRelease_v2(int ordinal);
int cuDevicePrimaryCtxReset(int ordinal);
int cuDevicePrimaryCtxReset_v2(int ordinal);
int cuCtxCreate_v2(CUcontext *context, unsigned flags, int ordinal);
int cuCtxDestroy_v2(CUcontext context);
int cuCtxGetCurrent(CUcontext *context);
int cuCtxSetCurrent(CUcontext context);
int cuCtxPushCurrent_v2(CUcontext context);
int cuCtxPopCurrent_v2(CUcontext *context);
int cuCtxGetDevice(int *ordinal);
int cuCtxSynchronize(void);

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes);
int cuMemAlloc_v2(CUdeviceptr *address, size_t bytes);
int cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch_bytes, size_t width_bytes, size_t rows,
                       unsigned element_bytes);
int cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags);
int cuMemFree_v2(CUdeviceptr address);
int cuArrayCreate_v2(void **array, const CUarrayDescriptor *shape);
int cuArray3DCreate_v2(void **array, const CUarray3DDescriptor *shape);
int cuArrayDestroy(void *array);
int cuMipmappedArrayCreate(void **array, const CUarray3DDescriptor *shape, unsigned levels);
int cuMipmappedArrayDestroy(void *array);
int cuPointerGetAttribute(void *value, int attribute, CUdeviceptr address);

int cuMemHostAlloc(void **address, size_t bytes, unsigned flags);
int cuMemAllocHost_v2(void **address, size_t bytes);
int cuMemFreeHost(void *address);
int cuMemHostRegister_v2(void *address, size_t bytes, unsigned flags);
int cuMemHostUnregister(void *address);

int cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                        uint64_t flags);
int cuMemCreate(CUmemHandle *handle, size_t bytes, const CUmemAllocationProp *where,
                uint64_t flags);
int cuMemImportFromShareableHandle(CUmemHandle *handle, void *shared, int type);
int cuMemRelease(CUmemHandle handle);
int cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, uint64_t flags);
int cuMemUnmap(CUdeviceptr address, size_t bytes);
int cuMemRetainAllocationHandle(CUmemHandle *handle, void *address);

int cuDeviceGetDefaultMemPool(CUmemoryPool *pool, int ordinal);
int cuMemPoolCreate(CUmemoryPool *pool, const CUmemAllocationProp *where);
int cuMemPoolGetAttribute(CUmemoryPool pool, int attribute, void *value);
int cuMemPoolSetAttribute(CUmemoryPool pool, int attribute, void *value);
int cuMemPoolTrimTo(CUmemoryPool pool, size_t keep_bytes);
int cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream);
int cuMemAllocAsync_ptsz(CUdeviceptr *address, size_t bytes, CUstream stream);
int cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream);
int cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream);
int cuMemFreeAsync(CUdeviceptr address, CUstream stream);
int cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream);

int cuStreamCreate(CUstream *stream, unsigned flags);
int cuStreamDestroy_v2(CUstream stream);
int cuStreamBeginCapture_v2(CUstream stream, int mode);
int cuStreamEndCapture(CUstream stream, void **graph);
int cuStreamSynchronize(CUstream stream);
int cuMemsetD8_v2(CUdeviceptr address, unsigned char value, size_t bytes);
// Eleven arguments in CUDA, none of which a kernel that does nothing needs.
int cuLaunchKernel(void);

int cudaSetDevice(int ordinal);
int cudaDeviceReset(void);
int cudaDeviceSynchronize(void);
int cudaMalloc(void **address, size_t bytes);
int cudaMallocPitch(void **address, size_t *pitch_bytes, size_t width_bytes, size_t rows);
int cudaMallocManaged(void **address, size_t bytes, unsigned flags);
int cudaMallocAsync(void **address, size_t bytes, CUstream stream);
int cudaMallocAsync_ptsz(void **address, size_t bytes, CUstream stream);
int cudaMallocHost(void **address, size_t bytes);
int cudaHostAlloc(void **address, size_t bytes, unsigned flags);
int cudaHostRegister(void *address, size_t bytes, unsigned flags);
int cudaHostUnregister(void *address);
int cudaFree(void *address);
int cudaFreeAsync(void *address, CUstream stream);
int cudaFreeAsync_ptsz(void *address, CUstream stream);
int cudaFreeHost(void *address);
