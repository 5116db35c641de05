"""The exchange alone: an all-reduce between two processes, through shared memory and gloo."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

import nano_accel
from benchmarks.reports.markdown import table
from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.engine import execute

SIZES = (4 << 10, 64 << 10, 1 << 20, 8 << 20, 32 << 20, 128 << 20)
_TURNS = 7


def measure(sizes: Sequence[int] = SIZES) -> dict[int, dict[str, float]]:
    """For each size in bytes, the median ms of each way."""
    flags: Any = {"num_processes": 2, "process_group_backend": "gloo", "split_batches": False}
    try:
        return nano_accel.accelerate(_race, **flags)(sizes, DataLoader([]))  # type: ignore[arg-type]
    finally:
        nano_accel.shutdown()


def _race(sizes: Sequence[int], _: DataLoader[Any]) -> dict[int, dict[str, float]]:
    """Gloo is called directly, with nothing of ours around it. Whole-batch mode wants a loader."""
    running = execute.current()
    assert running is not None and running.job.group is not None
    shared, found = SharedMemoryGroup(running.job.group.transport), {}
    for size in sizes:
        values, repeats = torch.zeros(size // 4), min(max((8 << 20) // size, 1), 50)
        ways: dict[str, Callable[[], object]] = {
            "ours": functools.partial(shared.all_reduce, [values], "a timed sum"),
            "gloo": functools.partial(torch.distributed.all_reduce, values),
        }
        turns = [{name: _ms(way, repeats) for name, way in ways.items()} for _ in range(_TURNS)]
        found[size] = {name: statistics.median(turn[name] for turn in turns) for name in ways}
    return found


def _ms(way: Callable[[], object], repeats: int) -> float:
    way()  # warms up, and lines the workers up
    started = time.perf_counter()
    for _ in range(repeats):
        way()
    return (time.perf_counter() - started) / repeats * 1e3


def main() -> None:
    lines = [
        [f"{size >> 10:,} KB", f"{ms['ours']:.3g}", f"{ms['gloo']:.3g}"]
        + [f"{ms['gloo'] / ms['ours']:.1f}"]
        for size, ms in measure().items()
    ]
    print(table(["ms an all-reduce", "shared memory", "gloo", "speed-up"], lines))


if __name__ == "__main__":
    main()
