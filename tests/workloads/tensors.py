"""Run a script of tensor operations given as arguments; --help lists them."""

import ctypes
import inspect
import os
import signal
import sys
import time

import job
from job import torch

UNIT_BYTES = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def parse_bytes(size):
    return int(size[:-1]) * UNIT_BYTES[size[-1]] if size[-1] in UNIT_BYTES else int(size)


class Operations:
    """Each public method is an operation, and takes one word for each parameter."""

    def __init__(self):
        self._tensors = {}
        self._ordinal = 0
        self._used_ordinals = set()

    def device(self, ordinal):
        """Direct later operations to this device."""
        self._ordinal = int(ordinal)

    def alloc(self, name, size):
        """Make a tensor; sizes take K, M or G."""
        self._used_ordinals.add(self._ordinal)
        device = torch.device("cuda", self._ordinal)
        self._tensors[name] = torch.empty(parse_bytes(size), dtype=torch.uint8, device=device)

    def overflow(self, size):
        """Ask for too much, catch the error and print 'out-of-memory'."""
        try:
            self.alloc("overflow", size)
        except torch.cuda.OutOfMemoryError:
            print("out-of-memory", os.getpid(), flush=True)
        else:
            sys.exit(f"{size} was expected not to fit")

    def pinned(self, name, size):
        """Make a tensor in page-locked host memory."""
        self._tensors[name] = torch.empty(parse_bytes(size), dtype=torch.uint8, pin_memory=True)

    def free(self, name):
        """Return a tensor to PyTorch's cache."""
        del self._tensors[name]

    def other_library(self, size):
        """Take memory from the driver in the current context, behind PyTorch's back."""
        address, size_bytes = ctypes.c_uint64(), ctypes.c_size_t(parse_bytes(size))
        if error := ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(address), size_bytes):
            sys.exit(f"cuMemAlloc_v2 failed with error {error}")

    def empty_cache(self):
        """Return PyTorch's cache to the driver."""
        torch.cuda.empty_cache()

    def reset_peaks(self):
        """Reset the device's peak statistics."""
        torch.cuda.reset_peak_memory_stats(self._ordinal)

    def report(self):
        """Print PyTorch's counters for the devices used so far, as JSON."""
        job.report(sorted(self._used_ordinals))

    def wait(self, word):
        """Print the word and the pid, then read a line."""
        job.wait(word)

    def sleep(self, milliseconds):
        """Do nothing for a while."""
        time.sleep(float(milliseconds) / 1000)

    def setenv(self, name, value):
        """Set an environment variable."""
        os.environ[name] = value

    def exit(self):
        """End at once, with no clean-up."""
        os._exit(0)

    def kill(self):
        """Die by SIGKILL."""
        os.kill(os.getpid(), signal.SIGKILL)

    def exec(self):
        """Become a program that does nothing."""
        os.execvp("true", ["true"])


def main():
    operations = {
        name.replace("_", "-"): (method, list(inspect.signature(method).parameters))
        for name, method in inspect.getmembers(Operations(), inspect.ismethod)
        if not name.startswith("_")
    }
    if sys.argv[1:] in ([], ["--help"]):
        for name, (method, parameters) in operations.items():
            print(f"{' '.join([name, *map(str.upper, parameters)]):24}{method.__doc__}")
        return
    words = iter(" ".join(sys.argv[1:]).split())
    for name in words:
        method, parameters = operations[name]
        method(*[next(words) for _ in parameters])


if __name__ == "__main__":
    main()
