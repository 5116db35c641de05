"""Times nano_accel beside plain PyTorch and its peers. docs/performance.md has the method.

Each contender has its own processes and all the cores, and the contenders take turns. A figure is
the median over the rounds of each round's median step, and its spread is the range of the rounds.
"""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    accuracy,
    call_cost,
    chart,
    contenders,
    exchange,
    first_call,
    limit,
    measure,
    more_workloads,
    summary,
    workloads,
)
from benchmarks.contenders import CONTENDERS
from benchmarks.team import Plan
from nano_accel.system import cpus

_USUAL_PARTS = ("steps", "limit", "first-call", "call-cost")
_PARTS = (*_USUAL_PARTS, "kinds", "large", "tiny", "exchange", "accuracy")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=(*_PARTS, "all"), default=_USUAL_PARTS)
    add("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help="of %(choices)s")
    add("--rounds", type=_count, default=5, help="default: %(default)s")
    add("--steps", type=_count, default=4, help="timed in a round of the slowest workloads")
    add("--warm-up", type=_count, default=2, help="steps before those; default: %(default)s")
    add("--processes", type=_count, default=2, help="of ddp and each -n; default: %(default)s")
    add("--json", type=Path, default=Path("benchmark.json"), help="default: %(default)s")
    add("--chart", type=Path, help="a picture of the steps, against the contender `plain`")
    arguments = parser.parse_args(words)
    for flag, path in (("--json", arguments.json), ("--chart", arguments.chart)):
        if path and not path.parent.is_dir():
            parser.error(f"{flag}: there is no folder {path.parent}")
    if arguments.processes > min(workloads.BATCH[name] for name in arguments.workloads):
        parser.error("--processes: a batch has fewer rows than that")
    asked = arguments.parts
    arguments.parts = [part for part in _PARTS if part in asked or "all" in asked]
    has_base = "steps" in arguments.parts and "plain" in (arguments.contenders or ["plain"])
    if arguments.chart and not has_base:
        parser.error("--chart: it needs the part `steps` and the contender `plain`")
    return arguments


def notes(asked: Sequence[str] | None, native_bf16: bool) -> list[str]:
    """What the output must say about the choice of contenders."""
    if native_bf16 or (asked and not any(CONTENDERS[name].bf16 for name in asked)):
        return []
    if asked:
        return ["This CPU has no native bf16, so bf16 is emulated."]
    return [
        "This CPU has no native bf16, so the bf16 contenders are left out. "
        "Name them in --contenders to run them emulated."
    ]


def _part(part: str, arguments: argparse.Namespace, plan: Plan) -> Iterator[tuple[Any, Any]]:
    """Gives the part's figures a piece at a time."""
    bf16, five = cpus.has_native(torch.bfloat16), list(dict.fromkeys(arguments.workloads))

    def chosen(*usual: str) -> list[str]:
        both = [*usual, *(f"{name}-bf16" for name in usual if bf16 and name != "ours-auto")]
        return list(dict.fromkeys(arguments.contenders or both))

    one, two = chosen("plain", "ours-1"), chosen("plain", "ddp", "ours-1", "ours-n")
    everyone = list(dict.fromkeys(arguments.contenders or contenders.usual(bf16)))
    counts = {"ours-1": 1, "ours-n": plan.processes}
    steps = functools.partial(measure.interleaved, plan=plan)
    parts: dict[str, Callable[[], Any]] = {
        "steps": lambda: steps(five, everyone),
        "limit": lambda: limit.measure(five, bf16).items(),
        "first-call": lambda: first_call.measure(five, two, plan),
        "call-cost": lambda: ((n, call_cost.measure(c)) for n, c in counts.items() if n in two),
        "kinds": lambda: steps(more_workloads.KINDS, one),
        "large": lambda: steps(more_workloads.LARGE, two),
        "tiny": lambda: steps(more_workloads.TINY, ["plain", "ours-1"]),
        "exchange": lambda: exchange.measure().items(),
        "accuracy": lambda: accuracy.measure(one, plan),
    }
    yield from parts[part]()


def main(words: Sequence[str] | None = None) -> None:
    arguments = _arguments(words)
    cores = len(cpus.assign(1, None)[0])
    plan = Plan(arguments.rounds, arguments.steps, arguments.warm_up, arguments.processes, cores)
    record: dict[str, Any] = {
        "cpu": cpus.name(),
        "torch": torch.__version__,
        "plan": {name: value for name, value in vars(plan).items() if name != "ipex_python"},
        "notes": notes(arguments.contenders, cpus.has_native(torch.bfloat16)),
    }
    for part in arguments.parts:
        for key, figures in _part(part, arguments, plan):
            record.setdefault(part, {})[key] = figures
            arguments.json.write_text(json.dumps(record, indent=2) + "\n")  # a run may be cut short
    if arguments.chart:
        chart.draw(record, arguments.chart)
    print(f"{summary.text(record)}\n\nThe same as JSON, with every step's time: {arguments.json}")


if __name__ == "__main__":
    main()
