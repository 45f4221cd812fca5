// Keeps the table of address ranges that the driver has handed out, and frees them.
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "driver.h"

enum { PAGE_BYTES = 4096 };

// Each region is in both: the tree finds an address, and the list is safe to free from.
static void *tree;
static struct region *list;

// Device addresses are inaccessible mappings: they never collide with host addresses, are reused
// after a free as the real ones are, and add nothing to the resident set.
uint64_t addresses_take(uint64_t bytes) {
    if (bytes > UINT64_MAX / 2) return 0;
    bytes = round_up(bytes, PAGE_BYTES);
    uint64_t slack_bytes = bytes < GRANULE_BYTES ? 0 : GRANULE_BYTES;
    void *mapping = mmap(NULL, bytes + slack_bytes, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return 0;
    uint64_t start = (uint64_t)mapping;
    if (slack_bytes == 0) return start;
    uint64_t aligned = round_up(start, GRANULE_BYTES);
    if (aligned > start) addresses_return(start, aligned - start);
    addresses_return(aligned + bytes, start + slack_bytes - aligned);
    return aligned;
}

void addresses_return(uint64_t address, uint64_t bytes) { munmap((void *)address, bytes); }

// Overlapping ranges compare equal.
static int compare(const void *left_pointer, const void *right_pointer) {
    const struct region *left = left_pointer, *right = right_pointer;
    if (left->address + left->bytes <= right->address) return -1;
    return right->address + right->bytes <= left->address;
}

bool region_add(struct region description) {
    if (tfind(&description, &tree, compare)) return false;
    struct region *region = malloc(sizeof *region);
    *region = description;
    region->next = list;
    if (list) list->previous = region;
    list = region;
    tsearch(region, &tree, compare);
    return true;
}

struct region *region_containing(uint64_t address) {
    struct region **node = tfind(&(struct region){.address = address, .bytes = 1}, &tree, compare);
    return node ? *node : NULL;
}

struct region *region_starting(uint64_t address, enum region_kind kind) {
    struct region *region = region_containing(address);
    return region && region->address == address && region->kind == kind ? region : NULL;
}

int region_free(struct region *region) {
    if (!region) return CUDA_INVALID_VALUE;
    if (region->charged_bytes) state_refund(visible_index(region->ordinal), region->charged_bytes);
    if (region->kind == POOLED) pool_give_back(region->pool, region->bytes);
    if (region->kind == MAPPED) physical_unmapped(region->physical);
    if (region->kind != MAPPED && region->kind != REGISTERED)
        addresses_return(region->address, region->bytes);
    tdelete(region, &tree, compare);
    *(region->previous ? &region->previous->next : &list) = region->next;
    if (region->next) region->next->previous = region->previous;
    free(region);
    return CUDA_SUCCESS;
}

void regions_free_context(const struct context *context) {
    for (struct region *region = list, *next; region; region = next) {
        next = region->next;
        if (region->context == context) region_free(region);
    }
}

static bool is_on_host(const struct region *region) {
    return region->kind == PINNED || region->kind == REGISTERED;
}

DRIVER_CALL(cuPointerGetAttribute, (void *value, int attribute, CUdeviceptr address),
            (value, attribute, address)) {
    const struct region *region = region_containing(address);
    if (!region) return CUDA_INVALID_VALUE;
    switch (attribute) {
    case POINTER_CONTEXT: *(CUcontext *)value = region->context; break;
    case POINTER_MEMORY_TYPE:
        *(int *)value = is_on_host(region) ? MEMORY_HOST : MEMORY_DEVICE;
        break;
    case POINTER_IS_MANAGED: *(int *)value = region->kind == MANAGED; break;
    case POINTER_ORDINAL: *(int *)value = region->ordinal; break;
    default: return CUDA_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}
