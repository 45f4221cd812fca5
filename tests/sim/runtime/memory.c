// Forwards the runtime's memory calls to the driver's exports.
#include <string.h>

#include "runtime.h"

static int allocate(void **address, size_t bytes) {
    CUdeviceptr allocated = 0;
    int result = bytes ? DRIVER(cuMemAlloc_v2)(&allocated, bytes) : CUDA_SUCCESS;
    // Unlike the driver, the runtime leaves the pointer alone on failure.
    if (result == CUDA_SUCCESS) *address = (void *)allocated;
    return result;
}

PUBLIC int cudaMalloc(void **address, size_t bytes) {
    return WITH_CONTEXT(allocate(address, bytes));
}

PUBLIC int cudaMallocPitch(void **address, size_t *pitch_bytes, size_t width_bytes, size_t rows) {
    return WITH_CONTEXT(
        DRIVER(cuMemAllocPitch_v2)((CUdeviceptr *)address, pitch_bytes, width_bytes, rows, 4));
}

PUBLIC int cudaMallocManaged(void **address, size_t bytes, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemAllocManaged)((CUdeviceptr *)address, bytes, flags));
}

PUBLIC int cudaFree(void *address) {
    return WITH_CONTEXT(address ? DRIVER(cuMemFree_v2)((CUdeviceptr)address) : CUDA_SUCCESS);
}

PUBLIC int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    return WITH_CONTEXT(DRIVER(cuMemGetInfo_v2)(free_bytes, total_bytes));
}

PUBLIC int cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemHostAlloc)(address, bytes, flags));
}

PUBLIC int cudaMallocHost(void **address, size_t bytes) {
    return WITH_CONTEXT(DRIVER(cuMemHostAlloc)(address, bytes, 0));
}

PUBLIC int cudaFreeHost(void *address) { return WITH_CONTEXT(DRIVER(cuMemFreeHost)(address)); }

PUBLIC int cudaHostRegister(void *address, size_t bytes, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemHostRegister_v2)(address, bytes, flags));
}

PUBLIC int cudaHostUnregister(void *address) {
    return WITH_CONTEXT(DRIVER(cuMemHostUnregister)(address));
}

PUBLIC int cudaMallocAsync(void **address, size_t bytes, CUstream stream) {
    return WITH_CONTEXT(DRIVER(cuMemAllocAsync)((CUdeviceptr *)address, bytes, stream));
}

PUBLIC int cudaMallocAsync_ptsz(void **address, size_t bytes, CUstream stream) {
    return WITH_CONTEXT(DRIVER(cuMemAllocAsync_ptsz)((CUdeviceptr *)address, bytes, stream));
}

PUBLIC int cudaMallocFromPoolAsync(void **address, size_t bytes, CUmemoryPool pool,
                                   CUstream stream) {
    return WITH_CONTEXT(
        DRIVER(cuMemAllocFromPoolAsync)((CUdeviceptr *)address, bytes, pool, stream));
}

PUBLIC int cudaFreeAsync(void *address, CUstream stream) {
    return WITH_CONTEXT(DRIVER(cuMemFreeAsync)((CUdeviceptr)address, stream));
}

PUBLIC int cudaFreeAsync_ptsz(void *address, CUstream stream) {
    return WITH_CONTEXT(DRIVER(cuMemFreeAsync_ptsz)((CUdeviceptr)address, stream));
}

PUBLIC int cudaDeviceGetDefaultMemPool(CUmemoryPool *pool, int ordinal) {
    return WITH_DRIVER(DRIVER(cuDeviceGetDefaultMemPool)(pool, ordinal));
}

PUBLIC int cudaMemPoolGetAttribute(CUmemoryPool pool, int attribute, void *value) {
    return WITH_DRIVER(DRIVER(cuMemPoolGetAttribute)(pool, attribute, value));
}

PUBLIC int cudaMemPoolSetAttribute(CUmemoryPool pool, int attribute, void *value) {
    return WITH_DRIVER(DRIVER(cuMemPoolSetAttribute)(pool, attribute, value));
}

PUBLIC int cudaMemPoolTrimTo(CUmemoryPool pool, size_t keep_bytes) {
    return WITH_DRIVER(DRIVER(cuMemPoolTrimTo)(pool, keep_bytes));
}

static int pointer_attribute(const void *address, int attribute, int fallback) {
    int value;
    int result = DRIVER(cuPointerGetAttribute)(&value, attribute, (CUdeviceptr)address);
    return result == CUDA_SUCCESS ? value : fallback;
}

static int memory_type(const void *address) {
    return pointer_attribute(address, POINTER_MEMORY_TYPE, MEMORY_UNREGISTERED);
}

struct pointer_attributes {
    int type, ordinal;
    const void *on_device, *on_host;
};

PUBLIC int cudaPointerGetAttributes(struct pointer_attributes *attributes, const void *address) {
    enum { INVALID_ORDINAL = -2 };
    int type =
        pointer_attribute(address, POINTER_IS_MANAGED, 0) ? MEMORY_MANAGED : memory_type(address);
    *attributes = (struct pointer_attributes){
        .type = type,
        .ordinal = pointer_attribute(address, POINTER_ORDINAL, INVALID_ORDINAL),
        .on_device = type == MEMORY_UNREGISTERED ? NULL : address,
        .on_host = type == MEMORY_DEVICE ? NULL : address,
    };
    return CUDA_SUCCESS;
}

// Device memory stores nothing, and reads as zeros.
static int copy(void *to, const void *from, size_t bytes) {
    if (memory_type(to) == MEMORY_DEVICE) return CUDA_SUCCESS;
    if (memory_type(from) == MEMORY_DEVICE)
        memset(to, 0, bytes);
    else
        memmove(to, from, bytes);
    return CUDA_SUCCESS;
}

PUBLIC int cudaMemcpy(void *to, const void *from, size_t bytes, int direction) {
    return WITH_CONTEXT(copy(to, from, bytes));
}

PUBLIC int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction,
                           CUstream stream) {
    return WITH_CONTEXT(copy(to, from, bytes));
}
