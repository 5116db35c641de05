"""The training until `cnn` gets 90% of Fashion-MNIST's test set right, plain and accelerated."""

from __future__ import annotations

import time

import torch
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from benchmarks.contenders.catalog import CONTENDERS
from benchmarks.contenders.peers import Place
from benchmarks.jobs import data, simple
from benchmarks.jobs.loops import Loop
from benchmarks.reports.markdown import table
from nano_accel.system import cpus

_GOAL = 0.9
_MOST_CHECKS = 12
_STEPS_BETWEEN_CHECKS = 156  # a third of an epoch


def to_goal(name: str) -> list[str]:
    """The contender's seconds and steps of training, and its last score."""
    contender, batch = CONTENDERS[name], simple.BATCH["cnn"]
    model, optimizer, _ = simple.build("cnn", 1)
    rows, (images, labels) = TensorDataset(*data.fashion_mnist()), data.fashion_mnist("t10k")
    sampler = RandomSampler(rows, num_samples=_STEPS_BETWEEN_CHECKS * batch)
    loop = Loop(model, optimizer, DataLoader(rows, batch, sampler=sampler), simple.train)
    epoch, seconds = contender.prepare(Place(contender.bf16), loop), 0.0
    for check in range(1, _MOST_CHECKS + 1):
        torch.manual_seed(check)
        started = time.perf_counter()
        epoch()
        seconds += time.perf_counter() - started
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, contender.bf16):
            guesses = torch.cat([model.eval()(part).argmax(1) for part in images.split(100)])
        if (score := (guesses == labels).float().mean().item()) >= _GOAL:
            return [f"{seconds:.0f}", f"{check * _STEPS_BETWEEN_CHECKS}", f"{score:.2%}"]
    return ["not reached", "", f"{score:.2%}"]


def main() -> None:
    names = ["plain", "ours"]
    if cpus.has_native(torch.bfloat16):
        names += ["plain-bf16", "ours-bf16"]
    lines = [[name, *to_goal(name)] for name in names]
    print(table([f"to {_GOAL:.0%} on Fashion-MNIST", "s", "steps", "right"], lines))


if __name__ == "__main__":
    main()
