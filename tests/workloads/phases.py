"""Train inside ranges of every kind, and print what each held as PyTorch's peak resets measure it."""

import argparse
import contextlib
import threading
import time

import train
from job import device_counters, report, torch

MIB = 1 << 20
METRICS = {"torch_allocated": "allocated_bytes", "torch_reserved": "reserved_bytes"}
BUSY_SECONDS = 1.5


class Meter:
    """PyTorch has one peak, so at each edge of a range it is passed to all that are open and reset."""

    def __init__(self, resets):
        self.resets = resets
        self.phases, self.steps, self.errors = {}, [], []
        self.step_peak = dict.fromkeys(METRICS, 0)
        self.open_peaks = [self.step_peak]

    def edge(self):
        counters = device_counters(0)
        for peak in self.open_peaks:
            for metric, counter in METRICS.items():
                peak[metric] = max(peak[metric], counters[f"peak_{counter}" if self.resets else counter])
        if self.resets:
            torch.cuda.reset_peak_memory_stats()
        return {metric: counters[counter] for metric, counter in METRICS.items()}

    @contextlib.contextmanager
    def measure(self, name):
        before = self.edge()
        zeros = dict.fromkeys(METRICS, 0)
        new = {"count": 0, "before": before, "peak": dict(zeros), "change": dict(zeros)}
        phase = self.phases.setdefault(name, new)
        phase["peak"].update({metric: max(phase["peak"][metric], before[metric]) for metric in METRICS})
        self.open_peaks.append(phase["peak"])
        try:
            yield
        finally:
            phase["after"] = self.edge()
            self.open_peaks = [peak for peak in self.open_peaks if peak is not phase["peak"]]
            phase["count"] += 1
            for metric in METRICS:
                phase["change"][metric] += phase["after"][metric] - before[metric]

    def end_step(self):
        after, tensors = self.edge(), device_counters(0)["tensors"]
        self.steps.append({"peak": dict(self.step_peak), "after": after, "tensors": tensors})
        self.step_peak.update(after)

    @contextlib.contextmanager
    def nvtx(self, name):
        with self.measure(name):
            torch.cuda.nvtx.range_push(name)
            yield
            torch.cuda.nvtx.range_pop()

    @contextlib.contextmanager
    def record(self, name):
        with self.measure(name), torch.profiler.record_function(name):
            yield

    def backward(self, loss):
        # Left to make this itself, backward() would do so before the pass begins.
        gradient = torch.ones_like(loss)
        with self.measure("backward"):
            loss.backward(gradient)


def tensor(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def training(meter):
    shape = argparse.Namespace(layers=2, width=256)
    model = train.build_model(shape)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in [4, 2, 8, 8, 6]:
        with meter.nvtx("iteration"):
            with meter.record("forward"):
                tokens = torch.zeros(batch, 128, dtype=torch.long, device="cuda")
                with meter.nvtx("model"):
                    logits = model(tokens)
                with meter.record("loss"):
                    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
            meter.backward(loss)
            with meter.measure("Optimizer.step#AdamW.step"):
                optimizer.step()
            meter.end_step()
            with meter.measure("Optimizer.zero_grad#AdamW.zero_grad"):
                optimizer.zero_grad()


def crossing_threads(meter):
    """The first range to begin is the first to end, which no single stack of ranges allows."""
    turn = threading.Barrier(2)

    def second():
        with meter.nvtx("second thread"):
            turn.wait()
            turn.wait()
            tensor(900)

    thread = threading.Thread(target=second)
    with meter.nvtx("first thread"):
        tensor(800)
        thread.start()
        turn.wait()
    turn.wait()
    thread.join()


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(_, values):
        return values.sum()

    @staticmethod
    def backward(_, gradient):
        raise ValueError


def failing_backward(meter):
    """What follows the error is no part of the backward pass."""
    loss = Faulty.apply(torch.ones(8, device="cuda", requires_grad=True))
    try:
        meter.backward(loss)
    except ValueError as error:
        # Its frames hold tensors, which would otherwise be freed at no fixed moment.
        meter.errors.append(error)
    with meter.nvtx("recovery"):
        tensor(2000)


def emptying(meter):
    """PyTorch makes no report of a tensor here, though what it reserves falls."""
    with meter.nvtx("emptying"):
        torch.cuda.empty_cache()
    with meter.record("emptied"):
        pass


def busy(meter):
    values = tensor(100)
    with meter.nvtx("busy"):
        for _ in range(10):
            values.fill_(1)
            time.sleep(BUSY_SECONDS / 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-resets", action="store_true", help="a peak is then only the highest edge")
    meter = Meter(resets=not parser.parse_args().no_resets)
    torch.cuda.init()
    for scene in [training, crossing_threads, failing_backward, emptying, busy]:
        scene(meter)
    report([0], phases=meter.phases, steps=meter.steps, busy_seconds=BUSY_SECONDS)


if __name__ == "__main__":
    main()
