"""What each sparsity gains over our dense step, and what `compact` gains.

python -m benchmarks.studies.sparsity [--workloads mlp gpt] [--sparsities 0.9 0.95] [--tables gain]
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.jobs import data, simple
from benchmarks.reports import markdown
from benchmarks.timing.turns import say
from nano_accel import accelerate, sparse
from nano_accel.system import cpus

_STEPS = {"mlp": 24, "gpt": 3}
_WARM_UP_STEPS = 2
_NEURON_SPARSITY = 0.75
_SPARSITIES = 0.5, 0.7, 0.8, 0.9, 0.95, 0.98
_TABLES = "gain", "compact"
_INFERENCE_BATCHES = (1, 256, 2048)

# One turn of a contender. It gives ms.
Turn = Callable[[], float]


def _row(name: str, turns: Sequence[Turn], rounds: int, *ratios: tuple[int, int]) -> list[str]:
    """A ratio is the median of the rounds' own ratios, which cancels a slow drift."""
    for turn in turns:  # untimed: kernels are built and chosen here
        turn()
    costs: list[list[float]] = [[] for _ in turns]
    for number in range(rounds):
        for place in range(number, number + len(turns)):
            costs[place % len(turns)].append(turns[place % len(turns)]())
    quotients = ([x / y for x, y in zip(costs[a], costs[b], strict=True)] for a, b in ratios)
    medians = [f"{statistics.median(each):.3f}" for each in costs]
    return [name, *medians, *(f"{statistics.median(each):.2f}" for each in quotients)]


def _epoch(train: Callable[..., Any], parts: tuple[Any, ...]) -> float:
    epoch = train(*parts)
    if not all(map(math.isfinite, epoch["losses"])):
        raise SystemExit("A loss is not finite, so the times would mean nothing.")
    clock = epoch["clock"][_WARM_UP_STEPS - 1 :]
    return statistics.median(b - a for a, b in itertools.pairwise(clock)) * 1e3


def _ms(function: Callable[..., object], *args: Any, calls: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        function(*args)
    return (time.perf_counter() - started) / calls * 1e3


def _evaluate(model: torch.nn.Module, optimizer: Any, loader: Any) -> dict[str, Any]:
    model.eval()
    sums, clock = [], []
    with torch.no_grad():
        for inputs, _ in loader:
            sums.append(model(inputs).sum().item())
            clock.append(time.perf_counter())
    return {"losses": sums, "clock": clock}


def gains(
    workload: str, sparsities: Sequence[float], steps: int, rounds: int, **flags: Any
) -> list[list[str]]:
    """For training and for inference: our dense time, and that over each sparsity's."""
    say(workload)
    levels = [None, *sparsities]
    parts = [simple.build(workload, steps + _WARM_UP_STEPS) for _ in levels]
    ratios, rows = [(0, place) for place in range(1, len(levels))], []
    for name, loop in (("training", simple.train), ("inference", _evaluate)):
        turns: list[Turn] = [
            functools.partial(_epoch, accelerate(loop, sparsity=level, **flags), own)
            for level, own in zip(levels, parts, strict=True)
        ]
        row = _row(f"{workload}, {name}", turns, rounds, *ratios)
        rows.append([*row[:2], *row[-len(ratios) :]])
    return rows


def inference(rounds: int) -> list[list[str]]:
    say("compact")
    dense, parts = simple.build("mlp", 1)[0].eval(), simple.build("mlp", 4)
    accelerate(simple.train, sparsity={"sparsity": _NEURON_SPARSITY, "pattern": "neuron"})(*parts)
    images = data.fashion_mnist("t10k")[0][: max(_INFERENCE_BATCHES)]
    small = sparse.compact(parts[0], images[:2]).eval()
    rows = []
    with torch.inference_mode():
        torch.testing.assert_close(small(images), parts[0](images), rtol=1e-4, atol=1e-4)
        for batch in _INFERENCE_BATCHES:
            timed = functools.partial(_ms, calls=max(2, 500 // (batch + 15)) * 4)
            turns = [functools.partial(timed, model, images[:batch]) for model in (dense, small)]
            rows.append(_row(f"mlp, batch {batch}", turns, rounds, (0, 1)))
    return rows


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Times sparse steps and compacted inference.")
    parser.add_argument("--workloads", nargs="+", choices=list(_STEPS), default=list(_STEPS))
    parser.add_argument("--sparsities", nargs="+", type=float, default=_SPARSITIES)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--precision", choices=["bf16"], help="float32 if left out")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, help="timed steps in a round")
    given = parser.parse_args(words)
    if min(given.rounds, 1 if given.steps is None else given.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    flags = {"num_processes": given.processes, "precision": given.precision}
    runs = [(name, given.steps or _STEPS[name]) for name in given.workloads]
    tables = []
    if "gain" in given.tables:
        head = ["dense / sparse", "dense ms", *(f"{level:.0%}" for level in given.sparsities)]
        pairs = (gains(name, given.sparsities, n, given.rounds, **flags) for name, n in runs)
        tables.append(markdown.table(head, [row for pair in pairs for row in pair]))
    if "compact" in given.tables:
        head = ["ms a call", "dense", "compacted", "dense / compacted"]
        tables.append(markdown.table(head, inference(given.rounds)))
    print(f"{cpus.name()}, {len(cpus.allowed())} cores, {flags}", *tables, sep="\n\n")


if __name__ == "__main__":
    main()
