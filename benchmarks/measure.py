"""Times whole epochs. The contenders take turns, so that a noisy moment hits them alike."""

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

from benchmarks import suite
from benchmarks.contenders import CONTENDERS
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
    _check_losses(answer)
    return [(b - a) * 1e3 for a, b in itertools.pairwise(answer["clock"][warm_up - 1 :])]


def _check_losses(answer: dict[str, Any]) -> None:
    if not all(map(math.isfinite, answer["losses"])):
        raise Gap("its loss is not finite")


def figures(first_s: float, epoch_s: Sequence[float], steps: int) -> dict[str, float]:
    """The mean step, the epochs' range as a share of their mean, and the first call's surplus."""
    mean = statistics.fmean(epoch_s)
    spread = (max(epoch_s) - min(epoch_s)) / mean
    return {"ms": mean / steps * 1e3, "spread": spread, "first_adds_s": first_s - mean}


class Field:
    """The contenders on one workload. One that fails drops out, and `row` says why."""

    def __init__(self, teams: Sequence[Team]) -> None:
        self.row: Row = {team.name: {} for team in teams}
        self.teams = list(teams)

    def build(self, at_once: int, workload: str, steps: int) -> None:
        def build(team: Team) -> None:
            answer = team.build(workload, steps)
            has_batchnorm = answer.pop("has_batchnorm")
            self.row[team.name] |= answer
            if "-local" in team.name and not has_batchnorm:  # it would be a repeat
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
def teams(names: Sequence[str], plan: Plan, imports: Sequence[str] = ()) -> Iterator[list[Team]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Team(name, plan, imports)) for name in names]


def interleaved(workloads: Sequence[str], names: Sequence[str], plan: Plan) -> Rows:
    imports = ["benchmarks.real_workloads"] if {*workloads} & {*suite.FOURTEEN} else []
    with teams(names, plan, imports) as everyone:
        for workload in workloads:
            yield workload, _row(workload, Field(everyone), plan)


def _row(workload: str, field: Field, plan: Plan) -> Row:
    def first_call(team: Team) -> None:
        # Watching takes CPU time, so no timed epoch has it.
        answer = team.ask("train", watch_memory=CONTENDERS[team.name].several)
        field.row[team.name] |= {"steps": steps, "first_s": answer["seconds"], "epoch_s": []}

    def epoch(team: Team) -> None:
        answer, own = team.ask("train"), field.row[team.name]
        _check_losses(answer)
        own["epoch_s"].append(answer["seconds"])
        own |= figures(own["first_s"], own["epoch_s"], steps)
        own["peak_mb"] = max(answer["peak"], team.peak) / 2**20
        own["loss"] = statistics.fmean(answer["losses"])

    steps = suite.steps_of(workload, plan.steps)
    say(f"{workload}: setting up, and a first call")
    field.build(plan.cores, workload, steps)
    field.take_turns(0, first_call)
    for turn in range(1, plan.rounds + 1):
        say(f"{workload}: round {turn} of {plan.rounds}")
        field.take_turns(turn, epoch)
    return field.row
