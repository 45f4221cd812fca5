// Usage: reloading DRIVER... For each in turn it loads the driver, says "loaded", reads a line,
// holds 64 MiB more than the time before, and unloads it.
#include <stdio.h>

#include "small_driver.h"

#define CALL(name, ...) ((int (*)(__VA_ARGS__))dlsym(driver, name))

int main(int count, char **arguments) {
    for (int turn = 1; turn < count; turn++) {
        void *driver = dlopen(arguments[turn], RTLD_NOW);
        if (!driver) abort();
        puts("loaded");
        fflush(stdout);
        getchar();
        uint64_t address;
        if (CALL("cuInit", unsigned)(0) || CALL("cuDevicePrimaryCtxRetain", void **, int)(&context, 0) ||
            CALL("cuCtxSetCurrent", void *)(context) ||
            CALL("cuMemAlloc_v2", uint64_t *, uint64_t)(&address, turn * FITTING_BYTES) ||
            CALL("cuMemFree_v2", uint64_t)(address) || dlclose(driver) ||
            dlopen(arguments[turn], RTLD_NOW | RTLD_NOLOAD))
            abort();
    }
}
