// Operations on the driver's streams, pools and graph capture.
#include "libraries.h"

enum { RELEASE_THRESHOLD = 4 };

static void create_stream(struct script *script) {
    DRIVER(cuStreamCreate, (CUstream *)&take_value(script)->bits, 0);
}

static void create_pool(struct script *script) {
    struct value *pool = take_value(script);
    CUmemAllocationProp where = take_location(script);
    DRIVER(cuMemPoolCreate, (CUmemoryPool *)&pool->bits, &where);
}

static void default_pool(struct script *script) {
    struct value *pool = take_value(script);
    DRIVER(cuDeviceGetDefaultMemPool, (CUmemoryPool *)&pool->bits, take_number(script));
}

static void free_in_order(struct value *value) { DRIVER(cuMemFreeAsync, value->bits, NULL); }

static void on_stream(struct script *script) {
    struct value *value = take_request(script, free_in_order);
    DRIVER(cuMemAllocAsync, &value->bits, value->bytes, (CUstream)take_value(script)->bits);
}

static CUmemoryPool take_pool(struct script *script) {
    return (CUmemoryPool)take_value(script)->bits;
}

static void from_pool(struct script *script) {
    struct value *value = take_request(script, free_in_order);
    DRIVER(cuMemAllocFromPoolAsync, &value->bits, value->bytes, take_pool(script), NULL);
}

static void from_pool_ptsz(struct script *script) {
    struct value *value = take_request(script, free_in_order);
    DRIVER(cuMemAllocFromPoolAsync_ptsz, &value->bits, value->bytes, take_pool(script), NULL);
}

static void keep(struct script *script) {
    CUmemoryPool pool = take_pool(script);
    DRIVER(cuMemPoolSetAttribute, pool, RELEASE_THRESHOLD, &(uint64_t){take_number(script)});
}

static void trim(struct script *script) { DRIVER(cuMemPoolTrimTo, take_pool(script), 0); }

static void capture(struct script *script) {
    CUstream stream = (CUstream)take_value(script)->bits;
    DRIVER(cuStreamBeginCapture_v2, stream, 0);
    run_all(take_block(script));
    DRIVER(cuStreamEndCapture, stream, &(void *){NULL});
}

const struct operation pool_operations[] = {
    {"stream", "STREAM: create one in the current context", create_stream},
    {"on-stream", "NAME SIZE STREAM: from the default pool of the stream's device", on_stream},
    {"pool", "POOL ORDINAL|host", create_pool},
    {"default-pool", "POOL ORDINAL", default_pool},
    {"from-pool", "NAME SIZE POOL", from_pool},
    {"from-pool-ptsz", "NAME SIZE POOL: the same, on the per-thread stream", from_pool_ptsz},
    {"keep", "POOL SIZE: set its release threshold", keep},
    {"trim", "POOL", trim},
    {"capture", "STREAM { ... }: capture the block into a graph, which is never launched", capture},
    {0},
};
