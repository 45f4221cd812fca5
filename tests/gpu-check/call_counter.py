"""Count this process's calls to library functions with the kernel's uprobes, without gputrace."""

import ctypes
import os
import platform
import struct
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from gpu_host import Skip

PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
UPROBE_TYPE = Path("/sys/bus/event_source/devices/uprobe/type")
# perf_event_attr as far as config2: type, size, flags, the file's path and the offset in it.
ATTRIBUTES = struct.Struct("=II32xQ8xQQ")
INHERIT = 1 << 1
CLOSE_ON_EXEC = 1 << 3


def locate(function):
    """Give the file that holds a ctypes function, and its offset there."""
    address = ctypes.cast(function, ctypes.c_void_p).value
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, _, *path = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return path[0], address - start + int(offset, 16)
    raise LookupError(f"{address:#x} is not mapped")


class CallCounter:
    """Covers the calling thread and those started later."""

    def __init__(self):
        self._descriptors = {}
        # The kernel reads a path again from our memory for each new thread.
        self._paths = []

    def watch(self, library, names):
        if not UPROBE_TYPE.exists():
            raise Skip("this kernel offers no uprobes")
        for name in names:
            if hasattr(library, name):
                self._descriptors[name] = self._open(*locate(getattr(library, name)))

    @contextmanager
    def counting(self):
        """Yield a Counter that holds the block's calls once the block has ended."""
        before, calls = self._read(), Counter()
        yield calls
        calls.update(self._read() - before)

    def _read(self):
        counts = {name: os.read(file, 8) for name, file in self._descriptors.items()}
        return Counter({name: struct.unpack("Q", count)[0] for name, count in counts.items()})

    def _open(self, path, offset):
        self._paths.append(ctypes.create_string_buffer(os.fsencode(path)))
        kind, path_address = int(UPROBE_TYPE.read_text()), ctypes.addressof(self._paths[-1])
        packed = ATTRIBUTES.pack(kind, ATTRIBUTES.size, INHERIT, path_address, offset)
        this_thread, any_cpu, no_group = 0, -1, -1
        descriptor = ctypes.CDLL(None, use_errno=True).syscall(
            ctypes.c_long(PERF_EVENT_OPEN[platform.machine()]),
            ctypes.create_string_buffer(packed),
            *map(ctypes.c_long, (this_thread, any_cpu, no_group, CLOSE_ON_EXEC)),
        )
        if descriptor < 0:
            raise Skip(f"counting calls needs root and uprobes: {os.strerror(ctypes.get_errno())}")
        return descriptor
