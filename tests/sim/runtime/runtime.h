// What the simulated runtime's files share; RUNTIME_MAJOR is the CUDA version being built.
#pragma once
#include "../common/cuda_api.h"
#include "../common/export.h"

// The driver's export of that name. The first use loads the driver, and each site looks up once.
#define DRIVER(name)                                                                               \
    ({                                                                                             \
        static __typeof__(name) *_Atomic function;                                                 \
        if (!function) function = runtime_driver_symbol(#name);                                    \
        function;                                                                                  \
    })

// Call the driver once it is initialised, or once the thread has a context, and keep any error.
#define WITH_DRIVER(call) runtime_note(DRIVER(cuInit)(0) ?: (call))
#define WITH_CONTEXT(call) runtime_note(runtime_enter_context() ?: (call))

void *runtime_driver_symbol(const char *name);
int runtime_note(int result);
int runtime_enter_context(void);
