// Takes device memory from known C++ functions, each a size of its own, and exits at once.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

// Keeps a function a frame of its own, under its own name.
#define FRAME __attribute__((noipa))
// Keeps the call before it from becoming a jump.
#define STAY() asm volatile("" ::: "memory")

constexpr size_t MIB = 1 << 20;

static void *library;
static int (*allocate)(uint64_t *address, size_t bytes);

template <typename... Arguments> static void call(const char *name, Arguments... arguments) {
    auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
    if (!function || function(arguments...)) {
        fprintf(stderr, "%s failed\n", name);
        _exit(1);
    }
}

static void use_device() {
    void *context;
    call("cuInit", 0);
    call("cuDevicePrimaryCtxRetain", &context, 0);
    call("cuCtxSetCurrent", context);
}

namespace model {

template <typename Element> struct Buffer {
    FRAME static void grow(size_t bytes) {
        uint64_t address;
        if (allocate(&address, bytes)) _exit(1);
    }
};

FRAME void load_weights() {
    Buffer<float>::grow(64 * MIB);
    STAY();
}

// A frame whose size is known only at run time, on a realigned stack.
FRAME void with_scratch(size_t scratch_bytes) {
    alignas(64) char aligned[64];
    char scratch[scratch_bytes];
    asm volatile("" ::"r"(aligned), "r"(scratch) : "memory");
    Buffer<char>::grow(32 * MIB);
    STAY();
}

FRAME void *prefetch(void *) {
    use_device();
    Buffer<int>::grow(16 * MIB);
    return nullptr;
}

FRAME void descend(int depth) {
    depth ? descend(depth - 1) : Buffer<long>::grow(8 * MIB);
    STAY();
}

FRAME void with_large_frame() {
    char large[64 << 10];
    asm volatile("" ::"r"(large) : "memory");
    Buffer<short>::grow(4 * MIB);
    STAY();
}

} // namespace model

// With the argument "fork", a child does it all.
int main(int count, char **arguments) {
    library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    allocate = reinterpret_cast<decltype(allocate)>(dlsym(library, "cuMemAlloc_v2"));
    if (count > 1 && !strcmp(arguments[1], "fork") && fork()) {
        int status;
        return wait(&status) < 0 || status;
    }
    use_device();
    model::load_weights();
    model::with_scratch(1000);
    model::descend(100);
    model::with_large_frame();
    pthread_t thread;
    _exit(pthread_create(&thread, nullptr, model::prefetch, nullptr) || pthread_join(thread, nullptr));
}
