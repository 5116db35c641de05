"""Our time over plain's, on loops where our own Python would show. Run it in `.venv-library`."""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.jobs.overheads import JOBS, Run
from nano_accel import accelerate


def _seconds(run: Run, seed: int) -> float:
    """Both sides get the same sizes in a round, and other ones in the next."""
    random.seed(seed)
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def _ratios(make: Callable[[], Run], rounds: int) -> tuple[float, float]:
    """For a new model's first call, and for later calls. The process and the cache are warm."""
    flags: dict[str, Any] = {"precision": 32} if "float64" in make.__name__ else {}
    first, later = [], []
    for seed in range(rounds + 1):
        torch.manual_seed(0)
        plain, ours = make(), accelerate(make(), **flags)
        first.append(_seconds(ours, 2 * seed) / _seconds(plain, 2 * seed))
        later.append(_seconds(ours, 2 * seed + 1) / _seconds(plain, 2 * seed + 1))
    return statistics.median(first[1:]), statistics.median(later[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS], help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{'':24} first call  later")
    for name in options.jobs:
        first, later = _ratios(JOBS[name], options.rounds)
        print(f"{name:24} {first:10.2f} {later:6.2f}", flush=True)


if __name__ == "__main__":
    main()
