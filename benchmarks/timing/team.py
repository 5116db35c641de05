"""The processes of one contender. They sleep between their turns."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.contenders import preloads
from benchmarks.contenders.catalog import CONTENDERS, OURS
from benchmarks.jobs.groups import LIBRARY
from benchmarks.timing import memory

_POLL_SECONDS = 0.03
_STOPPED = "it stopped early"
_LOCAL_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    cores: int
    rounds: int = 2
    steps: int = 5  # in an epoch of a large workload
    processes: int = 2
    time_limit: float = 300  # seconds for one answer
    environments: Path = ROOT  # where the `.venv-*` folders are
    log: Path = ROOT / "build" / "benchmarks.log"  # whatever the contenders print


class Gap(Exception):
    """A contender is missing or has failed. The others go on, and the output says so."""


class Team(contextlib.AbstractContextManager["Team"]):
    """It starts at the first request, and again at the next one after a `Gap`.

    It imports what `jobs` need once, and forks for each `build`.
    """

    def __init__(self, name: str, plan: Plan, jobs: Sequence[str]) -> None:
        self.name, self._plan, self._jobs = name, plan, jobs
        self._members: list[subprocess.Popen[bytes]] = []
        self._folders = contextlib.ExitStack()
        self._cache: str | None = None
        self._is_built = False
        self.peak = 0

    def build(self, job: str, keep_cache: bool = False) -> None:
        """Unless we `keep_cache` from the last build, our tuning cache is empty."""
        self.end()
        self.peak, folder = 0, self._new_folder()
        if self.name in OURS and not keep_cache:
            self._cache = folder
        self.ask("build", job=job, steps=self._plan.steps, folder=folder, cache=self._cache)
        self._is_built = True

    def end(self) -> None:
        """Frees the job's memory."""
        if self._is_built:
            self.ask("end")
        self._is_built = False

    def ask(self, request: str, *, watch_memory: bool = False, **arguments: Any) -> dict[str, Any]:
        """The first rank's answer, once every rank has given one."""
        try:
            if not self._members:
                self._start()
            for member in self._members:
                assert member.stdin is not None
                os.write(member.stdin.fileno(), f"{json.dumps([request, arguments])}\n".encode())
            return self._answers(watch_memory)[self._members[0].stdout]
        except BaseException as error:
            for member in self._members:  # one may be waiting for a rank that has died
                _kill(member)
            self.close()
            if isinstance(error, BrokenPipeError):
                raise Gap(_STOPPED) from error
            raise

    def close(self) -> None:
        self._is_built = False
        for member in self._members:
            assert member.stdin is not None
            member.stdin.close()
        while self._members:
            with self._members.pop() as member:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    member.wait(self._plan.time_limit)
                _kill(member)
        self._folders.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_folder(self) -> str:
        return self._folders.enter_context(tempfile.TemporaryDirectory())

    def _python(self, environment: str | None) -> str:
        if environment is None:
            return sys.executable
        python = self._plan.environments / f".venv-{environment}" / "bin" / "python"
        if not python.exists():
            raise Gap(f"it has no environment; `make install-{environment}` builds it")
        return str(python)

    def _start(self) -> None:
        contender, plan = CONTENDERS[self.name], self._plan
        variables = _variables()
        if contender.tuned:
            variables |= preloads.variables(Path(self._new_folder()))
        if self._jobs[0] in LIBRARY:
            command = [*_without_network(), self._python("library")]
            variables |= {"TMPDIR": self._new_folder(), "TOKENIZERS_PARALLELISM": "false"}
        else:
            command = [self._python(contender.environment)]
        processes = plan.processes if contender.several else 1
        ranks = processes if contender.launched else 1
        threads = max(plan.cores // ranks, 1)
        if ranks > 1:  # as torchrun would
            variables["OMP_NUM_THREADS"] = str(threads)
        plan.log.parent.mkdir(exist_ok=True)
        for rank in range(ranks):
            arguments = json.dumps([self.name, rank, processes, threads, self._jobs])
            with plan.log.open("a") as log:
                member = subprocess.Popen(
                    [*command, "-m", "benchmarks.timing.serve", arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=ROOT,
                    env=variables,
                    process_group=0,
                )
            self._members.append(member)

    def _answers(self, watch_memory: bool) -> dict[Any, Any]:
        answers: dict[Any, Any] = {}
        deadline = time.monotonic() + self._plan.time_limit
        while waiting := [m.stdout for m in self._members if m.stdout and m.stdout not in answers]:
            if (left := deadline - time.monotonic()) <= 0:
                raise Gap(f"it passed the time limit of {self._plan.time_limit:g} s")
            if watch_memory:
                self.peak = max(self.peak, memory.held_by(m.pid for m in self._members))
            for pipe in select.select(waiting, [], [], _POLL_SECONDS if watch_memory else left)[0]:
                if not (line := pipe.readline()):
                    raise Gap(_STOPPED)
                answers[pipe] = json.loads(line)
                if "error" in answers[pipe]:
                    raise Gap(answers[pipe]["error"])
        return answers


def _variables() -> dict[str, str]:
    variables = os.environ | _LOCAL_ONLY
    # An installed package has its bytecode, so no timed call should compile ours.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    # The pretrained models stay where they are when a job gets another cache folder.
    cache = Path(variables.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    return {"HF_HOME": str(cache / "huggingface")} | variables


def _without_network() -> list[str]:
    """The start of a command that runs in a new network namespace, with only the loopback."""
    as_root = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def _kill(member: subprocess.Popen[bytes]) -> None:
    """With its fork, and any compiler that it runs."""
    if member.returncode is None:  # or its id may be another's by now
        os.killpg(member.pid, signal.SIGKILL)
