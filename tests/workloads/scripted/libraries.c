// Operations that load NVIDIA's libraries and decide what a failed call means.
#include "libraries.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <unistd.h>

#include "../../sim/common/nvml_api.h"

#ifdef STATIC_RUNTIME
bool through_runtime = true;
#else
bool through_runtime;
#endif

static void *driver, *runtime;
static __thread bool trying;

static void *load(const char *name) {
    void *library = dlopen(name, RTLD_NOW);
    if (!library) die("%s", dlerror());
    return library;
}

static void *find(void *library, const char *name) {
    void *symbol = dlsym(library, name);
    if (!symbol) die("%s", dlerror());
    return symbol;
}

void *driver_symbol(const char *name) {
    if (!driver) driver = load("libcuda.so.1");
    return find(driver, name);
}

void *runtime_symbol(const char *name) { return find(runtime, name); }

void check(const char *call, int result) {
    if (result == 0) return;
    if (!trying) die("%s failed with error %d", call, result);
    say("failed %s %d", call, result);
}

static void use_driver(struct script *script) {
    driver = load(take_word(script));
    through_runtime = false;
}

static void use_runtime(struct script *script) {
    runtime = load(take_word(script));
    through_runtime = true;
}

static void try(struct script *script) {
    trying = true;
    run_one(script);
    trying = false;
}

#define NVML(name, ...) check(#name, ((__typeof__(name) *)find(nvml, #name))(__VA_ARGS__))

static void print_nvml(struct script *script) {
    enum { MAX_PROCESSES = 256 };
    void *nvml = load("libnvidia-ml.so.1");
    nvmlDevice device = NULL;
    nvmlMemory_v2 memory = {.version = NVML_MEMORY_V2};
    nvmlProcessInfo processes[MAX_PROCESSES] = {0};
    unsigned count = MAX_PROCESSES;
    NVML(nvmlInit_v2);
    NVML(nvmlDeviceGetHandleByIndex_v2, take_number(script), &device);
    NVML(nvmlDeviceGetMemoryInfo_v2, device, &memory);
    NVML(nvmlDeviceGetComputeRunningProcesses_v3, device, &count, processes);
    uint64_t own_bytes = 0;
    for (unsigned at = 0; at < count && at < MAX_PROCESSES; at++)
        if (processes[at].pid == (unsigned)getpid()) own_bytes = processes[at].bytes;
    say("nvml %" PRIu64 " %" PRIu64, memory.used_bytes, own_bytes);
}

const struct operation library_operations[] = {
    {"driver", "LIBRARY: load it, and call the driver (default: libcuda.so.1)", use_driver},
    {"runtime", "LIBRARY: load it, and call the runtime where it has a call", use_runtime},
    {"try", "OPERATION: on an error print 'failed CALL CODE' and go on", try},
    {"nvml", "INDEX: print the bytes NVML gives for the device and this process", print_nvml},
    {0},
};
