// Reports each simulated device's memory, utilisation and processes.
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

// The first version counts the driver's reserve as used, and the second does not.
PUBLIC int nvmlDeviceGetMemoryInfo(nvmlDevice device, struct memory_v1 *memory) {
    int result = nvml_check_reading(device);
    if (result != NVML_SUCCESS) return result;
    memory->total_bytes = hardware_capacity_bytes();
    memory->used_bytes = hardware_reserved_bytes() + state_used_bytes(index_of(device));
    memory->free_bytes = memory->total_bytes - memory->used_bytes;
    return NVML_SUCCESS;
}

PUBLIC int nvmlDeviceGetMemoryInfo_v2(nvmlDevice device, nvmlMemory_v2 *memory) {
    int result = nvml_check_reading(device);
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

static int list(nvmlDevice device, unsigned which, unsigned *count, nvmlProcessInfo *processes) {
    int result = nvml_check_reading(device);
    if (result != NVML_SUCCESS) return result;
    struct holding holdings[MAX_CLIENTS];
    int holders = state_holdings(index_of(device), holdings);
    unsigned room = *count;
    *count = 0;
    for (int at = 0; at < holders; at++) {
        // The pid of a process outside the caller's namespace is 0, and NVML leaves it out.
        if (!(holdings[at].lists & which) || holdings[at].pid == 0) continue;
        if (*count < room)
            processes[*count] = (nvmlProcessInfo){holdings[at].pid, holdings[at].bytes, ~0u, ~0u};
        ++*count;
    }
    return *count <= room ? NVML_SUCCESS : NVML_INSUFFICIENT_SIZE;
}

#define PROCESS_LIST(name, which)                                                                  \
    PUBLIC int name(nvmlDevice device, unsigned *count, nvmlProcessInfo *processes) {              \
        return list(device, which, count, processes);                                              \
    }

PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses_v2, LIST_COMPUTE)
PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses_v3, LIST_COMPUTE)
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, LIST_GRAPHICS)
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, LIST_GRAPHICS)
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, LIST_MPS)
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, LIST_MPS)

// PyTorch calls this form, with its shorter records, to word an out-of-memory error.
PUBLIC int nvmlDeviceGetComputeRunningProcesses(nvmlDevice device, unsigned *count,
                                                struct process_v1 *processes) {
    nvmlProcessInfo wide[MAX_CLIENTS];
    int result = list(device, LIST_COMPUTE, count, wide);
    for (unsigned at = 0; result == NVML_SUCCESS && at < *count; at++)
        processes[at] = (struct process_v1){wide[at].pid, wide[at].bytes};
    return result;
}
