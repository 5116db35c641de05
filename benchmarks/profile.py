"""Where a step's time goes: each operator's self time, our kernels by name, and Python's rest."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.profiler import ProfilerActivity, profile

from benchmarks import suite
from benchmarks.__main__ import count
from benchmarks.markdown import table
from benchmarks.suite import Workload
from nano_accel import accelerate
from nano_accel.system import cpus, native_library
from nano_accel.system.patching import patched

_NATIVE = "native::"


class Cost(NamedTuple):
    """In one step."""

    name: str
    ms: float
    calls: float


def _timed(workload: Workload) -> float:
    torch.manual_seed(1)  # the same batches with the profiler and without
    started = time.perf_counter()
    workload.epoch()
    return (time.perf_counter() - started) * 1e3 / len(workload.loader)


def measure(workload: Workload) -> tuple[float, list[Cost]]:
    """A profiled epoch's ms a step, and its operators and kernels from the dearest down."""
    call, steps = native_library.call, len(workload.loader)

    def named_call(name: str, *arguments: Any) -> Any:
        # `record_function` is an operator itself, which we would intercept.
        with _RecordFunctionFast(_NATIVE + name):
            return call(name, *arguments)

    profiler = profile(activities=[ProfilerActivity.CPU])
    with patched(native_library, "call", named_call), profiler:
        ms = _timed(workload)
    costs = [
        Cost(event.key, event.self_cpu_time_total / 1e3 / steps, event.count / steps)
        for event in profiler.key_averages()
        if event.key.startswith((_NATIVE, "aten::", "mkldnn::", "mkl::"))
    ]
    return ms, sorted(costs, key=lambda cost: -cost.ms)


def text(ms: float, costs: Sequence[Cost], top: int) -> str:
    def line(name: str, own: float, calls: str) -> list[str]:
        return [name, f"{own:.3f}", f"{own / ms:.1%}", calls]

    shown, rest = list(costs[:top]), costs[top:]
    if rest:
        totals = sum(cost.ms for cost in rest), sum(cost.calls for cost in rest)
        shown.append(Cost(f"{len(rest)} other operators", *totals))
    lines = [line(cost.name, cost.ms, f"{cost.calls:.1f}") for cost in shown]
    lines.append(line("left for Python and autograd", ms - sum(cost.ms for cost in costs), ""))
    return table(["self time in a step", "ms", "share", "calls"], lines)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.profile", description=__doc__)
    add = parser.add_argument
    add("names", nargs="+", choices=suite.NAMES, metavar="NAME", help="of %(choices)s")
    add("--plain", action="store_true", help="without the decorator")
    add("--steps", type=count, default=3, help="of a large workload; default: %(default)s")
    add("--top", type=count, default=20, help="operators to show; default: %(default)s")
    arguments = parser.parse_args(words)
    print(f"{cpus.name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in arguments.names:
        workload = suite.build(name, suite.steps_of(name, arguments.steps))
        if not arguments.plain:
            workload = workload._replace(train=accelerate(workload.train))
        _timed(workload)  # tunes, and warms up
        bare, (ms, costs) = _timed(workload), measure(workload)
        print(f"\n{name}: {bare:.4g} ms a step, and {ms:.4g} under the profiler\n")
        print(text(ms, costs, arguments.top), flush=True)


if __name__ == "__main__":
    main()
