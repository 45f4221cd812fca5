"""Train a small transformer on random tokens, then print PyTorch's peaks and step times as JSON."""

import argparse
import time

from job import report, torch, wait

VOCABULARY = 8000
HEADS = 8


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--workers", type=int, default=0, help="forked DataLoader workers")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256, help="length of a sequence")
    parser.add_argument("--pause-ms", type=float, default=0, help="idle time after each step")
    parser.add_argument("--infer", action="store_true", help="only run forward, on inputs of many lengths")
    parser.add_argument("--leak-kib", type=int, default=0, help="keep a tensor of this size each step")
    parser.add_argument("--wait-before", action="store_true", help="say 'ready', read a line")
    parser.add_argument("--wait-after", action="store_true", help="say 'done', read a line")
    return parser.parse_args()


class RandomTokens(torch.utils.data.Dataset):
    """Whole batches, each a token longer than the model's input so that it holds the targets."""

    def __init__(self, options):
        self.steps = options.steps
        self.shape = (options.batch, options.tokens + 1)

    def __len__(self):
        return self.steps

    def __getitem__(self, index):
        return torch.randint(VOCABULARY, self.shape)


def build_model(options):
    nn, width = torch.nn, options.width
    with torch.device("cuda"):
        layers = [
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, batch_first=True)
            for _ in range(options.layers)
        ]
        return nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY))


def train_step(model, optimizer, batch):
    tokens = batch.cuda()
    logits = model(tokens[:, :-1])
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()


def infer_step(model, batch):
    length = int(torch.randint(1, batch.shape[1], ()))
    with torch.no_grad(), torch.cuda.nvtx.range("request"):
        model(batch[:, :length].cuda()).argmax(-1).cpu()


def main():
    options = parse_options()
    model = build_model(options)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = torch.utils.data.DataLoader(
        RandomTokens(options),
        batch_size=None,
        num_workers=options.workers,
        # Forked after the model is built, each worker holds a stale copy of the counters.
        multiprocessing_context="fork" if options.workers else None,
    )
    if options.wait_before:
        wait("ready")
    step_seconds, leaked = [], []
    for batch in batches:
        start_seconds = time.perf_counter()
        if options.infer:
            infer_step(model, batch)
        else:
            train_step(model, optimizer, batch)
        if options.leak_kib:
            leaked.append(torch.empty(options.leak_kib << 10, dtype=torch.uint8, device="cuda"))
        step_seconds.append(time.perf_counter() - start_seconds)
        time.sleep(options.pause_ms / 1000)
    report([torch.cuda.current_device()], step_seconds=step_seconds)
    if options.wait_after:
        wait("done")


if __name__ == "__main__":
    main()
