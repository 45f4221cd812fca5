// Operations that choose devices and manage contexts.
#include <stdio.h>

#include "libraries.h"

static void init(struct script *script) { DRIVER(cuInit, 0); }

static void select_device(struct script *script) {
    int ordinal = take_number(script);
    if (through_runtime) {
        RUNTIME(cudaSetDevice, ordinal);
        return;
    }
    CUcontext context = NULL;
    DRIVER(cuInit, 0);
    DRIVER(cuDevicePrimaryCtxRetain, &context, ordinal);
    DRIVER(cuCtxSetCurrent, context);
}

static void print_uuid(struct script *script) {
    uint8_t uuid[16] = {0};
    DRIVER(cuDeviceGetUuid_v2, uuid, take_number(script));
    char text[40], *end = text;
    for (int at = 0; at < 16; at++)
        end += sprintf(end, at == 4 || at == 6 || at == 8 || at == 10 ? "-%02x" : "%02x", uuid[at]);
    say("uuid GPU-%s", text);
}

static void ask_card_uuid(struct script *script) {
    DRIVER(cuDeviceGetUuid, (uint8_t[16]){0}, take_number(script));
}

static void release_device(struct script *script) {
    DRIVER(cuDevicePrimaryCtxRelease_v2, take_number(script));
}

static void reset_device(struct script *script) {
    int ordinal = take_number(script);
    if (through_runtime) {
        RUNTIME(cudaSetDevice, ordinal);
        RUNTIME(cudaDeviceReset);
    } else {
        DRIVER(cuDevicePrimaryCtxReset_v2, ordinal);
    }
}

static void destroy_context(struct value *value) {
    DRIVER(cuCtxDestroy_v2, (CUcontext)value->bits);
}

static void create_context(struct script *script) {
    struct value *value = take_value(script);
    CUcontext context = NULL;
    DRIVER(cuInit, 0);
    DRIVER(cuCtxCreate_v2, &context, 0, take_number(script));
    value->bits = (uint64_t)context;
    value->free = destroy_context;
}

static void push(struct script *script) {
    DRIVER(cuCtxPushCurrent_v2, (CUcontext)take_value(script)->bits);
}

static void pop(struct script *script) { DRIVER(cuCtxPopCurrent_v2, &(CUcontext){NULL}); }

static void synchronize(struct script *script) {
    through_runtime ? RUNTIME(cudaDeviceSynchronize) : DRIVER(cuCtxSynchronize);
}

const struct operation context_operations[] = {
    {"init", "- call cuInit", init},
    {"device", "ORDINAL: retain its primary context and make that current", select_device},
    {"uuid", "ORDINAL: print the device's UUID", print_uuid},
    {"card-uuid", "ORDINAL: ask in the older way, which names a partition's card", ask_card_uuid},
    {"release-device", "ORDINAL: drop a reference to its primary context", release_device},
    {"reset-device", "ORDINAL", reset_device},
    {"context", "NAME ORDINAL: create and push a context, which 'free' destroys", create_context},
    {"push", "NAME", push},
    {"pop", "", pop},
    {"sync", "", synchronize},
    {0},
};
