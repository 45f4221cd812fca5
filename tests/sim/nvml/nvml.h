// What the simulated NVML's files share.
#pragma once
#include "../common/export.h"
#include "../common/hardware.h"
#include "../common/nvml_api.h"
#include "../common/state.h"

// A handle is the device's index plus one, so that it is never null.
static inline nvmlDevice handle_of(int index) { return (nvmlDevice)(uintptr_t)(index + 1); }
static inline int index_of(nvmlDevice device) { return (int)(uintptr_t)device - 1; }

int nvml_check_library(void);
int nvml_check_device(nvmlDevice device);
// For readings that change, which is where GPUSIM_NVML plants its faults.
int nvml_check_reading(nvmlDevice device);
int nvml_copy_text(char *buffer, unsigned length, const char *text);
