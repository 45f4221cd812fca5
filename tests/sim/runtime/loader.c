// Loads the driver at first use, as the real runtime does, and keeps each thread's last error.
#include <dlfcn.h>

#include "runtime.h"

static __thread int last_error;

static int no_driver(void) { return CUDA_INSUFFICIENT_DRIVER; }

void *runtime_driver_symbol(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    return (driver ? dlsym(driver, name) : NULL) ?: (void *)no_driver;
}

int runtime_note(int result) {
    if (result != CUDA_SUCCESS) last_error = result;
    return result;
}

PUBLIC int cudaPeekAtLastError(void) { return last_error; }

PUBLIC int cudaGetLastError(void) {
    int error = last_error;
    last_error = CUDA_SUCCESS;
    return error;
}

PUBLIC const char *cudaGetErrorString(int error) {
    if (error == CUDA_OUT_OF_MEMORY) return "out of memory";
    return error == CUDA_SUCCESS ? "no error" : "error in the simulated runtime";
}

PUBLIC const char *cudaGetErrorName(int error) {
    if (error == CUDA_OUT_OF_MEMORY) return "cudaErrorMemoryAllocation";
    return error == CUDA_SUCCESS ? "cudaSuccess" : "cudaErrorUnknown";
}

PUBLIC int cudaDriverGetVersion(int *version) {
    if (DRIVER(cuDriverGetVersion)(version) != CUDA_SUCCESS) *version = 0;
    return CUDA_SUCCESS;
}

PUBLIC int cudaRuntimeGetVersion(int *version) {
    *version = RUNTIME_MAJOR * 1000;
    return CUDA_SUCCESS;
}

PUBLIC int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                            uint64_t flags, int *found) {
    return WITH_DRIVER(DRIVER(cuGetProcAddress_v2)(name, function, version, flags, found));
}

PUBLIC int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *found) {
    return WITH_DRIVER(
        DRIVER(cuGetProcAddress_v2)(name, function, RUNTIME_MAJOR * 1000, flags, found));
}
