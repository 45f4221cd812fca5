"""Take as many training steps as each line of input says, and print their times as JSON.

A line that says "history" turns on PyTorch's memory history for the next steps.
"""

import os
import sys
import time

import job
import train
from job import torch

WARM_UP_STEPS = 20


def main():
    options = train.parse_options()
    model = train.build_model(options)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = train.RandomTokens(options)[0]

    def step_seconds():
        start_seconds = time.perf_counter()
        train.train_step(model, optimizer, batch)
        return time.perf_counter() - start_seconds

    for _ in range(WARM_UP_STEPS):
        step_seconds()
    print("ready", os.getpid(), flush=True)
    for line in sys.stdin:
        if line.strip() == "history":
            torch.cuda.memory._record_memory_history()
            seconds = [step_seconds() for _ in range(int(sys.stdin.readline()))]
            torch.cuda.memory._record_memory_history(enabled=None)
            job.report([0], step_seconds=seconds)
        else:
            job.report([0], step_seconds=[step_seconds() for _ in range(int(line))])


if __name__ == "__main__":
    main()
