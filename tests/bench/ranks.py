"""Train on every GPU, in a process for each, with a pause after each step, until the input ends."""

import os
import select
import subprocess
import sys

import train
from job import torch


def main():
    options = train.parse_options()
    rank = int(os.environ.get("LOCAL_RANK", 0))
    if rank == 0:
        for other in range(1, torch.cuda.device_count()):
            subprocess.Popen([sys.executable, "-B", *sys.argv], env=os.environ | {"LOCAL_RANK": str(other)})
    torch.cuda.set_device(rank)
    model = train.build_model(options)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = train.RandomTokens(options)[0]
    train.train_step(model, optimizer, batch)
    # In one write, so that the ranks' lines cannot mix.
    os.write(sys.stdout.fileno(), b"ready\n")
    while not select.select([sys.stdin], [], [], options.pause_ms / 1000)[0]:
        train.train_step(model, optimizer, batch)


if __name__ == "__main__":
    main()
