"""Times the reference workloads in plain PyTorch, in DDP and with nano_accel.

Each contender has its own processes and all the cores, and the contenders take turns. A figure is
the median over the rounds of each round's median step, and its spread is the range of the rounds.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import call_cost, summary, workloads
from benchmarks.contenders import CONTENDERS
from benchmarks.measure import Plan, measure
from nano_accel import cpus


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all that suit this CPU")
    add("--rounds", type=_count, default=3, help="default: %(default)s")
    add("--steps", type=_count, default=12, help="timed steps in a round; default: %(default)s")
    add("--warm-up", type=_count, default=4, help="steps before those; default: %(default)s")
    add("--processes", type=_count, default=2, help="of ddp and ours-n; default: %(default)s")
    add("--no-call-cost", action="store_true", help="don't time repeated calls of a small function")
    add("--json", type=Path, default=Path("benchmark.json"), help="default: %(default)s")
    arguments = parser.parse_args(words)
    if not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if arguments.processes > min(workloads.BATCH[name] for name in arguments.workloads):
        parser.error("--processes: a batch has fewer rows than that")
    return arguments


def choose(asked: Sequence[str] | None, native_bf16: bool) -> tuple[list[str], list[str]]:
    """The contenders to run, and what the output must say about the choice."""
    suited = [name for name, each in CONTENDERS.items() if native_bf16 or not each.bf16]
    names = list(dict.fromkeys(asked or suited))
    if not native_bf16 and not asked:
        return names, [
            "This CPU has no native bf16, so the bf16 contenders are left out. "
            "Name them in --contenders to run them emulated."
        ]
    emulated = not set(names) <= set(suited)
    return names, ["This CPU has no native bf16, so bf16 is emulated."] if emulated else []


def main(words: Sequence[str] | None = None) -> None:
    arguments = _arguments(words)
    names, notes = choose(arguments.contenders, cpus.has_native(torch.bfloat16))
    cores = len(cpus.assign(1, None)[0])
    plan = Plan(arguments.rounds, arguments.steps, arguments.warm_up, arguments.processes, cores)
    results = {}
    for workload in dict.fromkeys(arguments.workloads):
        results[workload] = measure(workload, names, plan)
    counts = {} if arguments.no_call_cost else {"ours-1": 1, "ours-n": plan.processes}
    record = {
        "cpu": cpus.name(),
        "torch": torch.__version__,
        "plan": vars(plan),
        "notes": notes,
        "results": summary.figures(results),
        "ratios": summary.ratios(results),
        "call_cost": {name: call_cost.measure(n) for name, n in counts.items() if name in names},
    }
    arguments.json.write_text(json.dumps(record, indent=2) + "\n")
    print(f"{summary.text(record)}\n\nThe same as JSON, with every step's time: {arguments.json}")


if __name__ == "__main__":
    main()
