// Provides streams, events and kernel launches, all of which complete at once.
#include "runtime.h"

static int create_stream(CUstream *stream) {
    return WITH_CONTEXT(DRIVER(cuStreamCreate)(stream, 0));
}

PUBLIC int cudaStreamCreate(CUstream *stream) { return create_stream(stream); }
PUBLIC int cudaStreamCreateWithFlags(CUstream *stream) { return create_stream(stream); }
PUBLIC int cudaStreamCreateWithPriority(CUstream *stream) { return create_stream(stream); }

PUBLIC int cudaStreamDestroy(CUstream stream) {
    return WITH_CONTEXT(DRIVER(cuStreamDestroy_v2)(stream));
}

PUBLIC int cudaStreamSynchronize(CUstream stream) {
    return WITH_CONTEXT(DRIVER(cuStreamSynchronize)(stream));
}

PUBLIC int cudaDeviceSynchronize(void) { return WITH_CONTEXT(DRIVER(cuCtxSynchronize)()); }
PUBLIC int cudaEventSynchronize(void) { return WITH_CONTEXT(DRIVER(cuCtxSynchronize)()); }

static int answer(int *out, int value) {
    if (out) *out = value;
    return CUDA_SUCCESS;
}

PUBLIC int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return answer(least, 0) ?: answer(greatest, -5);
}

PUBLIC int cudaStreamGetPriority(CUstream stream, int *priority) { return answer(priority, 0); }

// No stream is ever being captured into a graph.
PUBLIC int cudaStreamIsCapturing(CUstream stream, int *status) { return answer(status, 0); }
PUBLIC int cudaStreamGetCaptureInfo(CUstream stream, int *status) { return answer(status, 0); }
PUBLIC int cudaStreamGetCaptureInfo_v2(CUstream stream, int *status) { return answer(status, 0); }

static int create_event(uintptr_t *event) {
    static _Atomic uintptr_t created;
    *event = 8 * ++created;
    return CUDA_SUCCESS;
}

PUBLIC int cudaEventCreate(uintptr_t *event) { return create_event(event); }
PUBLIC int cudaEventCreateWithFlags(uintptr_t *event) { return create_event(event); }

PUBLIC int cudaEventElapsedTime(float *elapsed_ms) {
    *elapsed_ms = 0;
    return CUDA_SUCCESS;
}

PUBLIC int cudaLaunchHostFunc(CUstream stream, void (*function)(void *), void *argument) {
    function(argument);
    return CUDA_SUCCESS;
}

PUBLIC int cudaStreamAddCallback(CUstream stream, void (*function)(CUstream, int, void *),
                                 void *argument) {
    function(stream, CUDA_SUCCESS, argument);
    return CUDA_SUCCESS;
}

struct function_attributes {
    size_t shared_bytes, constant_bytes, local_bytes;
    int max_threads, registers, ptx_version, binary_version;
    int rest[4];
};

PUBLIC int cudaFuncGetAttributes(struct function_attributes *attributes) {
    *attributes = (struct function_attributes){
        .max_threads = 1024, .registers = 32, .ptx_version = 80, .binary_version = 80};
    return CUDA_SUCCESS;
}

PUBLIC int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return answer(blocks, 2); }

PUBLIC int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    return answer(blocks, 2);
}

PUBLIC void *__cudaRegisterFatBinary(void *binary) { return binary; }

PUBLIC int __cudaGetKernel(void **kernel, void *host_function) {
    *kernel = host_function;
    return CUDA_SUCCESS;
}

PUBLIC int __cudaLaunchKernel(void) { return WITH_CONTEXT(DRIVER(cuLaunchKernel)()); }
PUBLIC int cudaLaunchKernel(void) { return WITH_CONTEXT(DRIVER(cuLaunchKernel)()); }
PUBLIC int cudaLaunchKernelExC(void) { return WITH_CONTEXT(DRIVER(cuLaunchKernel)()); }
