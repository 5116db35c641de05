"""Trains a small language model twice from one seed: in plain PyTorch, then accelerated.

The model predicts the next word of the Python standard library's source from the words before it.
Most of its weights are one embedding table, so most of a plain step is Adam and memory traffic,
which is where nano_accel gains most. `python -m benchmarks` times other kinds of model.
"""

from __future__ import annotations

import argparse
import collections
import re
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate

CONTEXT, WIDTH, BATCH = 4, 256, 256
PREDICTED = 1000  # it reads every word, and predicts the commonest ones or "another word"

Loader = DataLoader[tuple[Tensor, ...]]


def read_words() -> Tensor:
    """The library's source as word numbers, with 0 for the commonest word."""
    files = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("*.py"))
    words = re.findall(rb"\w+|\S", b"".join(file.read_bytes() for file in files))
    ranks = {word: rank for rank, (word, _) in enumerate(collections.Counter(words).most_common())}
    return torch.tensor([ranks[word] for word in words])


def build(words: Tensor, steps: int) -> tuple[nn.Module, torch.optim.Optimizer, Loader]:
    torch.manual_seed(0)
    windows = words.unfold(0, CONTEXT + 1, 1)
    windows = windows[torch.randint(len(windows), (steps * BATCH,))]
    data = TensorDataset(windows[:, :-1], windows[:, -1].clamp(max=PREDICTED))
    model = nn.Sequential(
        nn.Embedding(int(words.max()) + 1, WIDTH),
        nn.Flatten(),
        nn.Linear(CONTEXT * WIDTH, WIDTH),
        nn.Tanh(),
        nn.Linear(WIDTH, PREDICTED + 1),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    return model, optimizer, DataLoader(data, batch_size=BATCH, shuffle=True)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, loader: Loader) -> list[float]:
    losses = []
    for context, following in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(context), following)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def run(name: str, function: Callable[..., list[float]], words: Tensor, steps: int) -> float:
    model, optimizer, loader = build(words, steps)
    started = time.perf_counter()
    losses = function(model, optimizer, loader)
    seconds = time.perf_counter() - started
    print(f"{name:<12} loss {losses[0]:.4f} -> {losses[-1]:.4f} in {seconds:.1f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a language model, plain and accelerated.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--num-processes", type=int, default=1)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    fast = accelerate(train, num_processes=args.num_processes)
    words = read_words()
    print(f"{len(words):,} words, {int(words.max()) + 1:,} different; {args.steps} steps")
    train(*build(words, 1))  # so that neither timed run pays for PyTorch's own start-up
    plain = run("plain", train, words, args.steps)
    accelerated = run("accelerated", fast, words, args.steps)
    print(f"{plain / accelerated:.1f} times as fast\n\n{fast.report}")


if __name__ == "__main__":
    main()
