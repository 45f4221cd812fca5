"""Makes the library calls on each line of input, then prints `done` and its pid.

Calls are separated by semicolons, as in `hipMalloc &a 1G; hipFree a`. `&a` is a pointer to a new
buffer, `a` the first word of that buffer, and `[1,0]` a pointer to 32-bit words. `NAME=value` sets a
variable, and `fork` starts an idle child.
"""

import atexit
import ctypes
import functools
import os
import sys

LIBRARIES = {"hi": "libamdhip64.so.5", "ze": "libze_loader.so.1", "cu": "libcuda.so.1"}
SHIFTS = {"K": 10, "M": 20, "G": 30}
load = functools.cache(ctypes.CDLL)
buffers = {}


def argument(word):
    """Turn a word into what is passed for it."""
    if word[0] == "&":
        buffers[word[1:]] = (ctypes.c_uint64 * 8)()
        return buffers[word[1:]]
    if word[0] == "[":
        return (ctypes.c_uint32 * 16)(*map(int, word[1:-1].split(",")))
    if word in buffers:
        return ctypes.c_uint64(buffers[word][0])
    return ctypes.c_uint64(int(word.rstrip("KMG")) << SHIFTS.get(word[-1], 0))


def fork():
    """Start a child that ends just before this process, whose descriptors would else become its own."""
    reader, writer = os.pipe()
    if child := os.fork():
        atexit.register(os.waitpid, child, 0)
        atexit.register(os.close, writer)
        print("child", child)
        return
    os.close(writer)
    os.read(reader, 1)
    os._exit(0)


for line in sys.stdin:
    for name, *words in filter(None, map(str.split, line.split(";"))):
        if name == "fork":
            fork()
        elif "=" in name:
            os.putenv(*name.split("="))
        else:
            print("status", getattr(load(LIBRARIES[name[:2]]), name)(*map(argument, words)))
    print("done", os.getpid(), flush=True)
