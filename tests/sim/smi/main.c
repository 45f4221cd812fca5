// Answers the few CSV queries of `nvidia-smi` that gpu_tracker makes, from the simulated NVML.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../common/nvml_api.h"
#include "../common/state.h"

int nvmlDeviceGetCount_v2(unsigned *count);
int nvmlDeviceGetUUID(nvmlDevice device, char *buffer, unsigned length);
int nvmlDeviceGetUtilizationRates(nvmlDevice device, unsigned percents[2]);

static void check(int result) {
    if (result == NVML_SUCCESS) return;
    fprintf(stderr, "nvidia-smi: NVML gave error %d\n", result);
    exit(1);
}

static nvmlMemory_v2 print_uuid_and_read_memory(nvmlDevice device) {
    char uuid[96];
    nvmlMemory_v2 memory = {.version = NVML_MEMORY_V2};
    check(nvmlDeviceGetUUID(device, uuid, sizeof uuid) ?: nvmlDeviceGetMemoryInfo_v2(device, &memory));
    printf("%s, ", uuid);
    return memory;
}

static void print_capacity(nvmlDevice device) {
    printf("%" PRIu64 " MiB\n", print_uuid_and_read_memory(device).total_bytes >> 20);
}

static void print_use(nvmlDevice device) {
    unsigned percents[2];
    check(nvmlDeviceGetUtilizationRates(device, percents));
    printf("%" PRIu64 " MiB, %u %%\n", print_uuid_and_read_memory(device).used_bytes >> 20, percents[0]);
}

static void print_processes(nvmlDevice device) {
    nvmlProcessInfo processes[MAX_CLIENTS];
    unsigned count = MAX_CLIENTS;
    check(nvmlDeviceGetComputeRunningProcesses_v3(device, &count, processes));
    for (unsigned at = 0; at < count; at++)
        printf("%u, %" PRIu64 " MiB\n", processes[at].pid, processes[at].bytes >> 20);
}

static const struct query {
    const char *option, *header;
    void (*print)(nvmlDevice);
} queries[] = {
    {"--query-gpu=uuid,memory.total", "uuid, memory.total [MiB]", print_capacity},
    {"--query-gpu=uuid,memory.used,utilization.gpu", "uuid, memory.used [MiB], utilization.gpu [%]", print_use},
    {"--query-compute-apps=pid,used_gpu_memory", "pid, used_gpu_memory [MiB]", print_processes},
    {0},
};

int main(int count, char **arguments) {
    unsigned devices;
    check(nvmlInit_v2() ?: nvmlDeviceGetCount_v2(&devices));
    // With no query, the caller only wants to know that there is a driver.
    if (count == 1) return 0;
    const struct query *query = queries;
    while (query->option && strcmp(query->option, arguments[1]) != 0) query++;
    if (!query->option) {
        fprintf(stderr, "nvidia-smi: %s is not simulated; add it to sim/smi/main.c\n", arguments[1]);
        return 2;
    }
    puts(query->header);
    for (unsigned index = 0; index < devices; index++) {
        nvmlDevice device;
        check(nvmlDeviceGetHandleByIndex_v2(index, &device));
        query->print(device);
    }
    return 0;
}
