// Manages virtual memory, which lives until it has neither a mapping nor a handle reference.
#include <stdlib.h>

#include "driver.h"

enum { MAX_HANDLES = 1 << 16, FIRST_HANDLE = 0x7000 };
enum { HANDLE_TYPE_DESCRIPTOR = 1, HANDLE_TYPE_FABRIC = 8 };

struct physical {
    uint64_t bytes;
    int ordinal;
    int references, mappings;
    bool is_exported;
    CUmemHandle handle;
};

// A released value is the next one handed out, even while its memory is still mapped. The real
// driver may do so, and it is the hardest case for whoever keeps books by handle.
static struct physical *handles[MAX_HANDLES];

static struct physical *by_handle(CUmemHandle handle) {
    return handle - FIRST_HANDLE < MAX_HANDLES ? handles[handle - FIRST_HANDLE] : NULL;
}

static bool add_reference(struct physical *physical) {
    if (physical->references == 0) {
        if (!physical->handle || by_handle(physical->handle)) {
            CUmemHandle unused = FIRST_HANDLE;
            while (by_handle(unused)) unused++;
            if (unused == FIRST_HANDLE + MAX_HANDLES) return false;
            physical->handle = unused;
        }
        handles[physical->handle - FIRST_HANDLE] = physical;
    }
    physical->references++;
    return true;
}

static void free_if_unused(struct physical *physical) {
    if (physical->references || physical->mappings || physical->is_exported) return;
    if (physical->ordinal != UNCHARGED)
        state_refund(visible_index(physical->ordinal), physical->bytes);
    free(physical);
}

void physical_unmapped(struct physical *physical) {
    physical->mappings--;
    free_if_unused(physical);
}

DRIVER_CALL(cuMemGetAllocationGranularity,
            (size_t *bytes, const CUmemAllocationProp *where, int option), (bytes, where, option)) {
    *bytes = GRANULE_BYTES;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemAddressReserve,
            (CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint, uint64_t flags),
            (address, bytes, alignment, hint, flags)) {
    if (bytes == 0 || bytes % GRANULE_BYTES) return CUDA_INVALID_VALUE;
    *address = addresses_take(bytes);
    return *address ? CUDA_SUCCESS : CUDA_OUT_OF_MEMORY;
}

DRIVER_CALL(cuMemAddressFree, (CUdeviceptr address, size_t bytes), (address, bytes)) {
    addresses_return(address, bytes);
    return CUDA_SUCCESS;
}

static int create(CUmemHandle *handle, uint64_t bytes, int ordinal) {
    struct physical *physical = malloc(sizeof *physical);
    *physical = (struct physical){.bytes = bytes, .ordinal = ordinal};
    if (!add_reference(physical)) {
        free_if_unused(physical);
        return CUDA_OUT_OF_MEMORY;
    }
    *handle = physical->handle;
    return CUDA_SUCCESS;
}

// The device comes from the properties: the thread needs no context.
DRIVER_CALL(cuMemCreate,
            (CUmemHandle *handle, size_t bytes, const CUmemAllocationProp *where, uint64_t flags),
            (handle, bytes, where, flags)) {
    if (where->handle_types & HANDLE_TYPE_FABRIC) return CUDA_NOT_SUPPORTED;
    if (bytes == 0 || bytes % GRANULE_BYTES || where->location_type < LOCATION_DEVICE ||
        where->location_type > LOCATION_HOST_CURRENT)
        return CUDA_INVALID_VALUE;
    int ordinal = UNCHARGED;
    if (where->location_type == LOCATION_DEVICE) {
        ordinal = where->location_id;
        if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
        if (!state_charge(visible_index(ordinal), bytes)) return CUDA_OUT_OF_MEMORY;
    }
    return create(handle, bytes, ordinal);
}

// The descriptor is not a real one, and so is never closed.
DRIVER_CALL(cuMemExportToShareableHandle, (int *shared, CUmemHandle handle, int type, uint64_t flags),
            (shared, handle, type, flags)) {
    if (type != HANDLE_TYPE_DESCRIPTOR) return CUDA_NOT_SUPPORTED;
    if (!by_handle(handle)) return CUDA_INVALID_VALUE;
    by_handle(handle)->is_exported = true;
    *shared = -1;
    return CUDA_SUCCESS;
}

// Nothing is really shared: the descriptor is taken for the size.
DRIVER_CALL(cuMemImportFromShareableHandle, (CUmemHandle *handle, void *shared, int type),
            (handle, shared, type)) {
    return create(handle, (uint64_t)shared, UNCHARGED);
}

DRIVER_CALL(cuMemRelease, (CUmemHandle handle), (handle)) {
    struct physical *physical = by_handle(handle);
    if (!physical) return CUDA_INVALID_VALUE;
    if (--physical->references == 0) handles[handle - FIRST_HANDLE] = NULL;
    free_if_unused(physical);
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemRetainAllocationHandle, (CUmemHandle *handle, void *address), (handle, address)) {
    const struct region *region = region_containing((uint64_t)address);
    if (!region || region->kind != MAPPED) return CUDA_INVALID_VALUE;
    if (!add_reference(region->physical)) return CUDA_OUT_OF_MEMORY;
    *handle = region->physical->handle;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemMap,
            (CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, uint64_t flags),
            (address, bytes, offset, handle, flags)) {
    struct physical *physical = by_handle(handle);
    if (!physical || offset || bytes != physical->bytes) return CUDA_INVALID_VALUE;
    struct region mapping = {
        .address = address,
        .bytes = bytes,
        .kind = MAPPED,
        .ordinal = physical->ordinal,
        .physical = physical,
    };
    if (!region_add(mapping)) return CUDA_INVALID_VALUE;
    physical->mappings++;
    return CUDA_SUCCESS;
}

// The range may cover several adjacent mappings, but may not split one.
DRIVER_CALL(cuMemUnmap, (CUdeviceptr address, size_t bytes), (address, bytes)) {
    uint64_t end = address + bytes;
    for (uint64_t at = address; at < end;) {
        const struct region *mapping = region_starting(at, MAPPED);
        if (!mapping || (at += mapping->bytes) > end) return CUDA_INVALID_VALUE;
    }
    for (uint64_t at = address; at < end;) {
        struct region *mapping = region_starting(at, MAPPED);
        at += mapping->bytes;
        region_free(mapping);
    }
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemSetAccess, (CUdeviceptr address, size_t bytes, const void *rights, size_t count),
            (address, bytes, rights, count)) {
    return region_containing(address) ? CUDA_SUCCESS : CUDA_INVALID_VALUE;
}
