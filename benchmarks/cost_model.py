"""A model of a step on 16 to 128 cores, made from what can be measured on a few."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks import workloads
from benchmarks.markdown import table
from benchmarks.measure import Field, Rows, say, step_times, teams
from benchmarks.team import Plan, Team

CORES = (16, 32, 64, 128)
# Each line of the table: whose step is timed, and whose exchange is added to it.
_LINES = {"ours": ("ours-1", "ours"), "ddp": ("plain", "gloo")}

_LABEL = "**A model, not a measurement.** docs/performance.md says what it leaves out."


def _workers(workload: str, cores: int) -> int:
    return min(cores, workloads.BATCH[workload])


def _rows(workload: str, cores: int) -> int:
    return math.ceil(workloads.BATCH[workload] / cores)


def measure(names: Sequence[str], plan: Plan) -> Rows:
    """One core's step on the rows that a worker would have, and the bytes that it exchanges."""

    def train(team: Team) -> None:
        ms = statistics.median(step_times(team.ask("train"), plan.warm_up))
        field.row[team.name].setdefault("ms_by_rows", {})[str(rows)] = ms
        field.row[team.name]["bytes"] = size

    timed = [name for name, _ in _LINES.values()]
    with teams(timed, dataclasses.replace(plan, cores=1)) as everyone:
        for workload in names:
            say(f"{workload}: one worker's share")
            field = Field(everyone)
            size = sum(p.nbytes for p in workloads.build(workload, 1)[0].parameters())
            steps = plan.warm_up + math.ceil(plan.steps / 2)
            for rows in {_rows(workload, cores) for cores in CORES}:
                field.build(plan.cores, workload=workload, steps=steps, rows=rows)
                field.take_turns(0, train)
            yield workload, field.row


def exchange_ms(measured: Mapping[int, float], size: int) -> float:
    """Between two measured sizes a straight line, and past the last one its bandwidth."""
    below = max((known for known in measured if known <= size), default=None)
    above = min((known for known in measured if known > size), default=None)
    if below is None:
        return measured[min(measured)]
    if above is None:
        return measured[below] * size / below
    return measured[below] + (measured[above] - measured[below]) * (size - below) / (above - below)


def step_ms(compute: float, exchange: float, workers: int) -> float:
    return compute + 2 * (workers - 1) / workers * exchange


def text(shares: Mapping[str, Any], exchange: Mapping[str, Any]) -> str:
    lines = []
    for workload, row in shares.items():
        for label, (name, way) in _LINES.items():
            if "ms_by_rows" not in row[name]:
                continue
            measured = {int(size): times[way] for size, times in exchange.items()}
            between = exchange_ms(measured, row[name]["bytes"])
            computes = [row[name]["ms_by_rows"][str(_rows(workload, n))] for n in CORES]
            cells = [
                f"{step_ms(compute, between, _workers(workload, cores)):.1f}"
                for compute, cores in zip(computes, CORES, strict=True)
            ]
            lines.append([f"{workload}, {label}", *cells, f"{computes[0]:.1f}", f"{between:.1f}"])
    head = ["modelled ms a step", *(f"{n} cores" for n in CORES), "compute at 16", "exchange"]
    return f"{_LABEL}\n\n{table(head, lines)}"
