"""Counts how evenly each native kernel divides its work, for more threads than the machine has.

    python -m benchmarks.studies.balance resnet50 mobilenet --threads 64

It builds a second copy of the library, which counts the basic blocks that each thread runs, and
takes one accelerated step with it. No thread steals, so the figures are those of the first cut.
What the C library does, such as `memcpy`, counts as one block.

- busiest / mean: the busiest thread of each parallel region over the mean, weighted by work
- serial: the share of the kernel's work that is outside its parallel regions
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import ctypes
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.jobs.groups import WORKLOADS
from nano_accel import accelerate
from nano_accel.autotune import Tuner
from nano_accel.csrc import build
from nano_accel.graph.run import Run
from nano_accel.system import native_library
from nano_accel.system.patching import patched

_PATH = Path(__file__).resolve().parents[2] / "build" / "balance" / native_library.PATH.name
_FLAGS = "-DCOUNT_WORK", "-fsanitize-coverage=trace-pc"
# The candidates that are not ours.
_PYTORCHS = {"PyTorch", "NCHW", "oneDNN", "bmm"}


@dataclasses.dataclass
class Work:
    """Of one kernel, over all its calls. As `nano_work` in csrc/arch/threads.c."""

    calls: int = 0
    all: int = 0
    parallel: int = 0
    busiest: int = 0
    largest_workspace: int = 0

    def imbalance(self, threads: int) -> float:
        return self.busiest * threads / self.parallel


class CountingLibrary(native_library.Library):
    def __init__(self, path: Path) -> None:
        self.work: dict[str, Work] = collections.defaultdict(Work)
        self._running = Work()
        self._counters = (ctypes.c_int64 * 3).in_dll(ctypes.CDLL(str(path)), "nano_work")
        super().__init__(path)

    def call(self, name: str, *arguments: Any) -> Any:
        work = self._running = self.work[name]
        self._counters[:] = [0, 0, 0]
        result = super().call(name, *arguments)
        work.calls += 1
        work.all += self._counters[0]
        work.parallel += self._counters[1]
        work.busiest += self._counters[2]
        return result

    def workspace(self, size: int) -> Tensor:
        self._running.largest_workspace = max(self._running.largest_workspace, size)
        return super().workspace(size)


def counting_library(path: Path = _PATH) -> CountingLibrary:
    compiler, installed = build.find_compiler(), native_library.loaded()
    if compiler is None or installed is None:
        sys.exit("This needs the native library and a C compiler: run `make native`.")
    variant = installed.manifest["variants"][installed.variant]
    build.build(compiler, path, flags=_FLAGS, only=[variant])
    return CountingLibrary(path)


@contextlib.contextmanager
def counting(library: CountingLibrary, threads: int) -> Iterator[dict[str, Work]]:
    """Our kernels run wherever they are candidates, and divide their work among `threads`."""

    def choose(tuner: Tuner, key: str, candidates: Sequence[str], measure: Any) -> str:
        return next((name for name in candidates if name not in _PYTORCHS), candidates[0])

    library.work.clear()
    with (
        patched(native_library, "_load", lambda: library),
        patched(torch, "get_num_threads", lambda: threads),
        patched(Tuner, "choose", choose),
        patched(Run, "may_replay", False),  # a tape would hide the kernels' names
    ):
        yield library.work


def main() -> None:
    from benchmarks.jobs import workloads

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, metavar="workload")
    parser.add_argument("--threads", type=int, default=64)
    options = parser.parse_args()
    library = counting_library()
    print("| workload | kernel | calls | share | busiest / mean | serial | largest workspace, MB |")
    print("|---|---|---:|---:|---:|---:|---:|")
    for name in options.workloads:
        job = workloads.build(name, 1)
        with counting(library, options.threads) as kernels:
            accelerate(workloads.train, num_processes=1)(*job)
        whole = Work(*map(sum, zip(*map(dataclasses.astuple, kernels.values()), strict=True)))
        whole.largest_workspace = max(work.largest_workspace for work in kernels.values())
        for kernel, work in sorted(
            {"all": whole, **kernels}.items(), key=lambda each: -each[1].all
        ):
            if work.parallel:
                print(
                    f"| {name} | {kernel} | {work.calls} | {work.all / whole.all:.1%} "
                    f"| {work.imbalance(options.threads):.2f} | {1 - work.parallel / work.all:.2%} "
                    f"| {work.largest_workspace / 1e6:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
