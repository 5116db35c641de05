"""What grows with many calls, with a larger job, and with more workers. It needs Linux.

    python -m benchmarks.scaling [--parts calls tenfold dataset]

It fails if a figure is over its limit. Only the time of `tenfold` needs an idle machine.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

import nano_accel
from benchmarks import markdown
from nano_accel import accelerate
from nano_accel.system import cpus

_MB = 1 << 20
_FEATURES, _STEPS = 1024, 3
# An allocator's spare pages come and go. A leak of 8 kB a call would pass this in 1,000 calls.
_NOISE_MB = 8
# "About ten times": a larger job also falls out of the caches.
_TENFOLD = 13
# Beside the copy of the data, each worker holds a batch and the order of the samples.
_COPIES = 1.1

Objects = tuple[nn.Module, Optimizer, DataLoader[Any]]


class Figure(NamedTuple):
    name: str
    before: float
    after: float
    # What is held to the limit, and how it follows from the two.
    kind: str
    value: float
    limit: float


def train(model: nn.Module, optimizer: Optimizer, loader: Any) -> None:
    """Reads all the data, but makes few steps: a tenfold epoch would be a hundredfold work."""
    loader.dataset.tensors[0].sum()
    for (inputs,) in itertools.islice(loader, _STEPS):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def build(layers: int, data_mb: float, width: int = _FEATURES) -> Objects:
    sizes = itertools.pairwise([_FEATURES, *[width] * layers])
    model = nn.Sequential(*(nn.Sequential(nn.Linear(*size), nn.Tanh()) for size in sizes))
    data = torch.rand(int(data_mb * _MB) // (4 * _FEATURES), _FEATURES)
    loader = DataLoader(TensorDataset(data), 64, shuffle=True)
    return model, torch.optim.Adam(model.parameters()), loader


def family() -> list[Path]:
    """The folders in /proc of this process and its workers."""
    return [Path(f"/proc/{each.pid}") for each in (psutil.Process(), *psutil.Process().children())]


def open_files() -> list[Path]:
    return [path for folder in family() for path in (folder / "fd").iterdir()]


def held_mb() -> float:
    """A memory file counts once, whether or not it is mapped: no process's own size shows that."""
    sizes = (re.findall(r"RssAnon:\s*(\d+)", (each / "status").read_text()) for each in family())
    own = sum(1024 * int(size) for found in sizes for size in found)
    files = {}
    for path in open_files():
        with contextlib.suppress(OSError):  # it has just been closed
            if os.readlink(path).startswith("/memfd:"):
                status = path.stat()
                files[status.st_ino] = status.st_blocks * 512
    return (own + sum(files.values())) / _MB


def peak_mb(call: Callable[[], object]) -> float:
    ended = threading.Event()

    def watch() -> float:
        peak = 0.0
        while not ended.wait(0.05):
            peak = max(peak, held_mb())
        return max(peak, held_mb())

    with ThreadPoolExecutor(1) as thread:
        peak = thread.submit(watch)
        try:
            call()
        finally:
            ended.set()
    return peak.result()


def warm(workers: int) -> Callable[..., None]:
    """`train`, on new workers that have made their imports."""
    nano_accel.shutdown()
    fast = accelerate(train, num_processes=workers)
    fast(*build(1, 2, width=8))
    return fast


def many_calls(calls: int) -> Iterator[Figure]:
    fast, objects = warm(2), build(2, 2, width=8)

    def after(count: int) -> tuple[float, int]:
        for _ in range(count):
            fast(*objects)
        return held_mb(), len(open_files())

    (mb, files), (mb_after, files_after) = after(50), after(calls)
    name = f"{calls:,} warm calls"
    yield Figure(f"{name}: MB", mb, mb_after, "growth", mb_after - mb, _NOISE_MB)
    yield Figure(f"{name}: open files", files, files_after, "growth", files_after - files, 0)


def tenfold() -> Iterator[Figure]:
    def cost(scale: int) -> tuple[float, float]:
        fast = warm(2)
        idle, objects = held_mb(), build(2 * scale, 50 * scale)
        peak = peak_mb(lambda: fast(*objects))
        times = []
        for _ in range(3):
            objects[2].dataset.tensors[0].neg_()  # type: ignore[attr-defined]
            started = time.perf_counter()
            fast(*objects)
            times.append(1000 * (time.perf_counter() - started))
        return statistics.median(times), peak - idle

    for unit, usual, large in zip(("ms", "MB"), cost(1), cost(10), strict=True):
        yield Figure(f"tenfold job: {unit}", usual, large, "ratio", large / usual, _TENFOLD)


def shared_dataset(workers: int, megabytes: int) -> Iterator[Figure]:
    """Every worker reads every sample, in each of two calls."""
    fast, objects = warm(workers), build(1, megabytes, width=8)
    before = held_mb()
    peak = max(peak_mb(lambda: fast(*objects)) for _ in range(2))
    name = f"{megabytes:,} MB of data, {workers} workers: MB"
    yield Figure(name, before, peak, "copies", (peak - before) / megabytes, _COPIES)


PARTS: dict[str, Callable[[], Iterator[Figure]]] = {
    "calls": functools.partial(many_calls, calls=1000),
    "tenfold": tenfold,
    "dataset": functools.partial(shared_dataset, workers=4, megabytes=2048),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    figures = [figure for part in parser.parse_args().parts for figure in PARTS[part]()]
    rows = [
        [f.name, f"{f.before:,.0f}", f"{f.after:,.0f}", f"{f.kind} {f.value:.2f}", f"{f.limit:g}"]
        for f in figures
    ]
    print(f"{cpus.name()}; torch {torch.__version__}")
    print(markdown.table(["figure", "before", "after", "change", "limit"], rows))
    over = [figure.name for figure in figures if figure.value > figure.limit]
    print(f"Over the limit: {'; '.join(over)}" if over else "All are within their limits")
    return int(bool(over))


if __name__ == "__main__":
    sys.exit(main())
