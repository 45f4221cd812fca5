// Creates and destroys contexts, and keeps each thread's stack of them.
#include <stdlib.h>

#include "driver.h"

enum { MAX_DEPTH = 64 };

static struct context primaries[MAX_DEVICES];
static __thread struct context *stack[MAX_DEPTH];
static __thread int depth;

struct context *context_current(void) {
    if (!depth) return NULL;
    struct context *context = stack[depth - 1]->primary ?: stack[depth - 1];
    return context->active ? context : NULL;
}

static int activate(struct context *context, int ordinal) {
    if (context->active) return CUDA_SUCCESS;
    context->ordinal = ordinal;
    context->overhead_bytes = setting_number("GPUSIM_CONTEXT_MIB", 300) * MIB;
    if (!state_charge(visible_index(ordinal), context->overhead_bytes)) return CUDA_OUT_OF_MEMORY;
    state_count_contexts(visible_index(ordinal), 1);
    context->active = true;
    return CUDA_SUCCESS;
}

static void deactivate(struct context *context) {
    if (!context->active) return;
    regions_free_context(context);
    state_refund(visible_index(context->ordinal), context->overhead_bytes);
    state_count_contexts(visible_index(context->ordinal), -1);
    context->active = false;
}

static int push(struct context *context) {
    if (!context || depth == MAX_DEPTH) return CUDA_INVALID_CONTEXT;
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

static int create(CUcontext *created, int ordinal) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    // Never freed once handed out: other threads may keep it on their stacks.
    struct context *context = calloc(1, sizeof *context);
    int result = activate(context, ordinal);
    if (result == CUDA_SUCCESS) return push(*created = context);
    free(context);
    return result;
}

static int destroy(struct context *context) {
    if (!context || !context->active || context == &primaries[context->ordinal])
        return CUDA_INVALID_CONTEXT;
    if (context == context_current()) depth--;
    deactivate(context);
    return CUDA_SUCCESS;
}

static int release_primary(int ordinal) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    if (primaries[ordinal].references == 0) return CUDA_INVALID_CONTEXT;
    if (--primaries[ordinal].references == 0) deactivate(&primaries[ordinal]);
    return CUDA_SUCCESS;
}

// A reset keeps the references, and the next retain starts the context again.
static int reset_primary(int ordinal) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    deactivate(&primaries[ordinal]);
    return CUDA_SUCCESS;
}

static int retain_primary(CUcontext *context, int ordinal) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    int result = activate(&primaries[ordinal], ordinal);
    if (result != CUDA_SUCCESS) return result;
    primaries[ordinal].references++;
    *context = &primaries[ordinal];
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuDevicePrimaryCtxRetain, (CUcontext *context, int ordinal), (context, ordinal)) {
    return retain_primary(context, ordinal);
}

// The first of the pair is the green context, and the second its form as an ordinary one.
DRIVER_CALL(cuGreenCtxCreate, (CUcontext *green, void *resources, int ordinal, unsigned flags),
            (green, resources, ordinal, flags)) {
    CUcontext primary;
    int result = retain_primary(&primary, ordinal);
    if (result != CUDA_SUCCESS) return result;
    struct context *pair = *green = calloc(2, sizeof *pair);
    pair[0] = pair[1] = (struct context){.ordinal = ordinal, .primary = primary};
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuCtxFromGreenCtx, (CUcontext *context, CUcontext green), (context, green)) {
    *context = green + 1;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuGreenCtxDestroy, (CUcontext green), (green)) {
    return release_primary(green->ordinal);
}

DRIVER_CALL(cuDevicePrimaryCtxGetState, (int ordinal, unsigned *flags, int *active),
            (ordinal, flags, active)) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    *flags = 0;
    *active = primaries[ordinal].active;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuDevicePrimaryCtxRelease, (int ordinal), (ordinal)) {
    return release_primary(ordinal);
}

DRIVER_CALL(cuDevicePrimaryCtxRelease_v2, (int ordinal), (ordinal)) {
    return release_primary(ordinal);
}

DRIVER_CALL(cuDevicePrimaryCtxReset, (int ordinal), (ordinal)) { return reset_primary(ordinal); }

DRIVER_CALL(cuDevicePrimaryCtxReset_v2, (int ordinal), (ordinal)) { return reset_primary(ordinal); }

DRIVER_CALL(cuCtxCreate_v2, (CUcontext *context, unsigned flags, int ordinal),
            (context, flags, ordinal)) {
    return create(context, ordinal);
}

DRIVER_CALL(cuCtxCreate_v3,
            (CUcontext *context, void *affinities, int count, unsigned flags, int ordinal),
            (context, affinities, count, flags, ordinal)) {
    return create(context, ordinal);
}

DRIVER_CALL(cuCtxCreate_v4, (CUcontext *context, void *options, unsigned flags, int ordinal),
            (context, options, flags, ordinal)) {
    return create(context, ordinal);
}

DRIVER_CALL(cuCtxDestroy, (CUcontext context), (context)) { return destroy(context); }

DRIVER_CALL(cuCtxDestroy_v2, (CUcontext context), (context)) { return destroy(context); }

DRIVER_CALL(cuCtxDetach, (CUcontext context), (context)) { return destroy(context); }

DRIVER_CALL(cuCtxPushCurrent_v2, (CUcontext context), (context)) { return push(context); }

DRIVER_CALL(cuCtxPopCurrent_v2, (CUcontext *removed), (removed)) {
    if (depth == 0) return CUDA_INVALID_CONTEXT;
    depth--;
    if (removed) *removed = stack[depth];
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuCtxSetCurrent, (CUcontext context), (context)) {
    if (depth > 0) depth--;
    return context ? push(context) : CUDA_SUCCESS;
}

DRIVER_CALL(cuCtxGetCurrent, (CUcontext *context), (context)) {
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuCtxGetDevice, (int *ordinal), (ordinal)) {
    if (!context_current()) return CUDA_INVALID_CONTEXT;
    *ordinal = context_current()->ordinal;
    return CUDA_SUCCESS;
}
