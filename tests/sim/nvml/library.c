// Starts and stops the simulated NVML, and makes it fail or hang as GPUSIM_NVML asks.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvml.h"

static _Atomic int users;

static void hang_if(const char *fault) {
    while (setting_is("GPUSIM_NVML", fault)) pause();
}

static int init(void) {
    hang_if("hang-at-init");
    if (setting_is("GPUSIM_NVML", "fail-at-init") || !state_open()) return NVML_DRIVER_NOT_LOADED;
    users++;
    return NVML_SUCCESS;
}

int nvml_check_library(void) { return users > 0 ? NVML_SUCCESS : NVML_UNINITIALIZED; }

int nvml_check_device(nvmlDevice device) {
    bool exists = index_of(device) >= 0 && index_of(device) < hardware_device_count();
    return nvml_check_library() ?: exists ? NVML_SUCCESS : NVML_INVALID_ARGUMENT;
}

int nvml_check_reading(nvmlDevice device) {
    hang_if("hang-at-reading");
    if (setting_is("GPUSIM_NVML", "fail-at-reading")) return NVML_GPU_IS_LOST;
    if (hardware_is_partitioned(index_of(device))) return NVML_NO_PERMISSION;
    return nvml_check_device(device);
}

int nvml_copy_text(char *buffer, unsigned length, const char *text) {
    if (strlen(text) >= length) return NVML_INSUFFICIENT_SIZE;
    strcpy(buffer, text);
    return NVML_SUCCESS;
}

PUBLIC int nvmlInit(void) { return init(); }
PUBLIC int nvmlInit_v2(void) { return init(); }
PUBLIC int nvmlInitWithFlags(unsigned flags) { return init(); }

PUBLIC int nvmlShutdown(void) {
    int result = nvml_check_library();
    if (result == NVML_SUCCESS) users--;
    return result;
}

PUBLIC const char *nvmlErrorString(int error) {
    return error == NVML_SUCCESS ? "Success" : "Error in the simulated NVML";
}

PUBLIC int nvmlSystemGetDriverVersion(char *version, unsigned length) {
    const char *text = getenv("GPUSIM_VERSION") ?: "595.45.04";
    return nvml_check_library() ?: nvml_copy_text(version, length, text);
}

PUBLIC int nvmlSystemGetNVMLVersion(char *version, unsigned length) {
    return nvml_copy_text(version, length, "13.595.45.04");
}

PUBLIC int nvmlSystemGetCudaDriverVersion(int *version) {
    *version = CUDA_VERSION;
    return NVML_SUCCESS;
}

PUBLIC int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = CUDA_VERSION;
    return NVML_SUCCESS;
}
