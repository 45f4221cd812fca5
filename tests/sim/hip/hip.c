// Stands in for AMD's libamdhip64: hands out addresses, and refuses what no device could hold.
#include <stdint.h>

#include "../common/export.h"

// As in HIP 5, some exports call others.
#define CALL PUBLIC __attribute__((noinline)) int

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, CAPACITY_SHIFT = 34, PITCH_BYTES = 256 };

static uint64_t next_address = 1ull << 44;
static volatile int last_status;

static int take(uint64_t *address, uint64_t bytes) {
    if (bytes >> CAPACITY_SHIFT) return last_status = OUT_OF_MEMORY;
    *address = bytes ? __atomic_fetch_add(&next_address, 1ull << CAPACITY_SHIFT, __ATOMIC_RELAXED) : 0;
    return last_status = SUCCESS;
}

static int succeed(void) { return last_status = SUCCESS; }

CALL hipSetDevice(int ordinal) { return succeed(); }
CALL hipDeviceReset(void) { return succeed(); }

CALL hipCtxCreate(uint64_t *context, unsigned flags, int ordinal) {
    *context = 0xc000 + ordinal;
    return succeed();
}

CALL hipCtxPushCurrent(uint64_t context) { return succeed(); }
CALL hipCtxPopCurrent(uint64_t *context) { return succeed(); }
CALL hipCtxSetCurrent(uint64_t context) { return succeed(); }
CALL hipStreamBeginCapture_spt(void *stream, int mode) { return succeed(); }

CALL hipMipmappedArrayCreate(uint64_t *array, const void *shape, unsigned levels) { return take(array, 1); }
CALL hipMipmappedArrayDestroy(uint64_t array) { return succeed(); }

CALL hipMalloc(uint64_t *address, uint64_t bytes) { return take(address, bytes); }
CALL hipMallocManaged(uint64_t *address, uint64_t bytes, unsigned flags) { return take(address, bytes); }
CALL hipMallocAsync(uint64_t *address, uint64_t bytes, void *stream) { return take(address, bytes); }
CALL hipHostMalloc(uint64_t *address, uint64_t bytes, unsigned flags) { return take(address, bytes); }
// A tail call, where the others that nest keep their frames.
CALL hipMemAllocHost(uint64_t *address, uint64_t bytes) { return hipHostMalloc(address, bytes, 0); }

CALL hipMallocPitch(uint64_t *address, uint64_t *pitch, uint64_t width, uint64_t height) {
    *pitch = (width + PITCH_BYTES - 1) / PITCH_BYTES * PITCH_BYTES;
    return take(address, *pitch * height);
}

CALL hipMemAllocPitch(uint64_t *address, uint64_t *pitch, uint64_t width, uint64_t height, unsigned element) {
    return last_status = hipMallocPitch(address, pitch, width, height);
}

CALL hipFree(uint64_t address) { return succeed(); }
CALL hipFreeAsync(uint64_t address, void *stream) { return succeed(); }
CALL hipHostFree(uint64_t address) { return succeed(); }
CALL hipFreeHost(uint64_t address) { return last_status = hipHostFree(address); }

// The properties are the caller's, in either layout.
CALL hipMemCreate(uint64_t *handle, uint64_t bytes, const void *properties, uint64_t flags) {
    return take(handle, bytes);
}

CALL hipMemMap(uint64_t address, uint64_t bytes, uint64_t offset, uint64_t handle, uint64_t flags) {
    return succeed();
}

CALL hipMemUnmap(uint64_t address, uint64_t bytes) { return succeed(); }
CALL hipMemRelease(uint64_t handle) { return succeed(); }
