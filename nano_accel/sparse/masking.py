"""An algorithm's masks and progress, and what it does around each optimizer step."""

from __future__ import annotations

import abc
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nano_accel.sparse import distribution, first_masks
from nano_accel.sparse.masked import Masked
from nano_accel.sparse.portable import Portable
from nano_accel.sparse.settings import Settings


class Masking(abc.ABC):
    """The part of a `SparsityAlgorithm` that attaching, loading and saving work on."""

    # Whether `update` reads `dense_gradient`.
    needs_dense_gradient = False
    _settings: Settings
    _model: nn.Module | None = None
    _loading: Any = None  # the hooks that let the model load dense weights
    _pending: dict[str, Any] | None = None  # a state that was loaded before `attach`
    _masked: tuple[Masked, ...] = ()
    _reporters: tuple[Portable, ...] = ()
    _seed = _draws = 0

    @abc.abstractmethod
    def update(self, optimizer: Optimizer | None) -> None:
        """Sets new masks. What they prune is then zeroed, in the weights and in `optimizer`."""

    @property
    def step(self) -> int:
        """How many optimizer steps have been taken."""
        return max((m.step for m in self.masked()), default=(self._pending or {}).get("step", 0))

    def masked(self, optimizer: Optimizer | None = None) -> list[Masked]:
        """The sparsified parameters, or those of them that `optimizer` steps."""
        return _stepped([m for member in self._members() for m in member._masked], optimizer)

    def generator(self) -> torch.Generator:
        """Fresh random numbers that are the same on every worker, and after a resume."""
        self._draws += 1
        seed = random.Random(f"{self._seed} {self._draws}").getrandbits(63)
        return torch.Generator().manual_seed(seed)

    def _members(self) -> Sequence[Masking]:
        return [self]

    def _all(self, optimizer: Optimizer | None = None) -> list[Masked]:
        return _stepped([e for m in self.masked() for e in (m, m.bias) if e], optimizer)

    def _aim(self, layers: list[Masked]) -> None:
        for glob, schedule in self._settings.schedules:
            own = [masked for masked in layers if masked.glob == glob]
            if own and schedule is not None:
                sparsity = schedule(max(masked.step for masked in own))
                targets = distribution.targets(self._settings.distribution, own, sparsity)
                for masked, target in zip(own, targets, strict=True):
                    masked.target = target

    def _draw(self, layers: list[Masked]) -> None:
        """The masks of step 0."""
        if 0 in self._settings.updates:
            for masked in layers:
                masked.mask = torch.ones_like(masked.mask)
            self._aim(layers)
            for masked in layers:
                masked.mask = first_masks.draw(self._settings.init_method, masked, self.generator())
                if self._settings.schedules[0][1] is None:
                    masked.target = masked.actual

    def _prepare(self, masked: Masked) -> None:
        updates = self._settings.updates
        masked.keeps_dense = self.needs_dense_gradient and (
            not updates or masked.step + 1 in updates
        )
        if updates:  # otherwise the user's own call of `update` is still to come
            masked.forget_dense()

    def _report(self, layers: list[Masked]) -> None:
        for hook in self._reporters:
            for masked in layers:
                hook(masked.name, masked.target, masked.actual)

    def _before_step(self, optimizer: Optimizer) -> None:
        for masked in self._all(optimizer):
            masked.before_step(optimizer)

    def _after_step(self, optimizer: Optimizer) -> None:
        for masked in self._all(optimizer):
            masked.after_step(optimizer)
        for member in self._members():
            layers = member.masked(optimizer)
            step = max((masked.step for masked in layers), default=0) + 1
            for masked in layers:
                masked.step = step
            if layers and step in member._settings.updates:
                member.update(optimizer)
            for masked in layers:
                member._prepare(masked)


def _stepped(layers: list[Masked], optimizer: Optimizer | None) -> list[Masked]:
    if optimizer is None:
        return layers
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [masked for masked in layers if id(masked.parameter) in held]
