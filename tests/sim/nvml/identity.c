// Enumerates the simulated devices and says which is which.
#include <stdio.h>
#include <string.h>

#include "nvml.h"

PUBLIC int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = hardware_card_count();
    return nvml_check_library();
}

PUBLIC int nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice *device) {
    return nvml_check_device(*device = handle_of(index));
}

PUBLIC int nvmlDeviceGetHandleByUUID(const char *wanted, nvmlDevice *device) {
    for (int index = 0; index < hardware_device_count(); index++) {
        char uuid[UUID_TEXT_BYTES];
        hardware_uuid_text(index, uuid);
        if (strcmp(uuid, wanted) == 0) return nvml_check_device(*device = handle_of(index));
    }
    return NVML_NOT_FOUND;
}

PUBLIC int nvmlDeviceGetHandleByPciBusId_v2(const char *id, nvmlDevice *device) {
    unsigned bus;
    if (sscanf(id, "%*x:%x", &bus) != 1) return NVML_INVALID_ARGUMENT;
    for (int index = 0; index < hardware_device_count(); index++)
        if (hardware_pci_bus(index) == (int)bus)
            return nvml_check_device(*device = handle_of(index));
    return NVML_NOT_FOUND;
}

PUBLIC int nvmlDeviceGetIndex(nvmlDevice device, unsigned *index) {
    *index = index_of(device);
    return nvml_check_device(device);
}

// Minor numbers need not follow the index, so here they run backwards.
PUBLIC int nvmlDeviceGetMinorNumber(nvmlDevice device, unsigned *minor) {
    *minor = hardware_device_count() - 1 - index_of(device);
    return nvml_check_device(device);
}

PUBLIC int nvmlDeviceGetName(nvmlDevice device, char *buffer, unsigned length) {
    char name[96];
    hardware_name(index_of(device), name, sizeof name);
    return nvml_check_device(device) ?: nvml_copy_text(buffer, length, name);
}

PUBLIC int nvmlDeviceGetUUID(nvmlDevice device, char *buffer, unsigned length) {
    char uuid[UUID_TEXT_BYTES];
    hardware_uuid_text(index_of(device), uuid);
    return nvml_check_device(device) ?: nvml_copy_text(buffer, length, uuid);
}

struct pci_info {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
};

PUBLIC int nvmlDeviceGetPciInfo_v3(nvmlDevice device, struct pci_info *pci) {
    uint8_t bus = hardware_pci_bus(index_of(device));
    *pci = (struct pci_info){.bus = bus, .device_id = 0x20b010de};
    snprintf(pci->legacy_id, sizeof pci->legacy_id, "0000:%02X:00.0", bus);
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", bus);
    return nvml_check_device(device);
}

PUBLIC int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
PUBLIC int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }

// PyTorch asserts on success, and takes the untouched state to mean that there is no fabric.
PUBLIC int nvmlDeviceGetGpuFabricInfoV(nvmlDevice device) { return nvml_check_device(device); }
