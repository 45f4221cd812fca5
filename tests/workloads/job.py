"""What the Python workloads share: PyTorch's own counters, and pauses for a test to act in."""

import json
import os
import platform
import sys
import warnings

with warnings.catch_warnings():
    # NumPy is left out of the test environments, and nothing here needs it.
    warnings.filterwarnings("ignore", message="Failed to initialize NumPy")
    import torch


def device_counters(ordinal):
    """Read one device's byte counts from PyTorch, without creating a context on it."""
    stats = torch.cuda.memory_stats_as_nested_dict(ordinal)
    allocated, reserved = (stats[f"{kind}_bytes"]["all"] for kind in ("allocated", "reserved"))
    return {
        "ordinal": ordinal,
        "allocated_bytes": allocated["current"],
        "reserved_bytes": reserved["current"],
        "peak_allocated_bytes": allocated["peak"],
        "peak_reserved_bytes": reserved["peak"],
        "small_allocated_bytes": stats["allocated_bytes"]["small_pool"]["current"],
        "small_reserved_bytes": stats["reserved_bytes"]["small_pool"]["current"],
        "large_allocated_bytes": stats["allocated_bytes"]["large_pool"]["current"],
        "large_reserved_bytes": stats["reserved_bytes"]["large_pool"]["current"],
        "tensors": stats["allocation"]["all"]["current"],
        "retries": stats["num_alloc_retries"],
    }


def report(ordinals, **more):
    """Print the devices' counters as one line of JSON."""
    facts = {
        "pid": os.getpid(),
        "python_version": platform.python_version(),
        "torch_version": torch.__version__,
        "devices": [device_counters(ordinal) for ordinal in ordinals],
    }
    print(json.dumps(facts | more), flush=True)


def overflow_in_backward(size_bytes):
    """Have a backward pass ask for too much, on a thread with no Python frames; name the error."""
    weights = torch.zeros(1, device="cuda", requires_grad=True).expand(size_bytes // 4)
    try:
        # The gradient of one element is as large as the whole.
        weights[0].backward()
    except torch.cuda.OutOfMemoryError as error:
        return type(error).__name__
    sys.exit(f"{size_bytes} bytes were expected not to fit")


def wait(word):
    """Print the word and the pid, then read a line; exit at the end of input."""
    print(word, os.getpid(), flush=True)
    if not sys.stdin.readline():
        sys.exit()
