// Provides streams and the work queued on them, all of which is done at once and computes nothing.
#include <stdlib.h>

#include "driver.h"

struct stream {
    int ordinal;
    bool is_capturing;
};

// The values 0, 1 and 2 name the default streams of the thread's context.
static bool is_default(CUstream stream) { return (uintptr_t)stream <= 2; }

int stream_ordinal(CUstream stream) {
    if (!is_default(stream)) return stream->ordinal;
    return context_current() ? context_current()->ordinal : -1;
}

bool stream_is_capturing(CUstream stream) { return !is_default(stream) && stream->is_capturing; }

static int set_capturing(CUstream stream, bool is_capturing) {
    if (is_default(stream)) return CUDA_INVALID_VALUE;
    stream->is_capturing = is_capturing;
    return CUDA_SUCCESS;
}

static int run_work(void) {
    if (!context_current()) return CUDA_INVALID_CONTEXT;
    state_mark_busy(visible_index(context_current()->ordinal));
    return CUDA_SUCCESS;
}

static int synchronize(void) {
    pools_release_excess();
    return CUDA_SUCCESS;
}

static int create(CUstream *stream, const struct context *context) {
    if (!context) return CUDA_INVALID_CONTEXT;
    *stream = calloc(1, sizeof **stream);
    (*stream)->ordinal = context->ordinal;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuStreamCreate, (CUstream *stream, unsigned flags), (stream, flags)) {
    return create(stream, context_current());
}

DRIVER_CALL(cuGreenCtxStreamCreate, (CUstream *stream, CUcontext green, unsigned flags, int priority),
            (stream, green, flags, priority)) {
    return create(stream, green);
}

// A node takes no memory until its graph is launched.
DRIVER_CALL(cuGraphAddNode, (void **node, void *graph, void *after, size_t count, void *parameters),
            (node, graph, after, count, parameters)) {
    return parameters ? CUDA_SUCCESS : CUDA_INVALID_VALUE;
}

DRIVER_CALL(cuGraphAddNode_v2,
            (void **node, void *graph, void *after, void *edges, size_t count, void *parameters),
            (node, graph, after, edges, count, parameters)) {
    return cuGraphAddNode_body(node, graph, after, count, parameters);
}

DRIVER_CALL(cuStreamDestroy_v2, (CUstream stream), (stream)) {
    if (is_default(stream)) return CUDA_INVALID_VALUE;
    free(stream);
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuStreamBeginCapture_v2, (CUstream stream, int mode), (stream, mode)) {
    return set_capturing(stream, true);
}

DRIVER_CALL(cuStreamEndCapture, (CUstream stream, void **graph), (stream, graph)) {
    return set_capturing(stream, false);
}

DRIVER_CALL(cuStreamSynchronize, (CUstream stream), (stream)) { return synchronize(); }

DRIVER_CALL(cuCtxSynchronize, (void), ()) { return synchronize(); }

DRIVER_CALL(cuLaunchKernel, (void), ()) { return run_work(); }

DRIVER_CALL(cuMemsetD8_v2, (CUdeviceptr address, unsigned char value, size_t bytes),
            (address, value, bytes)) {
    return region_containing(address) ? run_work() : CUDA_INVALID_VALUE;
}
