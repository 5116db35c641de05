"""Times nano_accel beside plain PyTorch and its peers. docs/performance.md has the method.

Each contender has its own processes and all the cores, and the contenders take turns. After a
first call, each round is a call that trains a whole epoch. A figure is the mean step of those.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    accuracy,
    call_cost,
    chart,
    contenders,
    exchange,
    limit,
    measure,
    suite,
    summary,
    team,
)
from benchmarks.contenders import CONTENDERS
from benchmarks.team import Plan
from nano_accel.system import cpus

_PARTS = ("steps", "limit", "call-cost", "exchange", "accuracy")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, usual = parser.add_argument, "default: %(default)s"
    names: Any = {"nargs": "+", "metavar": "NAME", "help": f"of %(choices)s; {usual}"}
    add("--parts", choices=(*_PARTS, "all"), default=["steps"], **names)
    add("--workloads", choices=(*suite.GROUPS, *suite.NAMES), default=["fourteen"], **names)
    add("--contenders", choices=("all", *CONTENDERS), default=["plain", "tuned", "ours-1"], **names)
    add("--rounds", type=count, default=2, help=f"timed epochs; {usual}")
    add("--steps", type=count, default=4, help=f"in an epoch of a large workload; {usual}")
    add("--processes", type=count, default=2, help=f"of ddp and each -n; {usual}")
    add("--time-limit", type=count, default=300, help=f"seconds for one call; {usual}")
    add("--keep-tuning", action="store_true", help="use your tuning cache, not an empty one")
    add("--json", type=Path, default=Path("benchmark.json"), help=usual)
    add("--show", type=Path, metavar="JSON", help="run nothing, and show the results in this file")
    add("--chart", type=Path, help="a picture of the steps, against the contender `plain`")
    arguments = parser.parse_args(words)
    for flag, path in (("--json", arguments.json), ("--chart", arguments.chart)):
        if path and not path.parent.is_dir():
            parser.error(f"{flag}: there is no folder {path.parent}")
    if arguments.show and not arguments.show.is_file():
        parser.error(f"--show: there is no file {arguments.show}")
    asked = arguments.parts
    arguments.parts = [part for part in _PARTS if part in asked or "all" in asked]
    has_base = "steps" in arguments.parts and {"plain", "all"} & {*arguments.contenders}
    if arguments.chart and not has_base:
        parser.error("--chart: it needs the part `steps` and the contender `plain`")
    return arguments


def _expanded(names: Sequence[str], groups: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(each for name in names for each in groups.get(name, [name])))


def notes(asked: Sequence[str], native_bf16: bool) -> list[str]:
    """What the output must say about the choice of contenders."""
    if native_bf16:
        return []
    if any(name.endswith("-bf16") for name in asked):
        return ["This CPU has no native bf16, so bf16 is emulated."]
    left_out = (
        "This CPU has no native bf16, so the bf16 contenders are left out. "
        "Name them in --contenders to run them emulated."
    )
    return [left_out] if "all" in asked else []


def _run(arguments: argparse.Namespace) -> None:
    bf16, cores = cpus.has_native(torch.bfloat16), len(cpus.assign(1, None)[0])
    sizes = arguments.rounds, arguments.steps, arguments.processes, cores
    plan = Plan(*sizes, arguments.time_limit, empty_cache=not arguments.keep_tuning)
    workloads = _expanded(arguments.workloads, suite.GROUPS)
    names = _expanded(arguments.contenders, {"all": contenders.usual(bf16)})
    counts = {"ours-1": 1, "ours-n": plan.processes}
    # Each gives its figures a piece at a time.
    parts: dict[str, Callable[[], Iterable[tuple[Any, Any]]]] = {
        "steps": lambda: measure.interleaved(workloads, names, plan),
        "limit": lambda: limit.measure(workloads, bf16).items(),
        "call-cost": lambda: ((name, call_cost.measure(n)) for name, n in counts.items()),
        "exchange": lambda: exchange.measure().items(),
        "accuracy": lambda: accuracy.measure(names, plan),
    }
    record: dict[str, Any] = {
        "cpu": cpus.name(),
        "torch": torch.__version__,
        "plan": {name: value for name, value in vars(plan).items() if name != "ipex_python"},
        "peers_allocator": team.tuned_allocator(),
        "notes": notes(arguments.contenders, bf16),
    }
    for part in arguments.parts:
        for key, figures in parts[part]():
            record.setdefault(part, {})[key] = figures
            arguments.json.write_text(json.dumps(record, indent=1) + "\n")  # a run may be cut short


def main(words: Sequence[str] | None = None) -> None:
    arguments = _arguments(words)
    if not arguments.show:
        _run(arguments)
    path = arguments.show or arguments.json
    record = json.loads(path.read_text())
    print(f"{summary.text(record)}\n\nThe same as JSON, with every epoch's time: {path}")
    if arguments.chart:
        if "steps" not in record:
            raise SystemExit(f"--chart: {path} has no part `steps`")
        chart.draw(record, arguments.chart)


if __name__ == "__main__":
    main()
