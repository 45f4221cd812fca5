// Maps ordinals to devices, from CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER as they are at cuInit.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

static int indices[MAX_DEVICES];
static int count;

int visible_count(void) { return count; }
bool visible_has(int ordinal) { return ordinal >= 0 && ordinal < count; }
int visible_index(int ordinal) { return indices[ordinal]; }

// CUDA's default order puts the fastest device first, and so can differ from NVML's.
static int index_in_cuda_order(int position) {
    if (setting_is("CUDA_DEVICE_ORDER", "PCI_BUS_ID")) return position;
    int fastest = setting_number("GPUSIM_FASTEST", 0);
    return position == 0 ? fastest : position - (position <= fastest);
}

static int index_by_uuid_prefix(const char *prefix, size_t length) {
    int match = -1;
    for (int index = 0; index < hardware_device_count(); index++) {
        char uuid[UUID_TEXT_BYTES];
        hardware_uuid_text(index, uuid);
        if (strncasecmp(uuid, prefix, length) != 0) continue;
        if (match >= 0) return -1;
        match = index;
    }
    return match;
}

static int index_by_instance(const char *item) {
    int instance = -1;
    sscanf(item, "MIG-GPU-%*[^/]/%d/0", &instance);
    for (int index = hardware_card_count(); index < hardware_device_count(); index++)
        if (hardware_gpu_instance(index) == instance) return index;
    return -1;
}

// A job that is given a partitioned card runs on its first partition.
static int usable(int index) {
    return hardware_is_partitioned(index) ? hardware_card_count() : index;
}

static int index_of_item(const char *item, size_t length) {
    if (strncmp(item, "MIG-GPU-", 8) == 0) return index_by_instance(item);
    if (strncmp(item, "GPU-", 4) == 0 || strncmp(item, "MIG-", 4) == 0)
        return index_by_uuid_prefix(item, length);
    char *end;
    long position = strtol(item, &end, 10);
    bool valid = end != item && position >= 0 && position < hardware_card_count();
    return valid ? index_in_cuda_order(position) : -1;
}

int visible_read(void) {
    const char *item = getenv("CUDA_VISIBLE_DEVICES");
    if (!item)
        for (; count < hardware_card_count(); count++)
            indices[count] = usable(index_in_cuda_order(count));
    while (item) {
        size_t length = strcspn(item, ",");
        int index = usable(index_of_item(item, length));
        if (index < 0) break;
        for (int ordinal = 0; ordinal < count; ordinal++)
            if (indices[ordinal] == index) return CUDA_INVALID_DEVICE;
        indices[count++] = index;
        item = item[length] ? item + length + 1 : NULL;
    }
    return count ? CUDA_SUCCESS : CUDA_NO_DEVICE;
}
