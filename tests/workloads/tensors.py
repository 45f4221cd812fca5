"""Run a script of tensor operations given as arguments; --help lists them."""

import collections
import ctypes
import inspect
import os
import signal
import sys
import time
import traceback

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
        self._pool = None

    def device(self, ordinal):
        """Direct later operations to this device."""
        self._ordinal = int(ordinal)

    def alloc(self, name, size):
        """Make a tensor; sizes take K, M or G."""
        self._used_ordinals.add(self._ordinal)
        device = torch.device("cuda", self._ordinal)
        self._tensors[name] = torch.empty(parse_bytes(size), dtype=torch.uint8, device=device)

    def overflow(self, size):
        """Ask for too much, catch the error, and print 'out-of-memory' and a report with its stack."""
        try:
            self.alloc("overflow", size)
        except torch.cuda.OutOfMemoryError as error:
            print("out-of-memory", os.getpid(), flush=True)
            frames = [*traceback.walk_tb(error.__traceback__)][::-1]
            frames += traceback.walk_stack(sys._getframe(1))
            stack = [
                {"function": frame.f_code.co_name, "file": frame.f_code.co_filename, "line": line}
                for frame, line in frames
            ]
            free_bytes, _ = torch.cuda.mem_get_info(self._ordinal)
            job.report([self._ordinal], asked_bytes=parse_bytes(size), stack=stack, free_bytes=free_bytes)
        else:
            sys.exit(f"{size} was expected not to fit")

    def overflow_and_exit(self, size, status):
        """Ask for too much, and end at once on the error."""
        try:
            self.alloc("overflow", size)
        except torch.cuda.OutOfMemoryError:
            os._exit(int(status))

    def overflow_in_backward(self, size):
        """Have a backward pass ask for too much, and catch the error."""
        job.overflow_in_backward(parse_bytes(size))

    def fraction(self, share):
        """Limit PyTorch to a share of the device."""
        torch.cuda.set_per_process_memory_fraction(float(share), self._ordinal)

    def in_pool(self, name, size):
        """Make a tensor in a private pool."""
        self._pool = self._pool or torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(self._pool):
            self.alloc(name, size)

    def deep(self, depth, name, size):
        """Make a tensor under so many more frames."""
        return self.deep(int(depth) - 1, name, size) if int(depth) else self.alloc(name, size)

    def scattered(self, count, size):
        """Make so many tensors, each in a source file and an NVTX range of its own."""
        code = compile("self.alloc(name, size)", "", "exec")
        for name in map(str, range(int(count))):
            self.push(name)
            exec(code.replace(co_filename=f"{name}.py"), {"self": self, "name": name, "size": size})
            self.pop()

    def context(self):
        """Create a context on the device, and no tensor."""
        torch.cuda.mem_get_info(self._ordinal)

    def push(self, name):
        """Begin an NVTX range."""
        torch.cuda.nvtx.range_push(name)

    def pop(self):
        """End the latest NVTX range."""
        torch.cuda.nvtx.range_pop()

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

    def blocks(self):
        """Print a report on the device, with the free blocks of PyTorch's snapshot."""
        counts, private_bytes = collections.Counter(), 0
        for segment in torch.cuda.memory._snapshot()["segments"]:
            if segment["device"] != self._ordinal:
                continue
            sizes = [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]
            if any(segment.get("segment_pool_id", ())):
                private_bytes += sum(sizes)
            else:
                counts.update(sizes)
        sizes = [{"bytes": size, "count": counts[size]} for size in sorted(counts, reverse=True)]
        job.report([self._ordinal], sizes=sizes, private_pool_bytes=private_bytes)

    def wait(self, word):
        """Print the word and the pid, then read a line."""
        job.wait(word)

    def sleep(self, milliseconds):
        """Do nothing for a while."""
        time.sleep(float(milliseconds) / 1000)

    def setenv(self, name, value):
        """Set an environment variable."""
        os.environ[name] = value

    def fork(self):
        """Go on in a child, and end as it does."""
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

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
            print(f"{' '.join([name, *map(str.upper, parameters)]):32}{method.__doc__}")
        return
    words = iter(" ".join(sys.argv[1:]).split())
    for name in words:
        method, parameters = operations[name]
        method(*[next(words) for _ in parameters])


if __name__ == "__main__":
    main()
