// Allocates and registers page-locked host memory, which is real and resident.
#include <sys/mman.h>

#include "driver.h"

static bool add(void *address, size_t bytes, enum region_kind kind) {
    return region_add((struct region){
        .address = (uint64_t)address,
        .bytes = bytes,
        .kind = kind,
        .ordinal = context_current()->ordinal,
        .context = context_current(),
    });
}

static int allocate(void **address, size_t bytes) {
    *address = NULL;
    if (!context_current()) return CUDA_INVALID_CONTEXT;
    if (bytes == 0) return CUDA_SUCCESS;
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (pages == MAP_FAILED) return CUDA_OUT_OF_MEMORY;
    add(pages, bytes, PINNED);
    *address = pages;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemHostAlloc, (void **address, size_t bytes, unsigned flags),
            (address, bytes, flags)) {
    return allocate(address, bytes);
}

DRIVER_CALL(cuMemAllocHost_v2, (void **address, size_t bytes), (address, bytes)) {
    return allocate(address, bytes);
}

DRIVER_CALL(cuMemFreeHost, (void *address), (address)) {
    return address ? region_free(region_starting((uint64_t)address, PINNED)) : CUDA_SUCCESS;
}

DRIVER_CALL(cuMemHostRegister_v2, (void *address, size_t bytes, unsigned flags),
            (address, bytes, flags)) {
    if (!context_current()) return CUDA_INVALID_CONTEXT;
    if (!address || bytes == 0) return CUDA_INVALID_VALUE;
    return add(address, bytes, REGISTERED) ? CUDA_SUCCESS : CUDA_ALREADY_REGISTERED;
}

DRIVER_CALL(cuMemHostUnregister, (void *address), (address)) {
    return region_free(region_starting((uint64_t)address, REGISTERED));
}
