// The parts of NVML's binary interface that the simulator implements and the workloads call.
#pragma once
#include <stdint.h>

typedef struct nvml_device *nvmlDevice;

enum {
    NVML_SUCCESS = 0,
    NVML_UNINITIALIZED = 1,
    NVML_INVALID_ARGUMENT = 2,
    NVML_NOT_SUPPORTED = 3,
    NVML_NO_PERMISSION = 4,
    NVML_NOT_FOUND = 6,
    NVML_INSUFFICIENT_SIZE = 7,
    NVML_DRIVER_NOT_LOADED = 9,
    NVML_FUNCTION_NOT_FOUND = 13,
    NVML_GPU_IS_LOST = 15,
    NVML_VERSION_MISMATCH = 25,
};

enum { NVML_MEMORY_V2 = 0x02000028 };

typedef struct {
    unsigned version;
    uint64_t total_bytes, reserved_bytes, free_bytes, used_bytes;
} nvmlMemory_v2;

typedef struct {
    unsigned pid;
    uint64_t bytes;
    unsigned gpu_instance, compute_instance;
} nvmlProcessInfo;

int nvmlInit_v2(void);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice *device);
int nvmlDeviceGetMemoryInfo_v2(nvmlDevice device, nvmlMemory_v2 *memory);
int nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice device, unsigned *count,
                                            nvmlProcessInfo *processes);
