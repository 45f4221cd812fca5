// Keeps the table of GPU clients that all processes on one simulated machine share.
//
// A client owns its row by holding a POSIX record lock on it. The kernel drops that lock at exit,
// SIGKILL and exec, and fork does not pass it on: the very lifetime of a process's GPU memory.
// Closing any descriptor of the file would drop it too, so none is ever closed.
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "hardware.h"

enum { WRITERS_LOCK = MAX_CLIENTS, UTILISATION_WINDOW_MS = 1000 };

struct client {
    _Atomic unsigned lists;
    _Atomic int host_pid;
    _Atomic int contexts[MAX_DEVICES];
    _Atomic uint64_t bytes[MAX_DEVICES];
};

static struct table {
    _Atomic int rows_used;
    _Atomic uint64_t busy_until_ms[MAX_DEVICES];
    struct client clients[MAX_CLIENTS];
} *table;

static int file = -1;
static struct client *self;

bool state_open(void) {
    if (table) return true;
    const char *path = getenv("GPUSIM_STATE");
    if (file < 0)
        file = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)
                    : memfd_create("gpusim", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, sizeof *table) != 0) return false;
    void *mapping = mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapping != MAP_FAILED) table = mapping;
    return table != NULL;
}

static void set_lock(int position, short type) {
    struct flock lock = {.l_type = type, .l_start = position, .l_len = 1};
    TEMP_FAILURE_RETRY(fcntl(file, F_SETLKW, &lock));
}

// Gives -1 for a free row. Unlike F_GETLK, this query also sees the caller's own lock.
static int owner_pid(int row) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = row, .l_len = 1};
    return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK ? lock.l_pid : -1;
}

static int own_host_pid(void) {
    char pid[16] = "";
    if (readlink(getenv("GPUSIM_HOST_SELF") ?: "/proc/self", pid, sizeof pid - 1) < 0) return 0;
    return atoi(pid);
}

bool state_join(unsigned lists) {
    set_lock(WRITERS_LOCK, F_WRLCK);
    int row = 0;
    while (row < MAX_CLIENTS && owner_pid(row) >= 0) row++;
    if (row < MAX_CLIENTS) {
        // Cleared before it is owned, or a reader could see the last owner's bytes under our pid.
        self = &table->clients[row];
        *self = (struct client){.lists = lists, .host_pid = own_host_pid()};
        set_lock(row, F_WRLCK);
        if (row >= table->rows_used) table->rows_used = row + 1;
    }
    set_lock(WRITERS_LOCK, F_UNLCK);
    return self != NULL;
}

int state_holdings(int index, struct holding holdings[MAX_CLIENTS]) {
    int count = 0;
    for (int row = 0; row < table->rows_used; row++) {
        const struct client *client = &table->clients[row];
        // Asking for an owner walks every lock, and the tracer's CPU time would be charged for it.
        if (!client->bytes[index] && !client->contexts[index]) continue;
        struct holding holding = {.pid = owner_pid(row)};
        holding.host_pid = client->host_pid;
        holding.lists = client->lists;
        holding.bytes = client->bytes[index];
        if (holding.pid >= 0 && (holding.bytes || client->contexts[index]))
            holdings[count++] = holding;
    }
    return count;
}

uint64_t state_used_bytes(int index) {
    struct holding holdings[MAX_CLIENTS];
    uint64_t bytes = 0;
    for (int at = state_holdings(index, holdings); at-- > 0;) bytes += holdings[at].bytes;
    return bytes;
}

bool state_charge(int index, uint64_t bytes) {
    uint64_t usable_bytes = hardware_capacity_bytes() - hardware_reserved_bytes();
    set_lock(WRITERS_LOCK, F_WRLCK);
    bool fits = bytes <= usable_bytes - state_used_bytes(index);
    if (fits) self->bytes[index] += bytes;
    set_lock(WRITERS_LOCK, F_UNLCK);
    return fits;
}

void state_refund(int index, uint64_t bytes) { self->bytes[index] -= bytes; }

void state_count_contexts(int index, int change) { self->contexts[index] += change; }

static uint64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * UINT64_C(1000) + now.tv_nsec / 1000000;
}

void state_mark_busy(int index) { table->busy_until_ms[index] = now_ms() + UTILISATION_WINDOW_MS; }

bool state_was_busy(int index) { return now_ms() < table->busy_until_ms[index]; }
