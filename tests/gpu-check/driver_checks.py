"""Check what gputrace assumes of NVIDIA's driver and runtime, and compare it with NVML."""

from gpu_host import (
    IS_SIMULATED,
    MIB,
    OBSERVED,
    PACK,
    Skip,
    pass_if,
    peak,
    shared_runtime,
    show,
)

# Two polls of NVML's process lists.
POLLS_MS = 1200
# The driver charges in 2 MiB pages, and takes a few of its own for page tables.
NVML_TOLERANCE_BYTES = 8 * MIB


def scripted(host, script, program="workload"):
    """Give gputrace's report and the workload's lines, each split into words."""
    report, output = host.trace([PACK / program, script])
    return report, [line.split() for line in output.splitlines()]


def listed(counts):
    return "; ".join(f"{name}: {count}" for name, count in counts.items()) or "none"


def cuda_malloc(host, program, load):
    host.need_probes()
    # An odd size shows rounding. A refused call is the one kind that the report counts and names.
    size_bytes = 64 * MIB + 4321
    script = f"{load} device 0 alloc a {size_bytes} free a try alloc b 65536G"
    report, _ = scripted(host, script, program)
    figure = peak(report, "gpu_allocations")
    refused = [(failure["call"], failure["count"]) for failure in report["failed_allocations"]]
    is_right = (figure["bytes"], figure["quality"]) == (size_bytes, "exact")
    return (
        pass_if(is_right and refused == [("cuMemAlloc_v2", 1)]),
        f"asked for {size_bytes:,}, traced {show(figure)}; one refused call seen as {refused}",
    )


def malloc_shared(host):
    """Does the shared runtime's cudaMalloc reach cuMemAlloc_v2 once, with its size?"""
    return cuda_malloc(host, "workload", f"runtime {shared_runtime()}")


def malloc_static(host):
    """Does that of a stripped, statically linked runtime?"""
    return cuda_malloc(host, "workload-static" if IS_SIMULATED else "workload-cudart", "")


def entry_points(host):
    """After cuInit succeeds, does cuGetProcAddress still give the exported functions?"""
    host.need_gpu()
    private = host.experiment("entry_points", as_root=False)["private"]
    return pass_if(not private), f"private addresses: {', '.join(private) or 'none'}"


def calls_in(host, experiment):
    host.need_gpu()
    return OBSERVED, listed(host.experiment(experiment))


def context_creation(host):
    """Which exported allocators does creating a context call?"""
    return calls_in(host, "context_creation")


def pool_growth(host):
    """Which are called when one cuMemAllocAsync grows a pool?"""
    return calls_in(host, "pool_growth")


def graph_launch(host):
    """Which are called by launching a graph that allocates?"""
    return calls_in(host, "graph_launch")


def nesting(host):
    """Do an allocation and its free call just those two exports?"""
    host.need_gpu()
    findings = host.experiment("nesting")
    surprises = findings["surprises"]
    return pass_if(not surprises), f"nested calls in {findings['pairs']} pairs: {listed(surprises)}"


def new_thread(host):
    """Does cudaSetDevice on a new thread call cuCtxSetCurrent?"""
    host.need_gpu()
    calls = host.experiment("new_thread")
    return pass_if("cuCtxSetCurrent" in calls), listed(calls)


TWO_MAPPINGS = """device 0 reserve r 1G
    create a 64M 0 map a r 0 print a release a create b 32M 0 map b r 64M print b release b"""


def wide_unmap(host):
    """Can one cuMemUnmap cover two mappings, and does gputrace then free both?"""
    host.need_gpu()
    report, lines = scripted(host, f"{TWO_MAPPINGS} try unmap r 0 96M alloc c 128M")
    if refusals := [line for line in lines if line[0] == "failed"]:
        return OBSERVED, f"the driver refuses with error {refusals[0][2]}"
    if not host.has_probes:
        return OBSERVED, "the driver allows it; without probes gputrace's figure is not checked"
    figure = peak(report, "gpu_allocations")
    return pass_if(figure["bytes"] == 128 * MIB), f"held {128 * MIB:,}, traced {show(figure)}"


def handle_reuse(host):
    """Is a released handle's value reused while its memory is mapped, and both counted?"""
    host.need_gpu()
    report, lines = scripted(host, TWO_MAPPINGS)
    handles = dict(lines)
    finding = "reused" if handles["a"] == handles["b"] else "not reused"
    if not host.has_probes:
        return OBSERVED, f"{finding}; without probes gputrace's figure is not checked"
    figure = peak(report, "gpu_allocations")
    return pass_if(figure["bytes"] == 96 * MIB), f"{finding}; held {96 * MIB:,}, traced {show(figure)}"


def against_nvml(host, afterwards=""):
    """Hold 1 GiB; give the report, and what NVML told the job of its device and of itself."""
    host.need_source("nvml")
    readings = " ".join(f"try nvml {device['index']}" for device in host.devices)
    script = f"device 0 alloc a 1G fill a sync sleep {POLLS_MS} {readings} {afterwards}"
    report, lines = scripted(host, script)
    own = [(int(line[1]), int(line[2])) for line in lines if line[0] == "nvml" and int(line[2])]
    if not own:
        raise Skip("NVML does not list the job under its own pid, as in some containers")
    return report, *own[0]


def compare_with_nvml(figure, nvml_bytes):
    is_close = abs((figure["bytes"] or 0) - nvml_bytes) <= NVML_TOLERANCE_BYTES
    return pass_if(is_close), f"NVML {nvml_bytes:,}, gputrace {show(figure)}"


def nvml_process(host):
    """Is gpu_process what NVML charges the job, and how far is that above its allocations?"""
    report, _, process_bytes = against_nvml(host)
    verdict, finding = compare_with_nvml(peak(report, "gpu_process"), process_bytes)
    return verdict, f"{finding}; {process_bytes / MIB - 1024:.1f} MiB above the 1 GiB allocated"


def nvml_device(host):
    """Is gpu_device what NVML gives for the card? A busy neighbour can fail this."""
    report, device_bytes, _ = against_nvml(host)
    return compare_with_nvml(peak(report, "gpu_device"), device_bytes)


def nvml_spike(host):
    """Is gpu_process NVML's figure plus 512 MiB that were held for 1 ms between polls?"""
    host.need_probes()
    report, _, process_bytes = against_nvml(host, "alloc b 512M sleep 1 free b sleep 200")
    return compare_with_nvml(peak(report, "gpu_process"), process_bytes + 512 * MIB)


def nvml_times(host):
    """How long do NVML's calls take while a thread allocates, fills and frees?"""
    host.need_source("nvml")
    return OBSERVED, listed(host.experiment("nvml_times", as_root=False))


CHECKS = [
    malloc_shared,
    malloc_static,
    entry_points,
    context_creation,
    pool_growth,
    graph_launch,
    nesting,
    new_thread,
    wide_unmap,
    handle_reuse,
    nvml_process,
    nvml_device,
    nvml_spike,
    nvml_times,
]
