"""Watch a process tree with one of gputrace's peers until a line comes in, then print its peaks as JSON.

Each function imports only its own tool, so that none is charged for another's start-up.
"""

import argparse
import contextlib
import json
import select
import sys

MIB = 1 << 20


def say_watching():
    print("watching", flush=True)


def watch_with_loop(pid, interval_seconds):
    """What people write themselves: the tree's resident sets and NVML's figures, summed at each look."""
    import psutil
    import pynvml

    pynvml.nvmlInit()
    devices = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    root = psutil.Process(pid)
    gpu_bytes = host_bytes = 0
    say_watching()
    while not select.select([sys.stdin], [], [], interval_seconds)[0]:
        resident_bytes = {}
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                resident_bytes[process.pid] = process.memory_info().rss
        listed = [it for device in devices for it in pynvml.nvmlDeviceGetComputeRunningProcesses(device)]
        gpu_bytes = max(gpu_bytes, sum(it.usedGpuMemory for it in listed if it.pid in resident_bytes))
        host_bytes = max(host_bytes, sum(resident_bytes.values()))
    return gpu_bytes, host_bytes


def watch_with_gpu_tracker(pid, interval_seconds):
    import gpu_tracker

    with gpu_tracker.Tracker(
        process_id=pid, sleep_time=interval_seconds, ram_unit="bytes", gpu_ram_unit="megabytes"
    ) as tracker:
        say_watching()
        sys.stdin.readline()
    usage = tracker.resource_usage
    # Its megabytes are nvidia-smi's MiB, unconverted; asking it for bytes would lose 4.6%.
    return usage.max_gpu_ram.combined * MIB, usage.max_ram.combined.total_rss


def watch_with_nvitop(pid, interval_seconds):
    import nvitop

    # The collector refers to its roots weakly, and finds no process under one that nobody else holds.
    root = nvitop.HostProcess(pid)
    collector = nvitop.ResourceMetricCollector(root_pids={root.pid}, interval=interval_seconds)
    with collector(tag="job"):
        say_watching()
        sys.stdin.readline()
        metrics = collector.collect()

    def total_bytes(ending):
        return MIB * sum(mib for name, mib in metrics.items() if name.endswith(ending))

    # It keeps no total for a tree. The job is alone on its cards, so their peaks are the nearest thing.
    return total_bytes("/memory_used (MiB)/max"), total_bytes("/host/host_memory (MiB)/max")


TOOLS = {"loop": watch_with_loop, "gpu_tracker": watch_with_gpu_tracker, "nvitop": watch_with_nvitop}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("interval_seconds", type=float)
    parser.add_argument("pid", type=int)
    options = parser.parse_args()
    gpu_bytes, host_bytes = TOOLS[options.tool](options.pid, options.interval_seconds)
    print(json.dumps({"gpu_bytes": round(gpu_bytes), "host_bytes": round(host_bytes)}))


if __name__ == "__main__":
    main()
