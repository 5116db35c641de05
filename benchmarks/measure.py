"""Times the contenders on one workload, taking turns so that a noisy moment hits them alike."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import memory
from benchmarks.contenders import CONTENDERS, Place

ROOT = Path(__file__).resolve().parent.parent
_TRIAL_STEPS = 4
_POLL_SECONDS = 0.03
# Lets the last contender's threads stop spinning.
_PAUSE_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Plan:
    rounds: int
    steps: int
    warm_up: int
    processes: int
    cores: int


@dataclasses.dataclass
class Result:
    """One contender on one workload. `step_ms` holds each round's steps after the warm-up."""

    startup_s: float
    peak_mb: float
    step_ms: list[list[float]] = dataclasses.field(default_factory=list)
    last_loss: float = float("nan")

    @property
    def ms(self) -> float:
        return statistics.median(map(statistics.median, self.step_ms))

    @property
    def mean_ms(self) -> float:
        return statistics.fmean(itertools.chain(*self.step_ms))

    @property
    def spread(self) -> float:
        """From the quickest round to the slowest, as a share of the median."""
        rounds = [statistics.median(steps) for steps in self.step_ms]
        return (max(rounds) - min(rounds)) / self.ms


class _Team:
    """The processes of one contender. They sleep between their turns."""

    def __init__(self, name: str, members: Sequence[subprocess.Popen[bytes]]) -> None:
        self._name, self._members = name, members
        self.peak = 0

    def train(self, steps: int, *, watch_memory: bool = False) -> dict[str, Any]:
        self._ask(str(steps), watch_memory=False)
        return self._ask("train", watch_memory=watch_memory)

    def _ask(self, request: str, *, watch_memory: bool) -> Any:
        """The first rank's answer, once every rank has given one."""
        answers: dict[Any, Any] = {}
        for member in self._members:
            assert member.stdin is not None
            member.stdin.write(f"{request}\n".encode())
            member.stdin.flush()
        while waiting := [m.stdout for m in self._members if m.stdout and m.stdout not in answers]:
            if watch_memory:
                self.peak = max(self.peak, memory.held_by(m.pid for m in self._members))
            for pipe in select.select(waiting, [], [], _POLL_SECONDS if watch_memory else None)[0]:
                if not (line := pipe.readline()):
                    raise RuntimeError(f"{self._name} stopped early. Its error is printed above.")
                answers[pipe] = json.loads(line)
        return answers[self._members[0].stdout]


@contextlib.contextmanager
def _team(name: str, workload: str, plan: Plan) -> Iterator[_Team]:
    contender = CONTENDERS[name]
    processes = plan.processes if contender.several else 1
    ranks = processes if contender.launched else 1
    threads = max(plan.cores // ranks, 1)
    members = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                place = json.dumps(vars(Place(contender.bf16, processes, rank, folder)))
                command = [sys.executable, "-m", "benchmarks.serve", name, workload, str(threads)]
                pipe = subprocess.PIPE
                members.append(
                    subprocess.Popen([*command, place], stdin=pipe, stdout=pipe, cwd=ROOT)
                )
            yield _Team(name, members)
        except BaseException:
            for member in members:  # one may be waiting for a rank that has died
                member.kill()
            raise
        finally:
            for member in members:
                assert member.stdin is not None
                with contextlib.suppress(BrokenPipeError):
                    member.stdin.close()
            for member in members:
                assert member.stdout is not None
                member.wait()
                member.stdout.close()


def measure(workload: str, names: Sequence[str], plan: Plan) -> dict[str, Result]:
    teams, results = {}, {}
    with contextlib.ExitStack() as stack:
        for name in names:
            print(f"{workload}: starting {name}", file=sys.stderr)
            # Watching memory takes CPU time, so it has a short round of its own.
            started = time.perf_counter()
            team = teams[name] = stack.enter_context(_team(name, workload, plan))
            first = team.train(1)
            team.train(_TRIAL_STEPS, watch_memory=True)
            # This clock is the same in every process of a machine.
            results[name] = Result(first["clock"][0] - started, team.peak / 2**20)
        for turn in range(plan.rounds):
            print(f"{workload}: round {turn + 1} of {plan.rounds}", file=sys.stderr)
            shift = turn % len(names)
            for name in (*names[shift:], *names[:shift]):
                time.sleep(_PAUSE_SECONDS)
                answer = teams[name].train(plan.warm_up + plan.steps)
                ends = answer["clock"][plan.warm_up - 1 :]
                results[name].step_ms.append([(b - a) * 1e3 for a, b in itertools.pairwise(ends)])
                results[name].last_loss = answer["losses"][-1]
    return results
