// Allocates the device memory that belongs to a context: plain, pitched, managed and arrays.
#include "driver.h"

enum { ALIGNMENT_BYTES = 512 };

// Small requests share a granule on a real device, so only large ones are rounded up to one.
// Managed memory is charged to nobody, as NVML leaves it out.
static uint64_t charge_bytes(uint64_t bytes, enum region_kind kind) {
    if (kind == MANAGED) return 0;
    return round_up(bytes, bytes > MIB ? GRANULE_BYTES : ALIGNMENT_BYTES);
}

static int allocate(CUdeviceptr *address, uint64_t bytes, enum region_kind kind) {
    *address = 0;
    struct context *context = context_current();
    if (!context) return CUDA_INVALID_CONTEXT;
    if (bytes == 0) return CUDA_INVALID_VALUE;
    struct region region = {
        .address = addresses_take(bytes),
        .bytes = bytes,
        .kind = kind,
        .ordinal = context->ordinal,
        .charged_bytes = charge_bytes(bytes, kind),
        .context = context,
    };
    if (!region.address) return CUDA_OUT_OF_MEMORY;
    if (!state_charge(visible_index(region.ordinal), region.charged_bytes)) {
        addresses_return(region.address, bytes);
        return CUDA_OUT_OF_MEMORY;
    }
    region_add(region);
    *address = region.address;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemAlloc_v2, (CUdeviceptr *address, size_t bytes), (address, bytes)) {
    return allocate(address, bytes, PLAIN);
}

DRIVER_CALL(cuMemAllocPitch_v2,
            (CUdeviceptr *address, size_t *pitch_bytes, size_t width_bytes, size_t rows,
             unsigned element_bytes),
            (address, pitch_bytes, width_bytes, rows, element_bytes)) {
    *pitch_bytes = round_up(width_bytes, ALIGNMENT_BYTES);
    return allocate(address, *pitch_bytes * rows, PLAIN);
}

DRIVER_CALL(cuMemAllocManaged, (CUdeviceptr *address, size_t bytes, unsigned flags),
            (address, bytes, flags)) {
    return allocate(address, bytes, MANAGED);
}

DRIVER_CALL(cuMemFree_v2, (CUdeviceptr address), (address)) {
    if (address == 0) return CUDA_SUCCESS;
    return region_free(region_starting(address, PLAIN)
                           ?: region_starting(address, MANAGED) ?: region_starting(address, POOLED));
}

// Every format is taken to be four bytes wide.
DRIVER_CALL(cuArrayCreate_v2, (void **array, const CUarrayDescriptor *shape), (array, shape)) {
    CUdeviceptr address;
    int result = allocate(&address, 4 * shape->channels * shape->width * (shape->height ?: 1), ARRAY);
    *array = (void *)address;
    return result;
}

static int create_volume(void **array, const CUarray3DDescriptor *shape, unsigned levels) {
    uint64_t elements = 0;
    for (unsigned at = 0; at < levels; at++)
        elements += (shape->width >> at ?: 1) * (shape->height >> at ?: 1) * (shape->depth >> at ?: 1);
    CUdeviceptr address;
    int result = allocate(&address, 4 * shape->channels * elements, ARRAY);
    *array = (void *)address;
    return result;
}

DRIVER_CALL(cuArray3DCreate_v2, (void **array, const CUarray3DDescriptor *shape), (array, shape)) {
    return create_volume(array, shape, 1);
}

DRIVER_CALL(cuMipmappedArrayCreate,
            (void **array, const CUarray3DDescriptor *shape, unsigned levels),
            (array, shape, levels)) {
    return create_volume(array, shape, levels);
}

DRIVER_CALL(cuMipmappedArrayDestroy, (void *array), (array)) {
    return region_free(region_starting((uint64_t)array, ARRAY));
}

DRIVER_CALL(cuArrayDestroy, (void *array), (array)) {
    return region_free(region_starting((uint64_t)array, ARRAY));
}

DRIVER_CALL(cuMemGetInfo_v2, (size_t *free_bytes, size_t *total_bytes), (free_bytes, total_bytes)) {
    if (!context_current()) return CUDA_INVALID_CONTEXT;
    *total_bytes = hardware_capacity_bytes() - hardware_reserved_bytes();
    *free_bytes = *total_bytes - state_used_bytes(visible_index(context_current()->ordinal));
    return CUDA_SUCCESS;
}
