// Answers the questions that nvitop asks at each look and that have nothing to do with memory.
#include "nvml.h"

// Its outputs start as zeros. A refusal would raise an exception there, and add to its CPU time.
#define LEAVES_ZERO(name)                                                                          \
    PUBLIC int nvmlDeviceGet##name(nvmlDevice device) { return nvml_check_device(device); }

LEAVES_ZERO(ClockInfo)
LEAVES_ZERO(ComputeMode)
LEAVES_ZERO(CudaComputeCapability)
LEAVES_ZERO(DecoderUtilization)
LEAVES_ZERO(DisplayActive)
LEAVES_ZERO(DisplayMode)
LEAVES_ZERO(DriverModel)
LEAVES_ZERO(EncoderUtilization)
LEAVES_ZERO(FanSpeed)
LEAVES_ZERO(MaxClockInfo)
LEAVES_ZERO(PcieThroughput)
LEAVES_ZERO(PerformanceState)
LEAVES_ZERO(PersistenceMode)
LEAVES_ZERO(PowerManagementLimit)
LEAVES_ZERO(PowerUsage)
LEAVES_ZERO(Temperature)
LEAVES_ZERO(TotalEccErrors)

// There are no samples.
PUBLIC int nvmlDeviceGetProcessUtilization(void) { return NVML_NOT_FOUND; }
