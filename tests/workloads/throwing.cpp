// A framework's allocator that throws when the driver refuses, and a caller that asks again for less.
#include <cstdio>
#include <new>

#include "small_driver.h"

__attribute__((noinline)) void allocate(uint64_t bytes) {
    if (allocate_and_free(bytes)) throw std::bad_alloc();
    puts("allocated");
}

int main() {
    start_driver();
    try {
        allocate(TOO_MANY_BYTES);
    } catch (const std::bad_alloc &) {
        puts("refused");
        allocate(FITTING_BYTES);
    }
}
