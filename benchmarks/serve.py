"""One process of a contender. Each line of input is a number of steps to train from scratch."""

from __future__ import annotations

import json
import os
import sys

import torch

from benchmarks import workloads
from benchmarks.contenders import CONTENDERS, Place


def main(name: str, workload: str, threads: int, place: Place) -> None:
    # Whatever a contender prints goes to stderr, and stays out of the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(threads)
    for line in sys.stdin:
        objects = workloads.build(workload, int(line))
        print(json.dumps("built"), file=answers, flush=True)
        sys.stdin.readline()
        result = CONTENDERS[name].train(place, *objects)
        del objects
        print(json.dumps(result), file=answers, flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Place(**json.loads(sys.argv[4])))
