"""Times whole calls. The contenders take turns, so that a noisy moment hits them alike."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.contenders.catalog import CONTENDERS, MUST_FOLLOW, OURS
from benchmarks.jobs.groups import GROUPS, LIBRARY
from benchmarks.timing.result import COLD, Result, Row, difference
from benchmarks.timing.team import Gap, Plan, Team

# Lets the last contender's threads stop spinning.
_PAUSE_SECONDS = 0.05
# What one process may hold of a job.
_BYTES = dict.fromkeys(GROUPS["text"], 3e9) | dict.fromkeys(GROUPS["vision"], 1.5e9)
_BYTES_OF_A_SMALL_JOB = 0.3e9
# A larger difference in the losses is more than rounding, even in bf16.
_FURTHEST = 0.05


def say(progress: str) -> None:
    print(time.strftime("%X"), progress, file=sys.stderr)


class Field:
    """The contenders on one job. One that fails drops out, and its result says why."""

    def __init__(self, job: str, plan: Plan) -> None:
        self._job, self._plan = job, plan
        self._row: Row = {}
        self._losses: dict[str, list[float]] = {}  # of each one's first call

    def time_epochs(self, teams: Sequence[Team]) -> None:
        """After a first call, each round is a call that trains an epoch."""
        self._build(teams)
        self._take_turns(teams, 0, self._first_call)
        for turn in range(1, self._plan.rounds + 1):
            self._take_turns(teams, turn, functools.partial(self._epoch, seed=turn + 1))
        for team in teams:
            self._attempt(Team.end, team)

    def time_whole_runs(self, teams: Sequence[Team]) -> None:
        """Each run is the first call in a process that has only made its imports."""
        self._build(teams)
        for turn in range(self._plan.rounds):
            self._take_turns(teams, turn, self._whole_run)

    def row(self) -> Row:
        """Losses are compared with plain's, or with the tuned peer's where plain did not run."""
        for name in astray(self._losses):
            self._row[name] = Result(gap=f"its losses leave those of {MUST_FOLLOW[name]}")
        expected = self._losses.get("plain") or self._losses.get("tuned")
        for name, result in self._row.items():
            if expected and not result.gap:
                result.difference = difference(self._losses[name], expected)
        return self._row

    def _build(self, teams: Sequence[Team]) -> None:
        self._row |= {team.name: Result() for team in teams}
        build = functools.partial(self._attempt, lambda team: team.build(self._job))
        with ThreadPoolExecutor(self._plan.cores) as pool:
            list(pool.map(build, teams))

    def _first_call(self, team: Team) -> None:
        result = self._row[team.name] = Result(**team.ask("prepare"))
        # Watching takes CPU time, so no timed call has it.
        answer = self._train(team, team.name, seed=1, watch_memory=CONTENDERS[team.name].several)
        result.first_seconds = answer["seconds"]

    def _epoch(self, team: Team, seed: int) -> None:
        answer = self._train(team, team.name, seed)
        if answer["has_compiled"]:  # a long training would soon have paid for that
            answer = self._train(team, team.name, seed)
        self._row[team.name].seconds.append(answer["seconds"])

    def _whole_run(self, team: Team) -> None:
        for name in [team.name + COLD, team.name] if team.name in OURS else [team.name]:
            team.build(self._job, keep_cache=name == team.name)
            result = self._row.setdefault(name, Result())
            result.torch = team.ask("prepare")["torch"]
            result.seconds.append(self._train(team, name, seed=0)["seconds"])
            team.end()

    def _train(self, team: Team, name: str, seed: int, watch_memory: bool = False) -> Any:
        answer, result = team.ask("train", watch_memory=watch_memory, seed=seed), self._row[name]
        if not all(map(math.isfinite, answer["losses"])):
            raise Gap("its loss is not finite")
        self._losses.setdefault(name, answer["losses"])
        result.peak_mb = max(answer["peak"], team.peak) / 2**20
        result.warnings = sorted({*result.warnings, *answer["warnings"]})
        say(f"{self._job}, {name}: {answer['seconds']:.2f} s")
        return answer

    def _take_turns(self, teams: Sequence[Team], turn: int, action: Callable[[Team], None]) -> None:
        shift = turn % len(teams)
        for team in (*teams[shift:], *teams[:shift]):
            time.sleep(_PAUSE_SECONDS)
            self._attempt(action, team)

    def _attempt(self, action: Callable[[Team], None], team: Team) -> None:
        if self._row[team.name].gap:
            return
        try:
            action(team)
        except Gap as gap:
            say(f"{self._job}, {team.name}: {gap}")
            self._row[team.name] = Result(gap=str(gap))
            self._row.pop(team.name + COLD, None)
            team.close()


def astray(losses: Mapping[str, Sequence[float]]) -> list[str]:
    """The contenders that did not train as the one that they must follow."""
    return [
        name
        for name, leader in MUST_FOLLOW.items()
        if losses.keys() >= {name, leader} and difference(losses[name], losses[leader]) > _FURTHEST
    ]


def heats(names: Sequence[str], room: float, processes: int) -> list[list[str]]:
    """Divides the contenders, in their order, so that a heat has at most `room` processes."""
    found: list[list[str]] = []
    left = 0.0
    for name in names:
        size = processes if CONTENDERS[name].several else 1
        if size > left:
            found.append([])
            left = room
        found[-1].append(name)
        left -= size
    return found


@contextlib.contextmanager
def _teams(names: Sequence[str], plan: Plan, jobs: Sequence[str]) -> Iterator[dict[str, Team]]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Team(name, plan, jobs)) for name in names}


def measure(jobs: Sequence[str], names: Sequence[str], plan: Plan) -> Iterator[tuple[str, Row]]:
    """Gives each job's results as soon as it has them. The jobs are of one set."""
    with _teams(names, plan, jobs) as lasting:
        for job in jobs:
            field = Field(job, plan)
            if job in LIBRARY:
                # Libraries change torch as they are imported, so each job gets new processes.
                with _teams(names, plan, [job]) as own:
                    field.time_whole_runs([*own.values()])
            else:
                room = psutil.virtual_memory().available / _BYTES.get(job, _BYTES_OF_A_SMALL_JOB)
                for heat in heats(names, room, plan.processes):
                    field.time_epochs([lasting[name] for name in heat])
            yield job, field.row()
