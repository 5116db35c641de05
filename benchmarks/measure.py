"""Times steps. The contenders take turns, so that a noisy moment hits them alike."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import more_workloads
from benchmarks.team import Gap, Plan, Team

# The figures of each contender on one workload. One that has none has {"gap": why}.
Row = dict[str, dict[str, Any]]
Rows = Iterator[tuple[str, Row]]

# Lets the last contender's threads stop spinning.
_PAUSE_SECONDS = 0.05


def say(progress: str) -> None:
    print(time.strftime("%X"), progress, file=sys.stderr)


def step_times(answer: dict[str, Any], warm_up: int) -> list[float]:
    """In ms, for the steps of an epoch that follow the warm-up."""
    if not all(map(math.isfinite, answer["losses"])):
        raise Gap("its loss is not finite")
    return [(b - a) * 1e3 for a, b in itertools.pairwise(answer["clock"][warm_up - 1 :])]


def figures(step_ms: Sequence[Sequence[float]]) -> dict[str, Any]:
    """The median of the rounds' medians, and their range as a share of it."""
    rounds = [statistics.median(steps) for steps in step_ms]
    ms = statistics.median(rounds)
    mean = statistics.fmean(itertools.chain(*step_ms))
    return {"ms": ms, "mean_ms": mean, "spread": (max(rounds) - min(rounds)) / ms}


class Field:
    """The contenders on one workload. One that fails drops out, and `row` says why."""

    def __init__(self, teams: Sequence[Team]) -> None:
        self.row: Row = {team.name: {} for team in teams}
        self.teams = list(teams)

    def build(self, at_once: int, **arguments: Any) -> None:
        def build(team: Team) -> None:
            answer = team.ask("build", **arguments)
            self.row[team.name]["torch"] = answer["torch"]
            if "-local" in team.name and not answer["has_batchnorm"]:  # it would be a repeat
                self.teams.remove(team)
                del self.row[team.name]

        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(functools.partial(self._attempt, build), list(self.teams)))

    def take_turns(self, turn: int, action: Callable[[Team], None]) -> None:
        shift = turn % max(len(self.teams), 1)
        for team in (*self.teams[shift:], *self.teams[:shift]):
            time.sleep(_PAUSE_SECONDS)
            self._attempt(action, team)

    def _attempt(self, action: Callable[[Team], None], team: Team) -> None:
        try:
            action(team)
        except Gap as gap:
            self.teams.remove(team)
            self.row[team.name] = {"gap": str(gap)}


@contextlib.contextmanager
def teams(names: Sequence[str], plan: Plan) -> Iterator[list[Team]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Team(name, plan)) for name in names]


def interleaved(workloads: Sequence[str], names: Sequence[str], plan: Plan) -> Rows:
    with teams(names, plan) as everyone:
        for workload in workloads:
            yield workload, _row(workload, Field(everyone), plan)


def _row(workload: str, field: Field, plan: Plan) -> Row:
    def train(team: Team) -> None:
        answer, own = team.ask("train"), field.row[team.name]
        own.setdefault("step_ms", []).append(step_times(answer, plan.warm_up))
        own |= figures(own["step_ms"]) | {"loss": statistics.fmean(answer["losses"])}

    say(f"{workload}: setting up")
    steps = plan.warm_up + more_workloads.timed_steps(workload, plan.steps)
    field.build(plan.cores, workload=workload, steps=steps)
    for turn in range(plan.rounds):
        say(f"{workload}: round {turn + 1} of {plan.rounds}")
        field.take_turns(turn, train)
    return field.row
