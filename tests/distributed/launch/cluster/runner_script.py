"""A runner that trains for 12 steps. Given a file to touch, it stays in step 7 for good."""

import os
import sys
import time
from pathlib import Path

import oracle
import torch
import torch.nn.functional as F
from distributed.launch.cluster import jobs

import nano_accel


def train(folder, stall=None):
    calls = []

    def step(model, batch):
        calls.append(None)
        while stall and len(calls) == 7:
            Path(stall).touch()
            nano_accel.all_reduce(torch.ones(1 << 20))  # so that the cut may come inside gloo
            time.sleep(0.01)
        return F.cross_entropy(model(batch[0]), batch[1])

    with oracle.seeded():
        _, model, optimizer, loader = jobs.wide(width=32)
        keys = {"model_dir": folder, "max_steps": 12, "checkpoint_steps": 4, "progress": False}
        nano_accel.Runner(model, optimizer, step, **keys).train(loader)
    return model.state_dict(), len(calls)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.save(train(folder / "run", *sys.argv[2:]), folder / f"rank{os.environ['RANK']}.pt")
