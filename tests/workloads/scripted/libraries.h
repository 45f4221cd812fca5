// How operations reach the CUDA driver and runtime, real or simulated.
#pragma once
#include "../../sim/common/cuda_api.h"
#include "script.h"

extern bool through_runtime;

void *driver_symbol(const char *name);
void *runtime_symbol(const char *name);
void check(const char *call, int result);
// NAME SIZE, of memory that is about to be allocated.
struct value *take_request(struct script *script, void (*free)(struct value *));
// ORDINAL|host
CUmemAllocationProp take_location(struct script *script);

#define DRIVER_FUNCTION(name) ((__typeof__(name) *)driver_symbol(#name))
#ifdef STATIC_RUNTIME
#define RUNTIME_FUNCTION(name) name
#else
#define RUNTIME_FUNCTION(name) ((__typeof__(name) *)runtime_symbol(#name))
#endif

// A failed call ends the process, unless it is under `try`.
#define DRIVER(name, ...) check(#name, DRIVER_FUNCTION(name)(__VA_ARGS__))
#define RUNTIME(name, ...) check(#name, RUNTIME_FUNCTION(name)(__VA_ARGS__))
