"""One process of a contender. It answers each line of input, a request in JSON, with one line.

It imports once, and forks for each job. So none inherits another's memory or caches.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, TextIO

import torch
from torch._dynamo.utils import counters  # a first optimizer would import Dynamo in a timed call

from benchmarks.contenders.catalog import CONTENDERS
from benchmarks.contenders.peers import Place
from benchmarks.jobs import library, loops
from benchmarks.jobs.groups import LIBRARY, WORKLOADS
from benchmarks.timing import memory


class Server:
    def __init__(self, name: str, rank: int, processes: int) -> None:
        self._contender, self._rank, self._processes = CONTENDERS[name], rank, processes

    def build(self, job: str, steps: int, folder: str, cache: str | None) -> dict[str, Any]:
        """`folder` is new, and the ranks share it. Other contenders may be building meanwhile."""
        if cache:
            os.environ["XDG_CACHE_HOME"] = cache
        self._place = Place(self._contender.bf16, self._processes, self._rank, folder)
        self._job = library.load(job) if job in LIBRARY else loops.build(job, steps)
        return {}

    def prepare(self) -> dict[str, Any]:
        """Sets the contender up. That may time its choices, so the others are idle."""
        contender, job, steps = self._contender, self._job, 1
        if isinstance(job, loops.Loop):
            self._call, steps = contender.prepare(self._place, job), len(job.loader)
        elif contender.decorate:
            train = contender.decorate(self._place, job)
            self._call = lambda: {"losses": train()}
        else:
            raise ValueError("it needs a change to the loop, which is the library's")
        gc.collect()
        memory.forget_peak()
        return {"torch": torch.__version__, "steps": steps}

    def train(self, seed: int) -> dict[str, Any]:
        torch.manual_seed(seed)  # every contender and rank gets the same batches
        graphs = counters["stats"]["unique_graphs"]
        with warnings.catch_warnings(record=True) as caught:
            started = time.perf_counter()
            losses = self._call()["losses"]
            seconds = time.perf_counter() - started
        ours = (each for each in caught if each.category.__module__.startswith("nano_accel"))
        return {
            "losses": losses,
            "seconds": seconds,
            "peak": memory.own_peak(),
            "has_compiled": counters["stats"]["unique_graphs"] > graphs,
            "warnings": [str(each.message) for each in ours],
        }

    def profile(self, seed: int) -> dict[str, Any]:
        from benchmarks.profile import breakdown  # it imports nano_accel

        torch.manual_seed(seed)
        return vars(breakdown.measure(self._call))

    def count_arithmetic(self, seed: int, low_precision: bool) -> dict[str, Any]:
        from benchmarks.profile import arithmetic  # it imports nano_accel

        torch.manual_seed(seed)
        peak = arithmetic.peak_flops(torch.bfloat16 if low_precision else torch.float32)
        return {"flops": arithmetic.flops_of(self._call), "peak": peak}


def _serve(server: Server, answers: TextIO) -> bool:
    """Answers for one job. False once there are no more requests."""
    for line in sys.stdin:
        request, arguments = json.loads(line)
        if request == "end":
            return True
        try:
            answer = getattr(server, request)(**arguments)
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
        print(json.dumps(answer), file=answers, flush=True)
    return False


def main(name: str, rank: int, processes: int, threads: int, jobs: Sequence[str]) -> None:
    # Whatever a contender prints goes to stderr, and stays out of the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with contextlib.suppress(Exception):  # a request meets it again, and reports it
        for job in jobs:
            if job in LIBRARY:
                library.load(job)
            elif job in WORKLOADS:
                importlib.import_module("benchmarks.jobs.workloads")
        if load := CONTENDERS[name].load:
            load()
    # Nothing is computed before this: OpenMP's threads don't survive a fork.
    while child := os.fork():
        if os.waitpid(child, 0)[1]:
            return
        # Only now is "end" answered, so the fork's exit takes no time from another's turn.
        print("{}", file=answers, flush=True)
    torch.set_num_threads(threads)
    goes_on = _serve(Server(name, rank, processes), answers)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    gc.freeze()  # collecting the libraries' objects at the exit would take a second
    sys.exit(0 if goes_on else 1)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
