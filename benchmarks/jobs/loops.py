"""Builds the jobs whose loop is ours to see, so that a peer can change its model and optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim import Optimizer

from benchmarks.jobs import tiny
from benchmarks.jobs.groups import TINY

# The quick ones get this many times the steps, so that no epoch is only a moment long.
_MORE_STEPS = {"unet": 3, "tabular": 75, "pinn": 30, "gru": 12, "tcn": 6, "graph": 10}
_MORE_STEPS |= {"regression": 300, "ppo_update": 150, "dqn": 300, "unrolled_cell": 75}

# Trains for an epoch, and gives each step's loss under "losses".
Epoch = Callable[[], dict[str, Any]]


class Loop(NamedTuple):
    model: Any
    optimizer: Optimizer
    loader: Any
    train: Callable[..., dict[str, Any]]  # an `Epoch` that takes the three above

    def epoch(self) -> dict[str, Any]:
        return self.train(self.model, self.optimizer, self.loader)


def build(name: str, steps: int) -> Loop:
    """`steps` is the length of a large workload's epoch."""
    steps *= _MORE_STEPS.get(name, 1)
    if name in TINY:
        model, optimizer, loader = tiny.build(name, steps)
        train = functools.partial(tiny.train, max_norm=model.max_norm)
        return Loop(model, optimizer, loader, train)
    from benchmarks.jobs import workloads  # it takes seconds, and the tiny loops do without

    return Loop(*workloads.build(name, steps), workloads.train)
