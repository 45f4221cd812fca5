// Operations that allocate GPU and page-locked memory, through the driver or the runtime.
#include <sys/mman.h>
#include <time.h>

#include "libraries.h"

#define POINTER(value) ((void *)(value)->bits)
#define POINTER_OUT(value) ((void **)&(value)->bits)

struct value *take_request(struct script *script, void (*free)(struct value *)) {
    struct value *value = take_value(script);
    value->bits = 0;
    value->bytes = take_number(script);
    value->free = free;
    return value;
}

static void free_device(struct value *value) {
    through_runtime ? RUNTIME(cudaFree, POINTER(value)) : DRIVER(cuMemFree_v2, value->bits);
}

static void allocate_plain(struct script *script) {
    struct value *value = take_request(script, free_device);
    through_runtime ? RUNTIME(cudaMalloc, POINTER_OUT(value), value->bytes)
                    : DRIVER(cuMemAlloc_v2, &value->bits, value->bytes);
}

static void allocate_pitched(struct script *script) {
    struct value *value = take_request(script, free_device);
    size_t width_bytes = value->bytes, rows = take_number(script), pitch_bytes = 0;
    through_runtime ? RUNTIME(cudaMallocPitch, POINTER_OUT(value), &pitch_bytes, width_bytes, rows)
                    : DRIVER(cuMemAllocPitch_v2, &value->bits, &pitch_bytes, width_bytes, rows, 4);
    value->bytes = pitch_bytes * rows;
    say("pitch %zu", pitch_bytes);
}

static void allocate_managed(struct script *script) {
    enum { ATTACH_GLOBAL = 1 };
    struct value *value = take_request(script, free_device);
    through_runtime ? RUNTIME(cudaMallocManaged, POINTER_OUT(value), value->bytes, ATTACH_GLOBAL)
                    : DRIVER(cuMemAllocManaged, &value->bits, value->bytes, ATTACH_GLOBAL);
}

static void free_async(struct value *value) {
    through_runtime ? RUNTIME(cudaFreeAsync, POINTER(value), NULL)
                    : DRIVER(cuMemFreeAsync, value->bits, NULL);
}

static void allocate_async(struct script *script) {
    struct value *value = take_request(script, free_async);
    through_runtime ? RUNTIME(cudaMallocAsync, POINTER_OUT(value), value->bytes, NULL)
                    : DRIVER(cuMemAllocAsync, &value->bits, value->bytes, NULL);
}

static void free_async_ptsz(struct value *value) {
    through_runtime ? RUNTIME(cudaFreeAsync_ptsz, POINTER(value), NULL)
                    : DRIVER(cuMemFreeAsync_ptsz, value->bits, NULL);
}

static void allocate_async_ptsz(struct script *script) {
    struct value *value = take_request(script, free_async_ptsz);
    through_runtime ? RUNTIME(cudaMallocAsync_ptsz, POINTER_OUT(value), value->bytes, NULL)
                    : DRIVER(cuMemAllocAsync_ptsz, &value->bits, value->bytes, NULL);
}

static void free_array(struct value *value) { DRIVER(cuArrayDestroy, POINTER(value)); }

static void allocate_array(struct script *script) {
    enum { FORMAT_FLOAT = 0x20 };
    struct value *value = take_request(script, free_array);
    CUarrayDescriptor shape = {value->bytes / sizeof(float), take_number(script), FORMAT_FLOAT, 1};
    DRIVER(cuArrayCreate_v2, POINTER_OUT(value), &shape);
}

static void free_mipmap(struct value *value) { DRIVER(cuMipmappedArrayDestroy, POINTER(value)); }

static void allocate_volume(struct script *script) {
    enum { FORMAT_FLOAT = 0x20 };
    struct value *value = take_request(script, free_array);
    size_t side = value->bytes, levels = take_number(script);
    CUarray3DDescriptor shape = {side, side, side, FORMAT_FLOAT, 1, 0};
    if (levels) value->free = free_mipmap;
    levels ? DRIVER(cuMipmappedArrayCreate, POINTER_OUT(value), &shape, levels)
           : DRIVER(cuArray3DCreate_v2, POINTER_OUT(value), &shape);
}

static void free_pinned(struct value *value) {
    through_runtime ? RUNTIME(cudaFreeHost, POINTER(value)) : DRIVER(cuMemFreeHost, POINTER(value));
}

static void allocate_pinned(struct script *script) {
    struct value *value = take_request(script, free_pinned);
    through_runtime ? RUNTIME(cudaHostAlloc, POINTER_OUT(value), value->bytes, 0)
                    : DRIVER(cuMemHostAlloc, POINTER_OUT(value), value->bytes, 0);
}

static void allocate_pinned_without_flags(struct script *script) {
    struct value *value = take_request(script, free_pinned);
    through_runtime ? RUNTIME(cudaMallocHost, POINTER_OUT(value), value->bytes)
                    : DRIVER(cuMemAllocHost_v2, POINTER_OUT(value), value->bytes);
}

static void free_registered(struct value *value) {
    through_runtime ? RUNTIME(cudaHostUnregister, POINTER(value))
                    : DRIVER(cuMemHostUnregister, POINTER(value));
    munmap(POINTER(value), value->bytes);
}

static void allocate_registered(struct script *script) {
    struct value *value = take_request(script, free_registered);
    value->bits = (uint64_t)map_pages(value->bytes);
    through_runtime ? RUNTIME(cudaHostRegister, POINTER(value), value->bytes, 0)
                    : DRIVER(cuMemHostRegister_v2, POINTER(value), value->bytes, 0);
}

static void fill(struct script *script) {
    struct value *value = take_value(script);
    DRIVER(cuMemsetD8_v2, value->bits, 1, value->bytes);
}

static double thread_cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

// Errors are counted and not fatal, so that NVIDIA's driver can be timed where it has no device.
static void time_pairs(struct script *script) {
    uint64_t count = take_number(script), bytes = take_number(script);
    // Both layers' calls have the same shape in registers.
    __typeof__(cudaMalloc) *allocate =
        through_runtime ? RUNTIME_FUNCTION(cudaMalloc) : driver_symbol("cuMemAlloc_v2");
    __typeof__(cudaFree) *release =
        through_runtime ? RUNTIME_FUNCTION(cudaFree) : driver_symbol("cuMemFree_v2");
    unsigned long failures = 0;
    double start_ns = thread_cpu_ns();
    for (uint64_t done = 0; done < count; done++) {
        void *address = NULL;
        failures += allocate(&address, bytes) != CUDA_SUCCESS;
        release(address);
    }
    say("pairs %.1f %lu", (thread_cpu_ns() - start_ns) / count, failures);
}

const struct operation memory_operations[] = {
    {"alloc", "NAME SIZE", allocate_plain},
    {"pitched", "NAME WIDTH_SIZE ROWS: also prints the pitch", allocate_pitched},
    {"managed", "NAME SIZE", allocate_managed},
    {"async", "NAME SIZE: from the default pool", allocate_async},
    {"async-ptsz", "NAME SIZE: the same, on the per-thread stream", allocate_async_ptsz},
    {"array", "NAME WIDTH_SIZE ROWS", allocate_array},
    {"volume", "NAME SIDE LEVELS: a cube of floats, mipmapped unless LEVELS is 0", allocate_volume},
    {"pinned", "NAME SIZE: cuMemHostAlloc or cudaHostAlloc", allocate_pinned},
    {"alloc-host", "NAME SIZE: cuMemAllocHost or cudaMallocHost", allocate_pinned_without_flags},
    {"registered", "NAME SIZE: touch host memory and pin it", allocate_registered},
    {"fill", "NAME: give the device work", fill},
    {"pairs", "COUNT SIZE: allocate and free; print CPU ns a pair, and failures", time_pairs},
    {0},
};
