"""One process of a contender. It answers each line of input, a request in JSON, with one line."""

from __future__ import annotations

import gc
import json
import os
import sys
import time
import traceback
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from benchmarks import memory, more_workloads, workloads
from benchmarks.contenders import CONTENDERS
from benchmarks.peers import Place


class Server:
    def __init__(self, name: str, place: Place) -> None:
        self._contender, self._place = CONTENDERS[name], place

    def build(self, workload: str, steps: int, rows: int | None = None) -> dict[str, Any]:
        """Sets up a workload with `steps` batches, of `rows` samples if not of its usual number."""
        model, optimizer, loader = more_workloads.build(workload, steps)
        if rows is not None:
            loader = DataLoader(Subset(loader.dataset, range(steps * rows)), rows, shuffle=True)
        started = time.perf_counter()
        self._model = model
        self._epoch = self._contender.prepare(self._place, model, optimizer, loader)
        seconds = time.perf_counter() - started
        gc.collect()
        memory.forget_peak()
        return {
            "seconds": seconds,
            "torch": torch.__version__,
            "has_batchnorm": any("running_mean" in key for key in model.state_dict()),
        }

    def train(self) -> dict[str, Any]:
        started = time.perf_counter()
        answer = self._epoch()
        return answer | {"seconds": time.perf_counter() - started, "peak": memory.own_peak()}

    def score(self) -> dict[str, Any]:
        """The share of Fashion-MNIST's test set that the model gets right."""
        images, labels = workloads.fashion_mnist("t10k")
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, self._place.bf16):
            guesses = torch.cat([self._model.eval()(part).argmax(1) for part in images.split(100)])
        return {"accuracy": (guesses == labels).float().mean().item()}


def main(name: str, threads: int, place: Place) -> None:
    # Whatever a contender prints goes to stderr, and stays out of the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(threads)
    server = Server(name, place)
    for line in sys.stdin:
        request, arguments = json.loads(line)
        try:
            answer = getattr(server, request)(**arguments)
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
        print(json.dumps(answer), file=answers, flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Place(**json.loads(sys.argv[3])))
