"""A first call in a new process, start-up included: its time, its tuning and its memory."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Sequence
from typing import Any

from benchmarks.contenders import CONTENDERS, is_ours
from benchmarks.measure import Row, Rows, say, step_times
from benchmarks.team import Gap, Plan, Team

UNTUNED = " (untuned)"
_STEPS = 10


def measure(workloads: Sequence[str], names: Sequence[str], plan: Plan) -> Rows:
    """Ours with one process, or "auto", runs twice: with an empty tuning cache, then with it."""
    for workload in workloads:
        row: Row = {}
        with tempfile.TemporaryDirectory() as caches:
            for name in names:
                say(f"{workload}: a first call of {name}")
                twice = is_ours(name) and not CONTENDERS[name].several
                environment = {"XDG_CACHE_HOME": f"{caches}/{name}"} if twice else {}
                for label in (name + UNTUNED, name) if twice else (name,):
                    try:
                        with Team(name, plan, **environment) as team:
                            row[label] = _call(team, workload, plan)
                    except Gap as gap:
                        row[label] = {"gap": str(gap)}
        yield workload, row


def _call(team: Team, workload: str, plan: Plan) -> dict[str, Any]:
    built = team.ask("build", workload=workload, steps=_STEPS)
    answer = team.ask("train")
    if CONTENDERS[team.name].several:  # watching takes CPU time, so it has a call of its own
        team.ask("train", watch_memory=True)
    return {
        "seconds": built["seconds"] + answer["seconds"],
        "ms": statistics.median(step_times(answer, plan.warm_up)),
        "peak_mb": max(answer["peak"], team.peak) / 2**20,
    }
