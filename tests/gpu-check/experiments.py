"""Run the named experiment in a process of its own, and print its findings as JSON."""

import ctypes
import importlib.util
import json
import statistics
import sys
import threading
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from uuid import UUID

from call_counter import CallCounter
from gpu_host import IS_SIMULATED, MIB, Skip, shared_runtime

BLOCK_BYTES = c_size_t(64 * MIB)
ALLOCATORS = """cuMemAlloc_v2 cuMemAllocPitch_v2 cuMemAllocManaged cuMemHostAlloc cuMemAllocHost_v2
    cuMemHostRegister_v2 cuMemAllocAsync cuMemAllocFromPoolAsync cuMemCreate cuMemMap
    cuArrayCreate_v2 cuArray3DCreate_v2 cuMemFree_v2 cuMemFreeHost cuMemFreeAsync cuMemRelease
    """.split()
CONTEXT_SETTERS = ["cuCtxSetCurrent", "cuCtxPushCurrent_v2", "cuDevicePrimaryCtxRetain"]
TENSOR_HOOK = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"


class Library:
    """Functions that return a status, which is raised unless it is zero."""

    def __init__(self, name):
        self.raw = ctypes.CDLL(str(name))

    def __getattr__(self, name):
        if not hasattr(self.raw, name):
            raise Skip(f"this driver has no {name}")

        def call(*arguments):
            if status := getattr(self.raw, name)(*arguments):
                raise RuntimeError(f"{name} failed with error {status}")

        return call

    def make(self, name, *arguments):
        """Call a function whose first parameter receives a handle or an address."""
        made = c_uint64()
        getattr(self, name)(byref(made), *arguments)
        return made


def watch_driver(names):
    driver, counter = Library("libcuda.so.1"), CallCounter()
    counter.watch(driver.raw, names)
    return driver, counter


def enter_context(driver):
    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.make("cuDevicePrimaryCtxRetain", 0))


def entry_points():
    driver = Library("libcuda.so.1")
    enter_context(driver)
    cuda_version, private = 12000, []
    for name in ALLOCATORS + CONTEXT_SETTERS:
        given, request = c_void_p(), name.removesuffix("_v2").encode()
        driver.cuGetProcAddress_v2(request, byref(given), cuda_version, c_uint64(0), None)
        exported = getattr(driver.raw, name, None)
        if exported and given.value != ctypes.cast(exported, c_void_p).value:
            private.append(name)
    return {"private": private}


def context_creation():
    driver, counter = watch_driver(ALLOCATORS)
    with counter.counting() as calls:
        enter_context(driver)
    return calls


def pool_growth():
    driver, counter = watch_driver(ALLOCATORS)
    enter_context(driver)
    with counter.counting() as calls:
        driver.make("cuMemAllocAsync", BLOCK_BYTES, None)
        driver.cuCtxSynchronize()
    return calls


def graph_launch():
    driver, counter = watch_driver(ALLOCATORS)
    enter_context(driver)
    stream, graph = driver.make("cuStreamCreate", 0), c_uint64()
    driver.cuStreamBeginCapture_v2(stream, 0)
    address = driver.make("cuMemAllocAsync", BLOCK_BYTES, stream)
    driver.cuMemsetD8Async(address, 1, BLOCK_BYTES, stream)
    driver.cuMemFreeAsync(address, stream)
    driver.cuStreamEndCapture(stream, byref(graph))
    with counter.counting() as calls:
        driver.cuGraphLaunch(driver.make("cuGraphInstantiateWithFlags", graph, c_uint64(0)), stream)
        driver.cuStreamSynchronize(stream)
    return calls


def nesting():
    driver, counter = watch_driver(ALLOCATORS)
    enter_context(driver)
    pitch_bytes, attach_globally = c_size_t(), 1
    pairs = [
        ("cuMemAlloc_v2", [BLOCK_BYTES], "cuMemFree_v2"),
        ("cuMemAllocPitch_v2", [byref(pitch_bytes), c_size_t(4096), c_size_t(64), 4], "cuMemFree_v2"),
        ("cuMemAllocManaged", [BLOCK_BYTES, attach_globally], "cuMemFree_v2"),
        ("cuMemAllocAsync", [BLOCK_BYTES, None], "cuMemFree_v2"),
        ("cuMemHostAlloc", [BLOCK_BYTES, 0], "cuMemFreeHost"),
        ("cuMemAllocHost_v2", [BLOCK_BYTES], "cuMemFreeHost"),
    ]
    surprises = {}
    for allocate, arguments, free in pairs:
        with counter.counting() as calls:
            getattr(driver, free)(driver.make(allocate, *arguments))
        if calls != {allocate: 1, free: 1}:
            surprises[allocate] = calls
    return {"pairs": len(pairs), "surprises": surprises}


def new_thread():
    _, counter = watch_driver(CONTEXT_SETTERS)
    runtime = Library(shared_runtime())
    runtime.cudaSetDevice(0)
    statuses = []
    with counter.counting() as calls:
        thread = threading.Thread(target=lambda: statuses.append(runtime.raw.cudaSetDevice(0)))
        thread.start()
        thread.join()
    if statuses != [0]:
        raise RuntimeError(f"cudaSetDevice gave {statuses}")
    return calls


def nvml_times():
    nvml, device = Library("libnvidia-ml.so.1"), c_void_p()
    nvml.nvmlInit_v2()
    # By UUID, since NVML's first device need not be CUDA's.
    driver, uuid = Library("libcuda.so.1"), ctypes.create_string_buffer(16)
    enter_context(driver)
    driver.cuDeviceGetUuid(uuid, 0)
    nvml.nvmlDeviceGetHandleByUUID(f"GPU-{UUID(bytes=uuid.raw)}".encode(), byref(device))
    is_loaded, is_done = threading.Event(), threading.Event()

    def load():
        enter_context(driver)
        while not is_done.is_set():
            address = driver.make("cuMemAlloc_v2", BLOCK_BYTES)
            driver.cuMemsetD8_v2(address, 1, BLOCK_BYTES)
            driver.cuMemFree_v2(address)
            is_loaded.set()

    threading.Thread(target=load, daemon=True).start()
    if not is_loaded.wait(10):
        raise RuntimeError("the load did not start")
    memory_v2, room = 0x02000028, 1024
    # Calls through PyDLL keep the interpreter's lock, so waiting for it is not timed.
    timed = ctypes.PyDLL("libnvidia-ml.so.1")
    requests = {
        "nvmlDeviceGetMemoryInfo_v2": lambda: [(c_uint64 * 5)(memory_v2)],
        "nvmlDeviceGetUtilizationRates": lambda: [(c_int * 2)()],
        "nvmlDeviceGetComputeRunningProcesses_v3": lambda: [
            byref(c_uint(room)),
            (c_uint64 * 4 * room)(),
        ],
    }
    findings = {}
    for name, make_arguments in requests.items():
        function, times_us = getattr(timed, name), []
        for _ in range(50):
            time.sleep(0.01)
            arguments, start_ns = make_arguments(), time.perf_counter_ns()
            status = function(device, *arguments)
            times_us.append((time.perf_counter_ns() - start_ns) / 1000)
        times = f"median {statistics.median(times_us):.0f} µs, worst {max(times_us):.0f} µs"
        findings[name] = f"error {status}" if status else times
    is_done.set()
    return findings


def prepare_training():
    """Give PyTorch, a model and a function that takes one step."""
    import train
    from job import torch

    del sys.argv[1:]
    options = train.parse_options()
    model = train.build_model(options)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = train.RandomTokens(options)[0]
    return torch, model, lambda model=model: train.train_step(model, optimizer, batch)


def training_calls():
    _, counter = watch_driver(["cuMemAlloc_v2", *CONTEXT_SETTERS])
    from job import torch

    counter.watch(ctypes.CDLL("libc10.so"), [TENSOR_HOOK])
    steps = 10
    with counter.counting() as all_calls:
        _, _, step = prepare_training()
        step()
        with counter.counting() as steady_calls:
            for _ in range(steps):
                step()
    stats = torch.cuda.memory_stats()
    return {
        "driver_allocations": all_calls["cuMemAlloc_v2"],
        "segments": stats["segment.all.allocated"],
        "hook_hits": all_calls[TENSOR_HOOK],
        "tensor_events": stats["allocation.all.allocated"] + stats["allocation.all.freed"],
        "setters_a_step": {name: steady_calls[name] / steps for name in CONTEXT_SETTERS},
    }


def finish_training(**more):
    import job

    # Without probes, gputrace has only its polls to see the last peak by.
    time.sleep(0.5)
    return {"devices": [job.device_counters(0)], **more}


def cuda_graph():
    from job import torch

    if IS_SIMULATED:
        raise Skip("the simulator has no graphs")
    source, graph = torch.ones(16 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    (source * 2 + source).sum()
    with torch.cuda.graph(graph):
        (source * 2 + source).sum()
    for _ in range(3):
        graph.replay()
    torch.cuda.synchronize()
    return finish_training()


def compiled():
    torch, model, step = prepare_training()
    backend = "inductor" if importlib.util.find_spec("triton") else "aot_eager"
    # One layer, since compiling is slow.
    fast = torch.compile(torch.nn.Sequential(model[0], model[1], model[-1]), backend=backend)
    for _ in range(3):
        step(fast)
    return finish_training(note=f"backend {backend}")


def main():
    try:
        findings = globals()[sys.argv[1]]()
    except Skip as reason:
        findings = {"skipped": str(reason)}
    print(json.dumps(findings), flush=True)


if __name__ == "__main__":
    main()
