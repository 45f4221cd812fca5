// Gives the single-purpose workloads the few driver calls that they make.
#pragma once
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

#define DRIVER(name, ...) ((int (*)(__VA_ARGS__))dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))

static const uint64_t TOO_MANY_BYTES = UINT64_C(80) << 30, FITTING_BYTES = 64 << 20;

static void *context;

static void start_driver(void) {
    if (DRIVER("cuInit", unsigned)(0) || DRIVER("cuDevicePrimaryCtxRetain", void **, int)(&context, 0))
        abort();
}

// Works on any thread, and gives the driver's error.
static int allocate_and_free(uint64_t bytes) {
    uint64_t address;
    return DRIVER("cuCtxSetCurrent", void *)(context)
               ?: DRIVER("cuMemAlloc_v2", uint64_t *, uint64_t)(&address, bytes)
               ?: DRIVER("cuMemFree_v2", uint64_t)(address);
}
