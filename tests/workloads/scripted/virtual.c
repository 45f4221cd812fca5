// Operations on the driver's virtual memory management.
#include <string.h>

#include "libraries.h"

static CUdeviceptr take_address(struct script *script) {
    CUdeviceptr start = take_value(script)->bits;
    return start + take_number(script);
}

static void reserve(struct script *script) {
    struct value *range = take_value(script);
    range->bytes = take_number(script);
    DRIVER(cuMemAddressReserve, &range->bits, range->bytes, 0, 0, 0);
}

CUmemAllocationProp take_location(struct script *script) {
    CUmemAllocationProp where = {.type = ALLOCATION_PINNED, .location_type = LOCATION_HOST_NUMA};
    if (strcmp(take_word(script), "host") != 0) {
        script->next--;
        where.location_type = LOCATION_DEVICE;
        where.location_id = take_number(script);
    }
    return where;
}

static void create(struct script *script) {
    struct value *handle = take_request(script, NULL);
    CUmemAllocationProp where = take_location(script);
    DRIVER(cuMemCreate, &handle->bits, handle->bytes, &where, 0);
}

// Only the simulator takes a size for a descriptor.
static void import(struct script *script) {
    enum { DESCRIPTOR = 1 };
    struct value *handle = take_request(script, NULL);
    DRIVER(cuMemImportFromShareableHandle, &handle->bits, (void *)handle->bytes, DESCRIPTOR);
}

static void map(struct script *script) {
    struct value *handle = take_value(script);
    DRIVER(cuMemMap, take_address(script), handle->bytes, 0, handle->bits, 0);
}

static void unmap(struct script *script) {
    CUdeviceptr address = take_address(script);
    DRIVER(cuMemUnmap, address, take_number(script));
}

static void retain(struct script *script) {
    struct value *handle = take_value(script);
    DRIVER(cuMemRetainAllocationHandle, &handle->bits, (void *)take_address(script));
}

static void release(struct script *script) { DRIVER(cuMemRelease, take_value(script)->bits); }

static void print_value(struct script *script) {
    struct value *value = take_value(script);
    say("%s %#lx", value->name, (unsigned long)value->bits);
}

const struct operation virtual_operations[] = {
    {"reserve", "RANGE SIZE: addresses only", reserve},
    {"create", "HANDLE SIZE ORDINAL|host", create},
    {"import", "HANDLE SIZE: memory of another process", import},
    {"map", "HANDLE RANGE OFFSET", map},
    {"unmap", "RANGE OFFSET SIZE", unmap},
    {"retain", "HANDLE RANGE OFFSET: a new reference to what is mapped there", retain},
    {"release", "HANDLE", release},
    {"print", "NAME: print the name and its handle or address", print_value},
    {0},
};
