// Starts the simulated driver in a process, and hands out its entry points.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "driver.h"

int driver_origin;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int init_result = -1;

bool driver_lock_if_ready(void) {
    pthread_mutex_lock(&lock);
    if (init_result == CUDA_SUCCESS) return true;
    driver_unlock();
    return false;
}

void driver_unlock(void) { pthread_mutex_unlock(&lock); }

// As with the real driver, a child forked after cuInit cannot use CUDA until it execs.
static void disable_in_child(void) { driver_origin = INHERITED_BY_FORK; }

static unsigned process_lists(void) {
    if (setting_is("GPUSIM_CLIENT", "graphics")) return LIST_GRAPHICS;
    if (setting_is("GPUSIM_CLIENT", "compute+graphics")) return LIST_COMPUTE | LIST_GRAPHICS;
    if (setting_is("GPUSIM_CLIENT", "mps")) return LIST_MPS;
    return LIST_COMPUTE;
}

static int start(void) {
    pthread_atfork(NULL, NULL, disable_in_child);
    // A real driver takes at least this long, and a process is looked at meanwhile.
    usleep(setting_number("GPUSIM_INIT_MS", 150) * 1000);
    int result = visible_read();
    if (result != CUDA_SUCCESS) return result;
    return state_open() && state_join(process_lists()) ? CUDA_SUCCESS : CUDA_NO_DEVICE;
}

static __attribute__((noipa)) int start_once(void) {
    pthread_mutex_lock(&lock);
    if (init_result < 0) init_result = start();
    driver_unlock();
    return init_result;
}

PUBLIC int cuInit(unsigned flags) {
    if (driver_origin == INHERITED_BY_FORK) return CUDA_NOT_INITIALIZED;
    return flags ? CUDA_INVALID_VALUE : start_once();
}

PUBLIC int cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

PUBLIC int cuGetErrorString(int error, const char **text) {
    *text = error == CUDA_SUCCESS         ? "no error"
            : error == CUDA_OUT_OF_MEMORY ? "out of memory"
                                          : "error in the simulated driver";
    return CUDA_SUCCESS;
}

static int not_supported(void) { return CUDA_NOT_SUPPORTED; }

// PyTorch asserts that every name on its list resolves, even those it never calls.
PUBLIC int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                               int *found) {
    enum { PER_THREAD_STREAM = 2 };
    Dl_info own_file;
    dladdr(not_supported, &own_file);
    void *library = dlopen(own_file.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    const char *suffixes[] = {flags & PER_THREAD_STREAM ? "_ptsz" : "_v2", "_v2", ""};
    *function = NULL;
    for (int at = 0; at < 3 && !*function; at++) {
        char symbol[128];
        snprintf(symbol, sizeof symbol, "%s%s", name, suffixes[at]);
        *function = dlsym(library, symbol);
    }
    if (!*function) *function = not_supported;
    if (found) *found = 0;
    return CUDA_SUCCESS;
}

// PyTorch before 2.8 looks these up with dlsym instead.
PUBLIC int cuMemsetD32Async(void) { return CUDA_NOT_SUPPORTED; }
PUBLIC int cuStreamWriteValue32(void) { return CUDA_NOT_SUPPORTED; }
PUBLIC int cuMulticastAddDevice(void) { return CUDA_NOT_SUPPORTED; }
PUBLIC int cuMulticastBindMem(void) { return CUDA_NOT_SUPPORTED; }
PUBLIC int cuMulticastCreate(void) { return CUDA_NOT_SUPPORTED; }
