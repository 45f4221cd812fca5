"""Train without pause, with an out-of-memory error in a backward pass after each step.

It says 'ready', then 'alive' for each line of input, and at its end what the rounds came to.
"""

import argparse
import os
import select
import sys

import job
import train
from job import torch

WARM_UP_ROUNDS = 3


def run_round(model, optimizer):
    """Return what a round came to, which after the warm-up is the same every time."""
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.nvtx.range("step"):
        train.train_step(model, optimizer, torch.zeros(2, 9, dtype=torch.long))
    # Before the error, whose thread may still hold a gradient when the caller is woken.
    counters = job.device_counters(0)
    error = job.overflow_in_backward(1 << 40)
    torch.cuda.empty_cache()
    return error, counters["tensors"], counters["allocated_bytes"], counters["peak_allocated_bytes"]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    model = train.build_model(argparse.Namespace(width=64, layers=1))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(WARM_UP_ROUNDS):
        run_round(model, optimizer)
    print("ready", flush=True)
    outcomes = set()
    while True:
        has_input = select.select([sys.stdin], [], [], 0)[0]
        outcomes.add(run_round(model, optimizer))
        if has_input:
            if not os.read(sys.stdin.fileno(), 1):
                break
            print("alive", flush=True)
    print(*sorted(outcomes), sep="\n")
    sys.exit(3)


if __name__ == "__main__":
    main()
