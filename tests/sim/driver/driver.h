// What the simulated driver's files share; all of it is guarded by the lock that exports take.
#pragma once
#include <stdbool.h>

#include "../common/cuda_api.h"
#include "../common/export.h"
#include "../common/hardware.h"
#include "../common/state.h"

#define GRANULE_BYTES (2 * MIB)

// In place of an ordinal, for memory that no device is charged for.
enum { UNCHARGED = -1 };

static inline uint64_t round_up(uint64_t bytes, uint64_t step_bytes) {
    return (bytes + step_bytes - 1) / step_bytes * step_bytes;
}

// init.c
enum { INHERITED_BY_FORK = 0x600df00d };
extern __attribute__((visibility("hidden"))) int driver_origin;
bool driver_lock_if_ready(void);
void driver_unlock(void);

// Defines an export whose body, which follows the macro, runs under the driver's lock.
// The export itself is a compare with a global and a conditional jump, as NVIDIA's begin, so that
// a tracer meets the same choice of probe site.
#define DRIVER_CALL(name, parameters, arguments)                                                   \
    static int name##_body parameters;                                                             \
    static __attribute__((noipa)) int name##_locked parameters {                                   \
        if (!driver_lock_if_ready()) return CUDA_NOT_INITIALIZED;                                  \
        int result = name##_body arguments;                                                        \
        driver_unlock();                                                                           \
        return result;                                                                             \
    }                                                                                              \
    PUBLIC int name parameters {                                                                   \
        if (driver_origin == INHERITED_BY_FORK) return CUDA_NOT_INITIALIZED;                       \
        return name##_locked arguments;                                                            \
    }                                                                                              \
    static int name##_body parameters

// visible.c
int visible_read(void);
int visible_count(void);
bool visible_has(int ordinal);
int visible_index(int ordinal);

// context.c
struct context {
    int ordinal;
    bool active;
    int references;
    uint64_t overhead_bytes;
    struct context *primary; // of which a green context is a view
};
// The calling thread's context, or NULL if it has none or that one was destroyed.
struct context *context_current(void);

// regions.c
enum region_kind { PLAIN, MANAGED, ARRAY, PINNED, REGISTERED, POOLED, MAPPED };
struct region {
    uint64_t address, bytes;
    enum region_kind kind;
    int ordinal;
    uint64_t charged_bytes;
    struct context *context; // NULL for memory that outlives contexts
    struct pool *pool;
    struct physical *physical;
    struct region *previous, *next;
};
uint64_t addresses_take(uint64_t bytes);
void addresses_return(uint64_t address, uint64_t bytes);
bool region_add(struct region region);
struct region *region_containing(uint64_t address);
struct region *region_starting(uint64_t address, enum region_kind kind);
int region_free(struct region *region);
void regions_free_context(const struct context *context);

// pools.c
void pool_give_back(struct pool *pool, uint64_t bytes);
void pools_release_excess(void);

// streams.c
int stream_ordinal(CUstream stream);
bool stream_is_capturing(CUstream stream);

// virtual.c
void physical_unmapped(struct physical *physical);
