// Selects a thread's device through the driver's primary contexts, and describes devices.
#include <pthread.h>
#include <string.h>

#include "../common/hardware.h"
#include "runtime.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUcontext primaries[MAX_DEVICES];
static __thread int selected_ordinal;

// The runtime holds one reference to each primary context, however many threads use it.
static int select_device(int ordinal) {
    int device;
    int result = DRIVER(cuInit)(0) ?: DRIVER(cuDeviceGet)(&device, ordinal);
    if (result != CUDA_SUCCESS) return result;
    pthread_mutex_lock(&lock);
    if (!primaries[device]) result = DRIVER(cuDevicePrimaryCtxRetain)(&primaries[device], device);
    CUcontext context = primaries[device];
    pthread_mutex_unlock(&lock);
    if (result != CUDA_SUCCESS) return result;
    selected_ordinal = ordinal;
    return DRIVER(cuCtxSetCurrent)(context);
}

// A context made current through the driver takes precedence over the selected device.
static int current_ordinal(void) {
    int ordinal;
    return DRIVER(cuCtxGetDevice)(&ordinal) == CUDA_SUCCESS ? ordinal : selected_ordinal;
}

int runtime_enter_context(void) {
    int ordinal;
    if (DRIVER(cuCtxGetDevice)(&ordinal) == CUDA_SUCCESS) return CUDA_SUCCESS;
    return select_device(selected_ordinal);
}

PUBLIC int cudaSetDevice(int ordinal) { return runtime_note(select_device(ordinal)); }

PUBLIC int cudaGetDevice(int *ordinal) {
    *ordinal = current_ordinal();
    return CUDA_SUCCESS;
}

// The real runtime too binds the form without a suffix.
PUBLIC int cudaDeviceReset(void) {
    int ordinal = current_ordinal();
    pthread_mutex_lock(&lock);
    primaries[ordinal] = NULL;
    pthread_mutex_unlock(&lock);
    return WITH_DRIVER(DRIVER(cuDevicePrimaryCtxReset)(ordinal));
}

PUBLIC int cudaGetDeviceCount(int *count) {
    *count = 0;
    return WITH_DRIVER(DRIVER(cuDeviceGetCount)(count));
}

PUBLIC int cudaDeviceGetAttribute(int *value, int attribute, int ordinal) {
    return WITH_DRIVER(DRIVER(cuDeviceGetAttribute)(value, attribute, ordinal));
}

PUBLIC int cudaDeviceGetPCIBusId(char *id, int length, int ordinal) {
    return WITH_DRIVER(DRIVER(cuDeviceGetPCIBusId)(id, length, ordinal));
}

PUBLIC int cudaDeviceCanAccessPeer(int *can_access, int ordinal, int peer_ordinal) {
    *can_access = 0;
    return CUDA_SUCCESS;
}

#define BY_MAJOR(in_12, in_13) (RUNTIME_MAJOR == 12 ? (in_12) : (in_13))

enum { NAME_BYTES = 256, UUID_OFFSET = 256, TOTAL_OFFSET = 288 };
enum { PROPERTIES_BYTES = BY_MAJOR(1032, 1008) };

// Where each driver attribute lies in cudaDeviceProp. The struct is zeroed and little-endian, so
// an int also fills a size_t field.
static const struct {
    int attribute, offset;
} properties_layout[] = {
    {8, 296}, {12, 304}, {10, 308}, {1, 320}, {2, 324},  {3, 328},
    {4, 332}, {5, 336},  {6, 340},  {7, 344}, {75, 360}, {76, 364},
    {16, BY_MAJOR(388, 384)}, {33, BY_MAJOR(584, 568)}, {38, BY_MAJOR(616, 596)},
    {39, BY_MAJOR(624, 604)}, {81, BY_MAJOR(640, 624)}, {82, BY_MAJOR(648, 632)},
    {97, BY_MAJOR(696, 672)}, {106, BY_MAJOR(712, 688)},
};

static int describe(char *properties, int ordinal) {
    memset(properties, 0, PROPERTIES_BYTES);
    for (size_t at = 0; at < sizeof properties_layout / sizeof *properties_layout; at++)
        DRIVER(cuDeviceGetAttribute)((int *)(properties + properties_layout[at].offset),
                                     properties_layout[at].attribute, ordinal);
    uint8_t *uuid = (uint8_t *)properties + UUID_OFFSET;
    return DRIVER(cuDeviceGetName)(properties, NAME_BYTES, ordinal)
               ?: BY_MAJOR(DRIVER(cuDeviceGetUuid), DRIVER(cuDeviceGetUuid_v2))(uuid, ordinal)
               ?: DRIVER(cuDeviceTotalMem_v2)((size_t *)(properties + TOTAL_OFFSET), ordinal);
}

PUBLIC int cudaGetDeviceProperties(char *properties, int ordinal) {
    return WITH_DRIVER(describe(properties, ordinal));
}

PUBLIC int cudaGetDeviceProperties_v2(char *properties, int ordinal) {
    return WITH_DRIVER(describe(properties, ordinal));
}
