// Keeps counters shaped and exported as PyTorch's are, for machines too slow to import it.
// Usage: counters kill|exit. It says "ready", reads a line, reaches its peak and ends at once.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default"), used))
#define NAMESPACE "3c104cuda20CUDACachingAllocator"
#define CLASS NAMESPACE "6Native22NativeCachingAllocator"

enum { MIB = 1 << 20 };
enum { TENSORS, SEGMENTS, ACTIVE_BLOCKS, SPLIT_BLOCKS, ALLOCATED, RESERVED, ACTIVE, SPLIT, REQUESTED, KINDS };
enum { ALL, SMALL, LARGE, POOLS };

static struct device {
    char mutex[40];
    struct { int64_t current, peak, allocated, freed; } stats[KINDS][POOLS];
    char rest[4096];
} device;

static struct device *devices[] = {&device};
static const char *type_info[] = {NULL, "N" CLASS "E"};
static const void *virtual_table[] = {type_info, NULL};

static struct {
    const void **methods;
    char mutex_and_blocks[72];
    struct device **begin, **end, **capacity;
} object = {&virtual_table[1], "", devices, devices + 1, devices + 1};

EXPORTED void *allocator __asm__("_ZN" NAMESPACE "9allocatorE") = &object;

EXPORTED void reset_peaks(void) __asm__("_ZN" CLASS "14resetPeakStatsEi");
void reset_peaks(void) {
    for (int kind = 0; kind < KINDS; kind++)
        for (int pool = 0; pool < POOLS; pool++)
            device.stats[kind][pool].peak = device.stats[kind][pool].current;
}

static void grow(int kind, int64_t amount) {
    for (int pool = ALL; pool < POOLS; pool += LARGE) {
        device.stats[kind][pool].allocated += amount;
        device.stats[kind][pool].peak = device.stats[kind][pool].current += amount;
    }
}

// One tensor, in a segment that is 2 MiB larger.
static void allocate(int64_t bytes) {
    for (int kind = TENSORS; kind <= SPLIT_BLOCKS; kind++) grow(kind, 1);
    grow(ALLOCATED, bytes);
    grow(ACTIVE, bytes);
    grow(REQUESTED, bytes);
    grow(RESERVED, bytes + 2 * MIB);
    grow(SPLIT, 2 * MIB);
}

int main(int count, char **arguments) {
    allocate(10 * MIB);
    puts("ready");
    fflush(stdout);
    getchar();
    allocate(700 * MIB);
    if (count > 1 && strcmp(arguments[1], "kill") == 0) raise(SIGKILL);
    _exit(0);
}
