"""Train under PyTorch's own memory history, and print who held the memory at the peak and at the end."""

import bisect
import collections

import train
from job import report, torch

MIB = 1 << 20


def block_bytes(event, boundaries):
    """The history gives the size asked for. A large block also keeps a remainder of up to 1 MiB."""
    rounded_bytes = -(-event["size"] // 512) * 512
    room_bytes = boundaries[bisect.bisect(boundaries, event["addr"])] - event["addr"]
    return room_bytes if rounded_bytes > MIB >= room_bytes - rounded_bytes else rounded_bytes


def replay(events):
    """Give the size and frames of each block that lived at the first peak, and at the end."""
    live, at_peak, boundaries = {}, {}, []
    live_bytes = peak_bytes = 0
    for event in events:
        if event["action"] == "segment_alloc":
            bisect.insort(boundaries, event["addr"] + event["size"])
        elif event["action"] == "alloc":
            size_bytes = block_bytes(event, boundaries)
            bisect.insort(boundaries, event["addr"])
            live[event["addr"]] = size_bytes, event["frames"]
            live_bytes += size_bytes
            if live_bytes > peak_bytes:
                peak_bytes, at_peak = live_bytes, dict(live)
        elif event["action"] == "free_requested":
            boundaries.remove(event["addr"])
            live_bytes -= live.pop(event["addr"])[0]
    assert (peak_bytes, live_bytes) == (torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())
    return at_peak.values(), live.values()


def by_stack(blocks):
    sizes = collections.defaultdict(list)
    for size_bytes, frames in blocks:
        sizes[tuple((frame["name"], frame["filename"], frame["line"]) for frame in frames)].append(size_bytes)
    return [
        {"stack": [dict(zip(("function", "file", "line"), frame)) for frame in stack], "sizes": held}
        for stack, held in sizes.items()
    ]


# At the top level, so that the model is still held as the script ends.
options = train.parse_options()
torch.cuda.memory._record_memory_history(stacks="python", max_entries=1 << 20)
model = train.build_model(options)
optimizer = torch.optim.AdamW(model.parameters())
for index in range(options.steps):
    train.train_step(model, optimizer, train.RandomTokens(options)[index])
at_peak, at_end = replay(torch.cuda.memory._snapshot()["device_traces"][0])
report([0], holders=by_stack(at_peak), holders_at_end=by_stack(at_end))
