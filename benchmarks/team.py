"""The processes of one contender. They last for a whole part, and sleep between their turns."""

from __future__ import annotations

import contextlib
import ctypes.util
import dataclasses
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import memory
from benchmarks.contenders import CONTENDERS
from benchmarks.peers import Place

ROOT = Path(__file__).resolve().parent.parent
_POLL_SECONDS = 0.03
_LOCAL_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclasses.dataclass(frozen=True)
class Plan:
    rounds: int
    steps: int
    warm_up: int
    processes: int
    cores: int
    ipex_python: str = str(ROOT / ".venv-ipex/bin/python")
    patience: float = 600  # seconds for one answer


class Gap(Exception):
    """A contender is missing or has failed. The others go on, and the output says so."""


def ipex_allocator() -> str | None:
    """The allocator that Intel's launcher, `ipexrun`, would preload."""
    found = map(ctypes.util.find_library, ("tcmalloc", "tcmalloc_minimal", "jemalloc"))
    return next(filter(None, found), None)


class Team(contextlib.AbstractContextManager["Team"]):
    """It starts at the first request, and again at the next one after a `Gap`."""

    def __init__(self, name: str, plan: Plan, **environment: str) -> None:
        self.name, self._plan, self._environment = name, plan, environment
        self._members: list[subprocess.Popen[bytes]] = []
        self._folder = contextlib.ExitStack()
        self.peak = 0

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
                member.kill()
            self.close()
            if isinstance(error, BrokenPipeError):
                raise Gap("it stopped early") from error
            raise

    def close(self) -> None:
        for member in self._members:
            assert member.stdin is not None
            member.stdin.close()
        while self._members:
            with self._members.pop() as member:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    member.wait(self._plan.patience)
                member.kill()
        self._folder.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        contender, plan = CONTENDERS[self.name], self._plan
        python = plan.ipex_python if contender.needs_ipex else sys.executable
        if not os.path.exists(python):
            raise Gap("there is no IPEX environment; `make install-ipex` builds it")
        processes = plan.processes if contender.several else 1
        ranks = processes if contender.launched else 1
        threads = str(max(plan.cores // ranks, 1))
        environment = os.environ | _LOCAL_ONLY | self._environment
        if contender.needs_ipex and (allocator := ipex_allocator()):
            environment["LD_PRELOAD"] = allocator
        folder = self._folder.enter_context(tempfile.TemporaryDirectory())
        for rank in range(ranks):
            if ranks > 1:  # as torchrun would. Nobody listens on the port: see `peers._join`
                environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
                environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
                environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
                environment["OMP_NUM_THREADS"] = threads
            place = json.dumps(vars(Place(contender.bf16, processes, rank, folder)))
            command = [python, "-m", "benchmarks.serve", self.name, threads, place]
            pipe = subprocess.PIPE
            self._members.append(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT, env=environment)
            )

    def _answers(self, watch_memory: bool) -> dict[Any, Any]:
        answers: dict[Any, Any] = {}
        deadline = time.monotonic() + self._plan.patience
        while waiting := [m.stdout for m in self._members if m.stdout and m.stdout not in answers]:
            if (left := deadline - time.monotonic()) <= 0:
                raise Gap(f"it gave no answer in {self._plan.patience:g} s")
            if watch_memory:
                self.peak = max(self.peak, memory.held_by(m.pid for m in self._members))
            for pipe in select.select(waiting, [], [], _POLL_SECONDS if watch_memory else left)[0]:
                if not (line := pipe.readline()):
                    raise Gap("it stopped early")
                answers[pipe] = json.loads(line)
                if "error" in answers[pipe]:
                    raise Gap(answers[pipe]["error"])
        return answers
