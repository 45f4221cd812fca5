// What the scripted workload's files share: the words of a script, and the values it has named.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// The words from `next` up to `end` are still to be run.
struct script {
    char **next, **end;
};

struct operation {
    const char *name, *usage;
    void (*run)(struct script *);
};

// Each list ends with an empty entry.
extern const struct operation control_operations[], host_operations[], library_operations[],
    context_operations[], memory_operations[], virtual_operations[], pool_operations[];

// An address, handle or context that the script has given a name.
struct value {
    char name[32];
    uint64_t bits, bytes;
    void (*free)(struct value *);
};

void run_one(struct script *script);
void run_all(struct script script);

char *take_word(struct script *script);
// A whole number, times 2^10, 2^20 or 2^30 if it ends in K, M or G.
uint64_t take_number(struct script *script);
struct script take_block(struct script *script);
struct value *take_value(struct script *script);

// Lines go out whole and unbuffered, so that forks neither repeat nor split them.
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
__attribute__((format(printf, 1, 2), noreturn)) void die(const char *format, ...);
// Reads no further than the line's end, which leaves the rest to other processes.
bool read_line(char *line, int capacity);
void *map_pages(uint64_t bytes);
uint64_t now_ns(void);
