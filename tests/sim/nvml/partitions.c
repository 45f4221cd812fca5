// Enumerates the MIG partitions of the first simulated card.
#include "nvml.h"

enum { MAX_PARTITIONS = 7 };

PUBLIC int nvmlDeviceGetMigMode(nvmlDevice device, unsigned *current, unsigned *pending) {
    if (!hardware_is_partitioned(index_of(device))) return NVML_NOT_SUPPORTED;
    *current = *pending = 1;
    return nvml_check_device(device);
}

PUBLIC int nvmlDeviceGetMaxMigDeviceCount(nvmlDevice device, unsigned *count) {
    *count = hardware_is_partitioned(index_of(device)) ? MAX_PARTITIONS : 0;
    return nvml_check_device(device);
}

// Slots may be empty, so here every other one is.
PUBLIC int nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice card, unsigned slot, nvmlDevice *device) {
    int index = hardware_card_count() + slot / 2;
    if (slot % 2 == 0 || index >= hardware_device_count()) return NVML_NOT_FOUND;
    *device = handle_of(index);
    return nvml_check_device(card);
}

PUBLIC int nvmlDeviceGetGpuInstanceId(nvmlDevice device, unsigned *id) {
    *id = hardware_gpu_instance(index_of(device));
    return nvml_check_device(device);
}

PUBLIC int nvmlDeviceGetComputeInstanceId(nvmlDevice device, unsigned *id) {
    *id = 0;
    return nvml_check_device(device);
}
