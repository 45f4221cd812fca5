// Describes the simulated devices from the GPUSIM_* variables.
#include "hardware.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_api.h"

long setting_number(const char *variable, long fallback) {
    const char *text = getenv(variable);
    return text && *text ? atol(text) : fallback;
}

int setting_is(const char *variable, const char *value) {
    const char *text = getenv(variable);
    return text && strcmp(text, value) == 0;
}

static int partition_count(void) { return setting_number("GPUSIM_PARTITIONS", 0); }

int hardware_device_count(void) {
    long count = setting_number("GPUSIM_DEVICES", 2) + partition_count();
    return count < MAX_DEVICES ? count : MAX_DEVICES;
}

int hardware_card_count(void) { return hardware_device_count() - partition_count(); }
bool hardware_is_partitioned(int index) { return index == 0 && partition_count() > 0; }
bool hardware_is_partition(int index) { return index >= hardware_card_count(); }
int hardware_gpu_instance(int index) { return 7 + index - hardware_card_count(); }

uint64_t hardware_capacity_bytes(void) {
    return setting_number("GPUSIM_CAPACITY_MIB", 16384) * MIB;
}

uint64_t hardware_reserved_bytes(void) { return setting_number("GPUSIM_RESERVED_MIB", 500) * MIB; }

int hardware_pci_bus(int index) { return 0x1a + 8 * index; }

// The last name in the list serves for all later devices.
void hardware_name(int index, char *name, size_t length) {
    const char *item = getenv("GPUSIM_NAMES") ?: "Simulated GPU";
    for (; index > 0 && strchr(item, ','); index--) item = strchr(item, ',') + 1;
    snprintf(name, length, "%.*s", (int)strcspn(item, ","), item);
}

// The first byte differs between devices, so that a short prefix names one.
void hardware_uuid(int index, uint8_t uuid[UUID_BYTES]) {
    for (int at = 0; at < UUID_BYTES; at++) uuid[at] = 0xf0 - 0x10 * index + at;
}

void hardware_uuid_text(int index, char text[UUID_TEXT_BYTES]) {
    uint8_t uuid[UUID_BYTES];
    hardware_uuid(index, uuid);
    text = stpcpy(text, hardware_is_partition(index) ? "MIG" : "GPU");
    for (int at = 0; at < UUID_BYTES; at++) {
        if (at == 0 || at == 4 || at == 6 || at == 8 || at == 10) *text++ = '-';
        text += sprintf(text, "%02x", uuid[at]);
    }
}
