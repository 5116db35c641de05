"""The workloads by name: fourteen everyday jobs, and five that guard against regressions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from benchmarks import workloads

# As in `real_workloads`, which takes seconds to import, and needs transformers and peft.
FAMILIES = {
    "text": ("bert", "gpt2", "llama-lora", "t5"),
    "vision": ("resnet50", "mobilenet", "vit", "unet", "photos"),
    "small": ("tabular", "pinn", "gru", "tcn", "graph"),
}
FOURTEEN = tuple(name for family in FAMILIES.values() for name in family)
GUARD = workloads.NAMES
NAMES = (*FOURTEEN, *GUARD)
GROUPS = FAMILIES | {"fourteen": FOURTEEN, "guard": GUARD}

# The quick ones get this many times the steps, so that no epoch is only a moment long.
_MORE_STEPS = {"unet": 3, "tabular": 75, "pinn": 30, "gru": 12, "tcn": 6, "graph": 10}
_MORE_STEPS |= {"mlp": 8, "cnn": 4, "embedding": 4}


class Workload(NamedTuple):
    model: Any
    optimizer: Optimizer
    loader: Any
    # Takes the three above, trains for an epoch, and gives each step's loss and clock.
    train: Callable[..., dict[str, Any]] = workloads.train
    clips: bool = False  # whether `train` clips the gradients

    def epoch(self) -> dict[str, Any]:
        return self.train(self.model, self.optimizer, self.loader)


def steps_of(name: str, usual: int) -> int:
    return usual * _MORE_STEPS.get(name, 1)


def build(name: str, steps: int) -> Workload:
    """`accuracy` is `cnn`, with new samples of the whole set each epoch."""
    if name in FOURTEEN:
        from benchmarks import real_workloads

        return Workload(*real_workloads.build(name, steps), real_workloads.train, clips=True)
    if name != "accuracy":
        return Workload(*workloads.build(name, steps))
    model, optimizer, _ = workloads.build("cnn", 1)
    data, batch = TensorDataset(*workloads.fashion_mnist()), workloads.BATCH["cnn"]
    sampler = RandomSampler(data, num_samples=steps * batch)
    return Workload(model, optimizer, DataLoader(data, batch, sampler=sampler))


def loss_of(model: nn.Module, batch: Any) -> Tensor:
    """As the batch's own loop computes it."""
    if isinstance(batch, dict):
        return model(**batch)["loss"]
    inputs, targets = batch
    return F.cross_entropy(model(inputs), targets.flatten())
