"""The run that test_runner_kills.py kills. Each line of input is a model_dir to train in."""

import os
import sys
import time

import torch

from tests.runner import runs


class Pace:
    def on_train_batch_start(self, run):
        time.sleep(0.005)


def train(folder, processes, steps):
    run = runs.build(3, dtype=torch.float32, norm=True)
    run.model.register_buffer("ballast", torch.zeros(2**20))  # so that a save takes a while
    keys = {"checkpoint_steps": 3, "keep_checkpoints": 2, "grad_accum_steps": 3, "log_steps": 1}
    keys |= {"sparsity": runs.RIGL, "num_processes": processes, "hooks": Pace(), "progress": True}
    run.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, steps)
    runner = runs.runner(run, max_steps=steps, model_dir=folder, **keys)
    runner.train_and_eval(run.loader, run.test_loader)
    torch.save(runs.state(run), os.path.join(folder, "final.pt"))


if __name__ == "__main__":
    # A fork for each start saves these imports. Nothing has been computed yet, so it is safe.
    torch.optim.SGD([torch.empty(1)])
    __import__("torch.utils.tensorboard")
    for line in sys.stdin:
        if not os.fork():
            print("started", os.getpid(), flush=True)
            train(line.strip(), *map(int, sys.argv[1:]))
            sys.exit()
        print("\nended", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
