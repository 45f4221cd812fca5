// Reports each simulated device's memory, utilisation and processes.
#include <string.h>

#include "nvml.h"

struct memory_v1 {
    uint64_t total_bytes, free_bytes, used_bytes;
};

struct utilisation {
    unsigned gpu_percent, memory_percent;
};

struct process_v1 {
    unsigned pid;
    uint64_t bytes;
};

static int check_memory(nvmlDevice device) {
    return setting_is("GPUSIM_NVML", "unified") ? NVML_NOT_SUPPORTED : nvml_check_reading(device);
}

// The first version counts the driver's reserve as used, and the second does not.
PUBLIC int nvmlDeviceGetMemoryInfo(nvmlDevice device, struct memory_v1 *memory) {
    int result = check_memory(device);
    if (result != NVML_SUCCESS) return result;
    memory->total_bytes = hardware_capacity_bytes();
    memory->used_bytes = hardware_reserved_bytes() + state_used_bytes(index_of(device));
    memory->free_bytes = memory->total_bytes - memory->used_bytes;
    return NVML_SUCCESS;
}

PUBLIC int nvmlDeviceGetMemoryInfo_v2(nvmlDevice device, nvmlMemory_v2 *memory) {
    if (setting_is("GPUSIM_NVML", "old-calls")) return NVML_FUNCTION_NOT_FOUND;
    int result = check_memory(device);
    if (result != NVML_SUCCESS) return result;
    if (memory->version != NVML_MEMORY_V2) return NVML_VERSION_MISMATCH;
    memory->total_bytes = hardware_capacity_bytes();
    memory->reserved_bytes = hardware_reserved_bytes();
    memory->used_bytes = state_used_bytes(index_of(device));
    memory->free_bytes = memory->total_bytes - memory->reserved_bytes - memory->used_bytes;
    return NVML_SUCCESS;
}

PUBLIC int nvmlDeviceGetUtilizationRates(nvmlDevice device, struct utilisation *utilisation) {
    int result = nvml_check_reading(device);
    if (result != NVML_SUCCESS) return result;
    bool busy = state_was_busy(index_of(device));
    utilisation->gpu_percent = busy ? setting_number("GPUSIM_BUSY_PERCENT", 80) : 0;
    utilisation->memory_percent = utilisation->gpu_percent / 2;
    return NVML_SUCCESS;
}

static int list(nvmlDevice device, unsigned which, unsigned *count, nvmlProcessInfo *processes,
                size_t record_bytes) {
    int result = nvml_check_reading(device);
    if (result != NVML_SUCCESS) return result;
    struct holding holdings[MAX_CLIENTS];
    int holders = state_holdings(index_of(device), holdings);
    unsigned room = *count;
    *count = 0;
    for (int at = 0; at < holders; at++) {
        struct holding held = holdings[at];
        if (setting_is("GPUSIM_PIDS", "host")) held.pid = held.host_pid;
        if (setting_is("GPUSIM_PIDS", "no-bytes") && held.pid != held.host_pid) held.bytes = 0;
        // The pid of a process outside the caller's namespace is 0, and NVML leaves it out.
        if (!(held.lists & which) || held.pid == 0) continue;
        if (*count < room) {
            char *record = (char *)processes + *count * record_bytes;
            memset(record, 0, record_bytes);
            *(nvmlProcessInfo *)record = (nvmlProcessInfo){held.pid, held.bytes, ~0u, ~0u};
        }
        ++*count;
    }
    return *count <= room ? NVML_SUCCESS : NVML_INSUFFICIENT_SIZE;
}

#define PROCESS_LISTS(name, which)                                                                 \
    PUBLIC int name##_v2(nvmlDevice device, unsigned *count, nvmlProcessInfo *processes) {         \
        return list(device, which, count, processes, sizeof *processes);                           \
    }                                                                                              \
    PUBLIC int name##_v3(nvmlDevice device, unsigned *count, nvmlProcessInfo *processes) {         \
        if (setting_is("GPUSIM_NVML", "old-calls")) return NVML_FUNCTION_NOT_FOUND;                \
        return list(device, which, count, processes, setting_number("GPUSIM_RECORD_BYTES", 24));   \
    }

PROCESS_LISTS(nvmlDeviceGetComputeRunningProcesses, LIST_COMPUTE)
PROCESS_LISTS(nvmlDeviceGetGraphicsRunningProcesses, LIST_GRAPHICS)
PROCESS_LISTS(nvmlDeviceGetMPSComputeRunningProcesses, LIST_MPS)

// PyTorch calls this form, with its shorter records, to word an out-of-memory error.
PUBLIC int nvmlDeviceGetComputeRunningProcesses(nvmlDevice device, unsigned *count,
                                                struct process_v1 *processes) {
    nvmlProcessInfo wide[MAX_CLIENTS];
    int result = list(device, LIST_COMPUTE, count, wide, sizeof *wide);
    for (unsigned at = 0; result == NVML_SUCCESS && at < *count; at++)
        processes[at] = (struct process_v1){wide[at].pid, wide[at].bytes};
    return result;
}
