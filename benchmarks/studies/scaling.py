"""What grows with many calls, with a larger job, and with more workers. It needs Linux.

    python -m benchmarks.studies.scaling [--parts calls tenfold memory small]

It fails if a figure is over its limit. The times of `tenfold` and `small` need an idle machine.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import os
import re
import statistics
import sys
import threading
import time
import timeit
import types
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
from benchmarks.jobs import loops
from benchmarks.reports import markdown
from nano_accel import accelerate
from nano_accel.system import cpus

_MB = 1 << 20
_FEATURES, _STEPS = 1024, 3
# An allocator's spare pages come and go. A leak of 8 kB a call would pass this in 1,000 calls.
_NOISE_MB = 8
# "About ten times": a larger job also falls out of the caches.
_TENFOLD = 13
_MOST_MEMORY, _MOST_TIME = 1.3, 1.2

Objects = tuple[nn.Module, Optimizer, DataLoader[Any]]


class Figure(NamedTuple):
    name: str
    before: float
    after: float
    # What is held to the limit, and how it follows from the two.
    kind: str
    value: float
    limit: float


def train(model: nn.Module, optimizer: Optimizer, loader: Any, steps: int = _STEPS) -> None:
    """It makes few steps: a tenfold epoch would be a hundredfold work."""
    for (inputs,) in itertools.islice(loader, steps):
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
    fast = accelerate(train, num_processes=workers, disable="tuning")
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
            started = time.perf_counter()
            fast(*objects)
            times.append(1000 * (time.perf_counter() - started))
        return statistics.median(times), peak - idle

    for unit, usual, large in zip(("ms", "MB"), cost(1), cost(10), strict=True):
        yield Figure(f"tenfold job: {unit}", usual, large, "ratio", large / usual, _TENFOLD)


def memory_of_workers(workers: int) -> Iterator[Figure]:
    """On `bert`, with every call shared."""

    def peak(count: int) -> float:
        warm(count)
        gc.collect()
        idle, workload = held_mb(), loops.build("bert", 6)
        fast = accelerate(workload.train, num_processes=count, disable="tuning")
        return peak_mb(lambda: fast(*workload[:3])) - idle

    loops.build("bert", 1)  # its imports
    one, several = peak(1), peak(workers)
    yield Figure(
        f"bert, 1 and {workers} processes: MB", one, several, "ratio", several / one, _MOST_MEMORY
    )


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.01 * super().forward(x)


def _small_layers(count: int, samples: int) -> Objects:
    """Its samples are Python objects."""
    model = nn.Sequential(*(_Residual(nn.Linear(8, 8), nn.Tanh()) for _ in range(count)))
    records: Any = [types.SimpleNamespace(id=n, text=f"sample {n}") for n in range(samples)]

    def collate(own: list[Any]) -> tuple[torch.Tensor]:
        return (torch.tensor([[each.id / 1e6] * 8 for each in own]),)

    return model, torch.optim.Adam(model.parameters()), DataLoader(records, 16, collate_fn=collate)


def _generate(model: Any, prompts: torch.Tensor) -> None:
    model.eval().generate(prompts, min_new_tokens=24, max_new_tokens=24, pad_token_id=0)


def too_small_to_share() -> Iterator[Figure]:
    """Plain and two processes in turns, after a first call of each."""
    jobs: dict[str, tuple[Any, ...]] = {
        "2,000 small layers": (train, *_small_layers(2000, 80), 5),
        "a million Python objects": (train, *_small_layers(1, 10**6), 2000),
        "generate()": (_generate, loops.build("gpt2", 1).model, torch.randint(1, 99, (8, 16))),
    }
    for name, (plain, *args) in jobs.items():
        functions = plain, accelerate(plain, num_processes=2)
        turns = [
            [timeit.timeit(functools.partial(f, *args), "gc.enable()", number=1) for f in functions]
            for _ in range(8)
        ]
        before, after = (1000 * statistics.median(own) for own in zip(*turns[1:], strict=True))
        yield Figure(
            f"{name}, plain and 2 processes: ms", before, after, "ratio", after / before, _MOST_TIME
        )


PARTS: dict[str, Callable[[], Iterator[Figure]]] = {
    "calls": functools.partial(many_calls, calls=1000),
    "tenfold": tenfold,
    "memory": functools.partial(memory_of_workers, workers=4),
    "small": too_small_to_share,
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
