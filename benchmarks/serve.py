"""One process of a contender. It answers each line of input, a request in JSON, with one line.

It imports once, and forks for each workload. So none inherits another's memory or caches.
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
from collections.abc import Sequence
from typing import Any, TextIO

import torch

from benchmarks import memory, suite, workloads
from benchmarks.contenders import CONTENDERS
from benchmarks.peers import Place


class Server:
    def __init__(self, name: str, rank: int, processes: int) -> None:
        self._contender, self._rank, self._processes = CONTENDERS[name], rank, processes
        self._epochs = 0

    def build(self, workload: str, steps: int, folder: str, empty_cache: bool) -> dict[str, Any]:
        """Sets up a workload with `steps` batches. `folder` is new, and the ranks share it."""
        if empty_cache:
            os.environ["XDG_CACHE_HOME"] = folder
        built = suite.build(workload, steps)
        place = Place(self._contender.bf16, self._processes, self._rank, folder)
        self._model, self._epoch = built.model, self._contender.prepare(place, built)
        gc.collect()
        memory.forget_peak()
        filters = (each for each in built.model.parameters() if each.dim() == 4)
        return {
            "torch": torch.__version__,
            "channels_last": not all(each.is_contiguous() for each in filters),
            "has_batchnorm": any("running_mean" in key for key in built.model.state_dict()),
        }

    def train(self) -> dict[str, Any]:
        self._epochs += 1
        torch.manual_seed(self._epochs)  # every contender and rank gets the same batches
        started = time.perf_counter()
        answer = self._epoch()
        return answer | {"seconds": time.perf_counter() - started, "peak": memory.own_peak()}

    def score(self) -> dict[str, Any]:
        """The share of Fashion-MNIST's test set that the model gets right."""
        images, labels = workloads.fashion_mnist("t10k")
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, self._contender.bf16):
            guesses = torch.cat([self._model.eval()(part).argmax(1) for part in images.split(100)])
        return {"accuracy": (guesses == labels).float().mean().item()}

    def end(self) -> dict[str, Any]:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        return {}


def _serve(server: Server, answers: TextIO) -> bool:
    """Answers for one workload. False once there are no more requests."""
    for line in sys.stdin:
        request, arguments = json.loads(line)
        try:
            answer = getattr(server, request)(**arguments)
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
        print(json.dumps(answer), file=answers, flush=True)
        if request == "end":
            return True
    server.end()
    return False


def main(name: str, rank: int, processes: int, threads: int, imports: Sequence[str]) -> None:
    # Whatever a contender prints goes to stderr, and stays out of the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in imports:
        with contextlib.suppress(ImportError):  # `build` meets it again, and reports it
            importlib.import_module(module)
    # Nothing is computed before this: OpenMP's threads don't survive a fork.
    while child := os.fork():
        if os.waitpid(child, 0)[1]:
            return
    torch.set_num_threads(threads)
    sys.exit(0 if _serve(Server(name, rank, processes), answers) else 1)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
