"""Compare gputrace's figures with those that PyTorch keeps inside the job."""

import importlib.util
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from gpu_host import OBSERVED, PASS, Skip, last_json, pass_if, peak, python, show

# The pause lets a poll see the last peak where there are no probes.
TRAINING = python("train.py", "--steps", "3", "--pause-ms", "300")


def compare(report, output, may_abstain=False):
    own = last_json(output)
    if "skipped" in own:
        raise Skip(own["skipped"])
    is_equal, is_honest, findings = True, True, []
    for kind in ("allocated", "reserved"):
        own_bytes, figure = own["devices"][0][f"peak_{kind}_bytes"], peak(report, f"torch_{kind}")
        is_equal &= figure["bytes"] == own_bytes
        is_honest &= figure["bytes"] in (own_bytes, None)
        findings.append(f"{kind}: PyTorch {own_bytes:,}, gputrace {show(figure)}")
    if "note" in own:
        findings.append(own["note"])
    verdict = OBSERVED if may_abstain and is_honest and not is_equal else pass_if(is_equal)
    return verdict, "; ".join(findings)


def launch(host, job, may_abstain=False, **settings):
    host.need_torch()
    return compare(*host.trace(job, **settings), may_abstain)


def allocator_setting(setting):
    # Newer versions read the shorter name first.
    return dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], setting)


def training(host):
    """Do the peaks equal PyTorch's to the byte, with forked DataLoader workers?"""
    return launch(host, [*TRAINING, "--workers", "2"])


def expandable_segments(host):
    """With expandable segments?"""
    return launch(host, TRAINING, variables=allocator_setting("expandable_segments:True"))


def malloc_async(host):
    """With the cudaMallocAsync backend, are they equal or else said to be unavailable?"""
    variables = allocator_setting("backend:cudaMallocAsync")
    return launch(host, TRAINING, may_abstain=True, variables=variables)


def cuda_graph(host):
    """Are they equal when a CUDA graph has a pool of its own?"""
    return launch(host, python("experiments.py", "cuda_graph"))


def compiled(host):
    """Under torch.compile?"""
    return launch(host, python("experiments.py", "compiled"))


def late_attach(host):
    """After attaching to an idle job whose peak is past?"""
    host.need_torch()
    command = python("tensors.py", "alloc a 512M alloc b 3M free a empty-cache report wait ready")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        output = job.stdout.readline()
        report, _ = host.gputrace(["--pid", str(job.pid), "--duration", "1s"])
    if not host.has_probes and peak(report, "torch_allocated")["bytes"] is None:
        raise Skip(f"without root: {peak(report, 'torch_allocated')['reason']}")
    return compare(report, output)


def reset_peaks(host):
    """When the job resets its peaks straight after the highest?"""
    host.need_probes()
    script = "alloc a 3M sleep 500 alloc b 512M free b report empty-cache reset-peaks sleep 300"
    return launch(host, python("tensors.py", script))


def killed(host):
    """When SIGKILL comes straight after the peak?"""
    host.need_probes()
    job = python("tensors.py", "alloc a 3M sleep 500 alloc b 512M report kill")
    return launch(host, job, exit_code=128 + signal.SIGKILL)


def link_entries(source, destination, apart_from):
    destination.mkdir(exist_ok=True)
    for entry in source.iterdir():
        if entry.name not in apart_from:
            (destination / entry.name).symlink_to(entry)


def stripped(host):
    """When the allocator's libraries have no symbol table, as in some builds?"""
    host.need_torch()
    if not shutil.which("strip"):
        raise Skip("strip is not installed")
    package = Path(importlib.util.find_spec("torch").origin).parent
    libraries = ["libc10.so", "libc10_cuda.so"]
    with tempfile.TemporaryDirectory() as scratch:
        # A copy of the installation made of links, but for those two files.
        copy = Path(scratch).resolve() / "torch"
        link_entries(package.parent, copy.parent, apart_from=["torch"])
        link_entries(package, copy, apart_from=["lib"])
        link_entries(package / "lib", copy / "lib", apart_from=libraries)
        for name in libraries:
            host.run(["strip", "-o", copy / "lib" / name, package / "lib" / name])
        variables = {"PYTHONPATH": scratch}
        show_maps = "import torch; print(open('/proc/self/maps').read())"
        if f"{copy}/lib/libc10_cuda.so" not in host.run([sys.executable, "-c", show_maps], variables):
            raise Skip("this build loads its libraries from a fixed place")
        return launch(host, TRAINING, variables=variables)


@cache
def training_calls(host):
    host.need_torch()
    return host.experiment("training_calls")


def segments(host):
    """Does each of PyTorch's segments come through the driver's exported cuMemAlloc_v2?"""
    calls = training_calls(host)
    return (
        pass_if(calls["driver_allocations"] >= calls["segments"] > 0),
        f"{calls['segments']} segments; {calls['driver_allocations']} calls, libraries' included",
    )


def tensor_hook(host):
    """Is reportMemoryUsageToProfiler called once for each tensor's allocation and free?"""
    calls = training_calls(host)
    return (
        pass_if(calls["hook_hits"] == calls["tensor_events"]),
        f"{calls['tensor_events']} events, {calls['hook_hits']} calls",
    )


def context_switches(host):
    """How often does a training step call the probed context functions?"""
    rates = training_calls(host)["setters_a_step"]
    return OBSERVED, ", ".join(f"{name}: {rate:g}" for name, rate in rates.items())


def arm64(host):
    """Do the eBPF programs load on arm64, so that the rows above speak for it?"""
    if platform.machine() != "aarch64":
        raise Skip(f"this host is {platform.machine()}; build and run the pack on arm64")
    host.need_probes()
    return PASS, "they load"


CHECKS = [
    training,
    expandable_segments,
    malloc_async,
    cuda_graph,
    compiled,
    late_attach,
    reset_peaks,
    killed,
    stripped,
    segments,
    tensor_hook,
    context_switches,
    arm64,
]
