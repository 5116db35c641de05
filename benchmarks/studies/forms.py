"""One loop in each way of accelerating it, and what a tiny model call costs.

python -m benchmarks.studies.forms
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import ROOT
from benchmarks.jobs import simple
from benchmarks.reports.markdown import table
from nano_accel import accelerate
from nano_accel.system import cpus

_STEPS, _ROUNDS = 60, 3
_FORMS = "plain", "passed in", "built inside", "with", "command"


def _built_inside() -> Any:
    return simple.train(*simple.build("cnn", _STEPS))


def _step_seconds(form: str) -> float:
    if form == "passed in":
        result = accelerate(simple.train)(*simple.build("cnn", _STEPS))
    elif form == "with":
        with accelerate():
            result = _built_inside()
    else:
        result = accelerate(_built_inside)() if form == "built inside" else _built_inside()
    clock = result["clock"]
    return statistics.median(b - a for a, b in zip(clock, clock[1:], strict=False))


def _in_a_new_process(form: str) -> float:
    launcher = ["-m", "nano_accel", "run"] * (form == "command")
    command = [sys.executable, *launcher, "-m", "benchmarks.studies.forms", form]
    return float(subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout)


def _act(policy: nn.Module, observation: torch.Tensor) -> None:
    with torch.no_grad():
        for _ in range(3000):
            policy(observation).argmax().item()


def _seconds(function: Callable[..., None], *args: Any) -> float:
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def tiny_calls() -> float:
    """3,000 one-row calls of a policy: our time over plain's."""
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    args, fast = (nn.Sequential(*layers), torch.ones(1, 4)), accelerate(_act)
    return statistics.median(_seconds(fast, *args) / _seconds(_act, *args) for _ in range(21))


def main() -> None:
    rounds = [{form: _in_a_new_process(form) for form in _FORMS} for _ in range(_ROUNDS)]
    best = {form: min(each[form] for each in rounds) for form in _FORMS}
    rows = [[form, f"{s * 1e3:.1f}", f"{best['plain'] / s:.2f}"] for form, s in best.items()]
    print(f"{cpus.name()}, torch {torch.__version__}\n")
    print(table(["cnn", "ms a step", "times plain"], rows))
    print(f"\n3,000 one-row calls take {tiny_calls():.2f} times plain's time.")


if __name__ == "__main__":
    print(_step_seconds(sys.argv[1])) if sys.argv[1:] else main()
