"""The processes of one contender. They last for a whole part, and sleep between their turns."""

from __future__ import annotations

import contextlib
import ctypes.util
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

from benchmarks import memory
from benchmarks.contenders import CONTENDERS, is_ours

ROOT = Path(__file__).resolve().parent.parent
_POLL_SECONDS = 0.03
_LOCAL_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclasses.dataclass(frozen=True)
class Plan:
    rounds: int
    steps: int
    processes: int
    cores: int
    time_limit: float = 300  # seconds for one answer
    empty_cache: bool = True  # whether ours starts each workload with no tuning choices
    ipex_python: str = str(ROOT / ".venv-ipex/bin/python")


class Gap(Exception):
    """A contender is missing or has failed. The others go on, and the output says so."""


def tuned_allocator() -> dict[str, str]:
    """A peer's environment: tcmalloc, as Intel's launcher has it, or glibc keeping freed memory."""
    for name in ("tcmalloc", "tcmalloc_minimal"):
        if library := ctypes.util.find_library(name):
            return {"LD_PRELOAD": library}
    return {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class Team(contextlib.AbstractContextManager["Team"]):
    """It starts at the first request, and again at the next one after a `Gap`."""

    def __init__(self, name: str, plan: Plan, imports: Sequence[str] = ()) -> None:
        self.name, self._plan, self._imports = name, plan, imports
        self._members: list[subprocess.Popen[bytes]] = []
        self._folders = contextlib.ExitStack()
        self.peak = 0

    def build(self, workload: str, steps: int) -> dict[str, Any]:
        if self._members:
            self.ask("end")
        self.peak = 0
        return self.ask(
            "build",
            workload=workload,
            steps=steps,
            folder=self._folders.enter_context(tempfile.TemporaryDirectory()),
            empty_cache=self._plan.empty_cache and is_ours(self.name),
        )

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
                raise Gap("it stopped early") from error
            raise

    def close(self) -> None:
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

    def _start(self) -> None:
        contender, plan = CONTENDERS[self.name], self._plan
        python = plan.ipex_python if contender.needs_ipex else sys.executable
        if not os.path.exists(python):
            raise Gap("there is no IPEX environment; `make install-ipex` builds it")
        processes = plan.processes if contender.several else 1
        ranks = processes if contender.launched else 1
        threads = max(plan.cores // ranks, 1)
        environment = os.environ | _LOCAL_ONLY
        if contender.tuned_allocator:
            environment |= tuned_allocator()
        for rank in range(ranks):
            if ranks > 1:  # as torchrun would. Nobody listens on the port: see `peers._join`
                environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
                environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
                environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
                environment["OMP_NUM_THREADS"] = str(threads)
            arguments = json.dumps([self.name, rank, processes, threads, self._imports])
            member = subprocess.Popen(
                [python, "-m", "benchmarks.serve", arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=ROOT,
                env=environment,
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
                    raise Gap("it stopped early")
                answers[pipe] = json.loads(line)
                if "error" in answers[pipe]:
                    raise Gap(answers[pipe]["error"])
        return answers


def _kill(member: subprocess.Popen[bytes]) -> None:
    """With its fork, and any compiler that it runs."""
    if member.returncode is None:  # or its id may be another's by now
        os.killpg(member.pid, signal.SIGKILL)
