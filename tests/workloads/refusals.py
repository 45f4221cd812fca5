"""Has the driver refuse allocations from many kinds of stack, and prints each as Python sees it."""

import argparse
import asyncio
import ctypes
import json
import os
import sys
import threading
import time
import traceback

cuda = ctypes.CDLL("libcuda.so.1")
next_bytes = 1 << 50


def use_device():
    context = ctypes.c_void_p()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0


def refuse():
    """Each refusal has a size of its own, by which to find it in a report."""
    global next_bytes
    next_bytes += 1 << 21
    arguments = ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(next_bytes)
    status, frames = cuda.cuMemAlloc_v2(*arguments), list(traceback.walk_stack(sys._getframe()))
    assert status == 2
    stack = [
        {"function": frame.f_code.co_name, "file": frame.f_code.co_filename, "line": line}
        for frame, line in frames
    ]
    # The list holds this very frame, and that cycle would keep every caller's code alive.
    frames.clear()
    print(json.dumps({"bytes": arguments[1].value, "stack": stack}), flush=True)


def run(source, file):
    exec(compile(source, file, "exec"), {"refuse": refuse})


class Layer:
    def __init__(self, refuses):
        if refuses:
            refuse()

    def __call__(self, depth):
        # Through C, which from 3.12 on adds a frame of the interpreter's own.
        return self(depth - 1) if depth else refuse()


def shapes():
    def inner():
        yield refuse()
        yield max(
            [1],
            key=lambda _: [refuse() for _ in "a"],
        )

    def outer():
        yield from inner()

    async def task():
        await asyncio.sleep(0)
        refuse()

    list(outer())
    asyncio.run(task())
    try:
        raise ValueError
    except ValueError:
        refuse()
    # Once it is hot, a call to a class goes through a frame that tracebacks leave out.
    for turn in range(200):
        Layer(turn == 199)
    run("\n" * 1000 + "x = 1\n" * 300 + "refuse()", "far.py")


def names():
    for word in ["größe", "模型", "𠮷田"]:
        run(f"def {word}():\n    refuse()\n{word}()", f"/{word}/a.py")


def threads():
    def work():
        use_device()
        refuse()

    def spin():
        while not done.is_set():
            pass

    # Another thread holds the GIL during each call, and each worker reuses its forerunner's ids.
    done = threading.Event()
    threading.Thread(target=spin).start()
    for _ in range(3):
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
        refuse()
    done.set()


def callbacks():
    """A thread from C, which has a new thread state for each call into Python."""
    libc = ctypes.CDLL(None)
    key, thread = ctypes.c_uint(), ctypes.c_ulong()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def at_end(_):
        use_device()
        refuse()

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def at_start(_):
        libc.pthread_setspecific(key, ctypes.c_void_p(1))
        use_device()
        refuse()

    libc.pthread_key_create(ctypes.byref(key), at_end)
    libc.pthread_create(ctypes.byref(thread), None, at_start, None)
    libc.pthread_join(thread, None)


def fork():
    global next_bytes
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        next_bytes += 1 << 30
    use_device()
    refuse()
    if not child:
        os._exit(0)


def depths():
    # These come to 63, 64, 65 and 204 frames.
    for depth in [59, 60, 61, 200]:
        Layer(False)(depth)


def run_at_one_address(files):
    """Frees each code object, and makes new ones until the next takes its place."""
    template, address = compile("refuse()", "", "exec"), None
    for file in files:
        misses = []
        code = template.replace(co_filename=file)
        while address not in (None, id(code)):
            assert len(misses) < 100_000
            misses.append(code)
            code = template.replace(co_filename=file)
        address = id(code)
        exec(code, {"refuse": refuse})
        del code


def reuse():
    run_at_one_address(f"made{turn}.py" for turn in range(30))


def repeats():
    """Stacks that become familiar and differ only far out, and one that is then edited."""
    for _ in range(20):
        Layer(False)(30)
        Layer(False)(30)

    def cells():
        yield from ["before.py"] * 20
        time.sleep(1.1)
        yield "after.py"

    run_at_one_address(cells())


def limits():
    run("refuse()\n" + "x = 1\n" * 20000 + "refuse()", "long.py")
    run("refuse()", "/a" * 1000)


def wait():
    print("ready", flush=True)
    input()


def die():
    refuse()
    os._exit(0)


STEPS = [use_device, wait, die, fork, threads, callbacks]
STEPS += [shapes, names, depths, reuse, repeats, limits]
steps = {step.__name__: step for step in STEPS}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("steps", nargs="+", choices=steps)
for name in parser.parse_args().steps:
    steps[name]()
