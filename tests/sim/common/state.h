// What each process holds on each device, shared through the file that GPUSIM_STATE names.
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { MAX_CLIENTS = 1024 };
enum { LIST_COMPUTE = 1, LIST_GRAPHICS = 2, LIST_MPS = 4 };

struct holding {
    // In the caller's namespace, where it is 0 for a process outside, and in the host's.
    int pid, host_pid;
    unsigned lists;
    uint64_t bytes;
};

bool state_open(void);
int state_holdings(int index, struct holding holdings[MAX_CLIENTS]);
uint64_t state_used_bytes(int index);
bool state_was_busy(int index);

// For the driver, which calls them under its own lock.
bool state_join(unsigned lists);
bool state_charge(int index, uint64_t bytes);
void state_refund(int index, uint64_t bytes);
void state_count_contexts(int index, int change);

void state_mark_busy(int index);
