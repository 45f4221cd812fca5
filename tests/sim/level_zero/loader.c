// Stands in for Intel's libze_loader, on a machine where a device's handle is its PCI bus.
#include <stdint.h>

#include "../common/export.h"

enum { SUCCESS = 0, OUT_OF_DEVICE_MEMORY = 0x70000003, CAPACITY_SHIFT = 34 };

struct physical_description {
    uint32_t type;
    void *next;
    uint32_t flags;
    uint64_t bytes;
};

struct pci_properties {
    uint32_t type;
    void *next;
    uint32_t domain, bus, device, function;
};

static uint64_t next_address = 1ull << 44;
static volatile int last_status;

static int take(uint64_t *address, uint64_t bytes) {
    if (bytes >> CAPACITY_SHIFT) return last_status = OUT_OF_DEVICE_MEMORY;
    *address = __atomic_fetch_add(&next_address, 1ull << CAPACITY_SHIFT, __ATOMIC_RELAXED);
    return last_status = SUCCESS;
}

PUBLIC int zeInit(uint32_t flags) { return last_status = SUCCESS; }

PUBLIC int zeDevicePciGetPropertiesExt(uint64_t device, struct pci_properties *properties) {
    *properties = (struct pci_properties){.bus = device};
    return SUCCESS;
}

PUBLIC int zeMemAllocDevice(void *context, void *description, uint64_t bytes, uint64_t alignment,
                            uint64_t device, uint64_t *address) {
    return take(address, bytes);
}

PUBLIC int zeMemAllocHost(void *context, void *description, uint64_t bytes, uint64_t alignment,
                          uint64_t *address) {
    return take(address, bytes);
}

PUBLIC int zeMemAllocShared(void *context, void *on_device, void *on_host, uint64_t bytes, uint64_t alignment,
                            uint64_t device, uint64_t *address) {
    return take(address, bytes);
}

PUBLIC int zePhysicalMemCreate(void *context, uint64_t device, const struct physical_description *description,
                               uint64_t *handle) {
    return take(handle, description->bytes);
}

PUBLIC int zeMemFree(void *context, uint64_t address) { return last_status = SUCCESS; }
PUBLIC int zeMemFreeExt(void *context, void *description, uint64_t address) { return last_status = SUCCESS; }
PUBLIC int zePhysicalMemDestroy(void *context, uint64_t handle) { return last_status = SUCCESS; }
PUBLIC int zeContextDestroy(void *context) { return last_status = SUCCESS; }
