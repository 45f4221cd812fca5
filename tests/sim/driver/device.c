// Answers the driver's questions about a device, with the limits of an A100.
#include <stdio.h>

#include "driver.h"

enum { ATTRIBUTE_PCI_BUS = 33 };

static const int attributes[] = {
    [1] = 1024,                                // threads in a block
    [2] = 1024,      [3] = 1024,  [4] = 64,    // block dimensions
    [5] = INT32_MAX, [6] = 65535, [7] = 65535, // grid dimensions
    [8] = 49152,                               // shared memory of a block
    [10] = 32,                                 // warp size
    [12] = 65536,                              // registers of a block
    [16] = 108,                                // multiprocessors
    [38] = 40 << 20,                           // L2 cache
    [39] = 2048,                               // threads on a multiprocessor
    [41] = 1,                                  // unified addressing
    [75] = 8,                                  // compute capability, major
    [81] = 167936,                             // shared memory of a multiprocessor
    [82] = 65536,                              // registers of a multiprocessor
    [83] = 1,                                  // managed memory
    [97] = 166912,                             // shared memory a block can opt in to
    [102] = 1,                                 // virtual memory management
    [103] = 1,                                 // descriptors as shareable handles
    [106] = 32,                                // blocks on a multiprocessor
    [115] = 1,                                 // memory pools
};

DRIVER_CALL(cuDeviceGetCount, (int *count), (count)) {
    *count = visible_count();
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuDeviceGet, (int *device, int ordinal), (device, ordinal)) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    *device = ordinal;
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuDeviceGetName, (char *name, int length, int ordinal), (name, length, ordinal)) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    hardware_name(visible_index(ordinal), name, length);
    return CUDA_SUCCESS;
}

static int get_uuid(uint8_t *uuid, int ordinal) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    hardware_uuid(visible_index(ordinal), uuid);
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuDeviceGetUuid, (uint8_t *uuid, int ordinal), (uuid, ordinal)) {
    int result = get_uuid(uuid, ordinal);
    // This form names the card, even on a partition.
    if (result == CUDA_SUCCESS && hardware_is_partition(visible_index(ordinal)))
        hardware_uuid(0, uuid);
    return result;
}

DRIVER_CALL(cuDeviceGetUuid_v2, (uint8_t *uuid, int ordinal), (uuid, ordinal)) {
    return get_uuid(uuid, ordinal);
}

DRIVER_CALL(cuDeviceGetPCIBusId, (char *id, int length, int ordinal), (id, length, ordinal)) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    snprintf(id, length, "0000:%02X:00.0", hardware_pci_bus(visible_index(ordinal)));
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuDeviceTotalMem_v2, (size_t *bytes, int ordinal), (bytes, ordinal)) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    *bytes = hardware_capacity_bytes() - hardware_reserved_bytes();
    return CUDA_SUCCESS;
}

DRIVER_CALL(cuDeviceGetAttribute, (int *value, int attribute, int ordinal),
            (value, attribute, ordinal)) {
    if (!visible_has(ordinal)) return CUDA_INVALID_DEVICE;
    if (attribute == ATTRIBUTE_PCI_BUS)
        *value = hardware_pci_bus(visible_index(ordinal));
    else
        *value = (size_t)attribute < sizeof attributes / sizeof(int) ? attributes[attribute] : 0;
    return CUDA_SUCCESS;
}
