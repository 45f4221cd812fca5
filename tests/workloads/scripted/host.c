// Operations on ordinary host memory.
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "script.h"

static void write_pages(char *pages, uint64_t bytes) {
    long page_bytes = sysconf(_SC_PAGESIZE);
    for (uint64_t at = 0; at < bytes; at += page_bytes) ((volatile char *)pages)[at] = 1;
}

void *map_pages(uint64_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) die("cannot map %" PRIu64 " bytes: %m", bytes);
    // Huge pages would make the resident size depend on the host's settings.
    madvise(pages, bytes, MADV_NOHUGEPAGE);
    write_pages(pages, bytes);
    return pages;
}

static void unmap(struct value *value) { munmap((void *)value->bits, value->bytes); }

static void touch(struct script *script) {
    struct value *value = take_value(script);
    value->bytes = take_number(script);
    value->bits = (uint64_t)map_pages(value->bytes);
    value->free = unmap;
}

static void rewrite(struct script *script) {
    struct value *value = take_value(script);
    uint64_t bytes = take_number(script);
    if (bytes > value->bytes) die("'%s' is smaller than that", value->name);
    write_pages((char *)value->bits, bytes);
}

static void free_value(struct script *script) {
    struct value *value = take_value(script);
    if (!value->free) die("'%s' holds nothing to free", value->name);
    value->free(value);
    value->free = NULL;
}

// From the page tables, which are exact where the kernel's counters are not.
static void print_resident(struct script *script) {
    FILE *rollup = fopen("/proc/thread-self/smaps_rollup", "r");
    if (!rollup) die("cannot read smaps_rollup: %m");
    uint64_t resident_kib;
    for (char line[256]; fgets(line, sizeof line, rollup);)
        if (sscanf(line, "Rss: %" SCNu64, &resident_kib) == 1)
            say("rss %" PRIu64, resident_kib << 10);
    fclose(rollup);
}

// Both calls wait for whoever is walking the address space. The pause leaves the CPU to others.
static void time_mappings(struct script *script) {
    const struct timespec pause = {.tv_nsec = 100000};
    uint64_t slowest_ns = 0;
    while (ppoll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, &pause, NULL) == 0) {
        uint64_t start_ns = now_ns();
        void *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page == MAP_FAILED || munmap(page, 1) != 0) die("cannot map a page: %m");
        uint64_t taken_ns = now_ns() - start_ns;
        if (taken_ns > slowest_ns) slowest_ns = taken_ns;
    }
    say("slowest %" PRIu64, slowest_ns);
}

const struct operation host_operations[] = {
    {"touch", "NAME SIZE: make host memory resident", touch},
    {"rewrite", "NAME SIZE: write to its first bytes again", rewrite},
    {"free", "NAME: free any kind of memory with the call that suits it", free_value},
    {"rss", "- print the resident bytes, as the kernel counts them", print_resident},
    {"time-mmap", "- map and unmap a page until input comes; print the slowest pair's ns", time_mappings},
    {0},
};
