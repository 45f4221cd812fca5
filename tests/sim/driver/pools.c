// Serves stream-ordered allocations from pools, which keep freed memory until a trim or a sync.
#include "driver.h"

// Invented: NVIDIA does not say how a pool grows.
#define STEP_BYTES (32 * MIB)

enum { MAX_POOLS = 64 };
enum { RELEASE_THRESHOLD = 4, RESERVED_NOW, RESERVED_HIGH, USED_NOW, USED_HIGH };

// The first MAX_DEVICES are the default pools, by ordinal.
static struct pool {
    int ordinal;
    uint64_t threshold_bytes, reserved_bytes, reserved_high_bytes, used_bytes, used_high_bytes;
} pools[MAX_POOLS];
static int pool_count = MAX_DEVICES;
static struct pool *chosen_pools[MAX_DEVICES];
static struct pool host_pool = {.ordinal = UNCHARGED}, managed_pool = {.ordinal = UNCHARGED};

static struct pool *default_pool(int ordinal) {
    if (!visible_has(ordinal)) return NULL;
    pools[ordinal].ordinal = ordinal;
    return &pools[ordinal];
}

static struct pool *current_pool(int ordinal) {
    return visible_has(ordinal) ? chosen_pools[ordinal] ?: default_pool(ordinal) : NULL;
}

static void trim(struct pool *pool, uint64_t keep_bytes) {
    if (keep_bytes >= pool->reserved_bytes) return;
    keep_bytes = round_up(keep_bytes > pool->used_bytes ? keep_bytes : pool->used_bytes, STEP_BYTES);
    if (pool->ordinal != UNCHARGED)
        state_refund(visible_index(pool->ordinal), pool->reserved_bytes - keep_bytes);
    pool->reserved_bytes = keep_bytes;
}

void pools_release_excess(void) {
    for (int at = 0; at < pool_count; at++) trim(&pools[at], pools[at].threshold_bytes);
}

void pool_give_back(struct pool *pool, uint64_t bytes) { pool->used_bytes -= bytes; }

static bool take(struct pool *pool, uint64_t bytes) {
    uint64_t needed_bytes = round_up(pool->used_bytes + bytes, STEP_BYTES);
    if (needed_bytes > pool->reserved_bytes) {
        if (pool->ordinal != UNCHARGED &&
            !state_charge(visible_index(pool->ordinal), needed_bytes - pool->reserved_bytes))
            return false;
        pool->reserved_bytes = needed_bytes;
    }
    pool->used_bytes += bytes;
    if (pool->used_bytes > pool->used_high_bytes) pool->used_high_bytes = pool->used_bytes;
    if (pool->reserved_bytes > pool->reserved_high_bytes)
        pool->reserved_high_bytes = pool->reserved_bytes;
    return true;
}

static int allocate(CUdeviceptr *address, uint64_t bytes, struct pool *pool, CUstream stream) {
    *address = 0;
    if (!pool) return CUDA_INVALID_CONTEXT;
    if (bytes == 0) return CUDA_SUCCESS;
    uint64_t start = addresses_take(bytes);
    if (!start) return CUDA_OUT_OF_MEMORY;
    // A graph has its addresses at once, and its memory only when it is launched.
    if (stream_is_capturing(stream)) {
        *address = start;
        return CUDA_SUCCESS;
    }
    if (!take(pool, bytes)) {
        addresses_return(start, bytes);
        return CUDA_OUT_OF_MEMORY;
    }
    region_add((struct region){
        .address = start, .bytes = bytes, .kind = POOLED, .ordinal = pool->ordinal, .pool = pool});
    *address = start;
    return CUDA_SUCCESS;
}

static int free_in_order(CUdeviceptr address) {
    if (address == 0) return CUDA_SUCCESS;
    return region_free(region_starting(address, POOLED) ?: region_starting(address, PLAIN));
}

#define STREAM_ORDERED_CALLS(suffix)                                                               \
    DRIVER_CALL(cuMemAllocAsync##suffix, (CUdeviceptr *address, size_t bytes, CUstream stream),    \
                (address, bytes, stream)) {                                                        \
        return allocate(address, bytes, current_pool(stream_ordinal(stream)), stream);             \
    }                                                                                              \
    DRIVER_CALL(cuMemAllocFromPoolAsync##suffix,                                                   \
                (CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream),          \
                (address, bytes, pool, stream)) {                                                  \
        return allocate(address, bytes, pool, stream);                                             \
    }                                                                                              \
    DRIVER_CALL(cuMemFreeAsync##suffix, (CUdeviceptr address, CUstream stream),                    \
                (address, stream)) {                                                               \
        return free_in_order(address);                                                             \
    }

STREAM_ORDERED_CALLS()
STREAM_ORDERED_CALLS(_ptsz)

DRIVER_CALL(cuDeviceGetDefaultMemPool, (CUmemoryPool *pool, int ordinal), (pool, ordinal)) {
    return (*pool = default_pool(ordinal)) ? CUDA_SUCCESS : CUDA_INVALID_DEVICE;
}

DRIVER_CALL(cuDeviceSetMemPool, (int ordinal, CUmemoryPool pool), (ordinal, pool)) {
    if (!visible_has(ordinal) || pool->ordinal != ordinal) return CUDA_INVALID_VALUE;
    chosen_pools[ordinal] = pool;
    return CUDA_SUCCESS;
}

// A location is a type and an id.
DRIVER_CALL(cuMemGetDefaultMemPool, (CUmemoryPool *pool, const int *location, int type),
            (pool, location, type)) {
    *pool = type == ALLOCATION_MANAGED       ? &managed_pool
            : location[0] == LOCATION_DEVICE ? default_pool(location[1])
                                             : &host_pool;
    return *pool ? CUDA_SUCCESS : CUDA_INVALID_DEVICE;
}

// Only a device's own pool is ever allocated from without being named.
DRIVER_CALL(cuMemSetMemPool, (const int *location, int type, CUmemoryPool pool),
            (location, type, pool)) {
    if (type == ALLOCATION_MANAGED || location[0] != LOCATION_DEVICE) return CUDA_SUCCESS;
    return cuDeviceSetMemPool_body(location[1], pool);
}

DRIVER_CALL(cuMemPoolCreate, (CUmemoryPool *pool, const CUmemAllocationProp *where),
            (pool, where)) {
    bool is_on_device = where->location_type == LOCATION_DEVICE && where->type != ALLOCATION_MANAGED;
    if (is_on_device && !visible_has(where->location_id)) return CUDA_INVALID_DEVICE;
    if (pool_count == MAX_POOLS) return CUDA_OUT_OF_MEMORY;
    *pool = &pools[pool_count++];
    (*pool)->ordinal = is_on_device ? where->location_id : UNCHARGED;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemPoolDestroy, (CUmemoryPool pool), (pool)) {
    if (current_pool(pool->ordinal) == pool) chosen_pools[pool->ordinal] = NULL;
    trim(pool, pool->threshold_bytes = 0);
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemPoolTrimTo, (CUmemoryPool pool, size_t keep_bytes), (pool, keep_bytes)) {
    trim(pool, keep_bytes);
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemPoolGetAttribute, (CUmemoryPool pool, int attribute, void *value),
            (pool, attribute, value)) {
    uint64_t *bytes = value;
    switch (attribute) {
    case RELEASE_THRESHOLD: *bytes = pool->threshold_bytes; break;
    case RESERVED_NOW: *bytes = pool->reserved_bytes; break;
    case RESERVED_HIGH: *bytes = pool->reserved_high_bytes; break;
    case USED_NOW: *bytes = pool->used_bytes; break;
    case USED_HIGH: *bytes = pool->used_high_bytes; break;
    default: *(int *)value = 1; // the reuse policies, all on
    }
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuMemPoolSetAttribute, (CUmemoryPool pool, int attribute, void *value),
            (pool, attribute, value)) {
    if (attribute == RELEASE_THRESHOLD) pool->threshold_bytes = *(uint64_t *)value;
    if (attribute == RESERVED_HIGH) pool->reserved_high_bytes = pool->reserved_bytes;
    if (attribute == USED_HIGH) pool->used_high_bytes = pool->used_bytes;
    return CUDA_SUCCESS;
}
