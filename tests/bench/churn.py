"""Take and free blocks of PyTorch's allocator at a steady rate, in several processes at once."""

import argparse
import json
import multiprocessing
import os
import sys
import time

from job import torch

PAIRS_A_BATCH = 1000
BLOCK_BYTES = 512


def churn(events_a_second, seconds, start):
    torch.cuda.init()
    # Making a whole tensor takes too long to reach the rate, and the allocator reports these alike.
    take, free = torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete
    free(take(BLOCK_BYTES, 0))
    start.wait()
    start_seconds = time.perf_counter()
    events = kept = 0
    while events < events_a_second * seconds:
        time.sleep(max(0, start_seconds + events / events_a_second - time.perf_counter()))
        for _ in range(PAIRS_A_BATCH):
            free(take(BLOCK_BYTES, 0))
        take(BLOCK_BYTES, 0)
        events, kept = events + 2 * PAIRS_A_BATCH + 1, kept + 1
    result = {"events": events, "kept": kept, "seconds": time.perf_counter() - start_seconds}
    # In one write, so that the workers' lines cannot mix.
    os.write(sys.stdout.fileno(), f"{json.dumps(result)}\n".encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workers", type=int)
    parser.add_argument("events_a_second", type=float, help="of all workers together")
    parser.add_argument("seconds", type=float)
    options = parser.parse_args()
    forking = multiprocessing.get_context("fork")
    arguments = options.events_a_second / options.workers, options.seconds, forking.Barrier(options.workers)
    for _ in range(options.workers):
        forking.Process(target=churn, args=arguments).start()


if __name__ == "__main__":
    main()
