"""Static, GMP, SET and RigL."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from nano_accel.sparse import first_masks, patterns, settings
from nano_accel.sparse.base import SparsityAlgorithm
from nano_accel.sparse.masked import Masked


class Static(SparsityAlgorithm):
    """Keeps its first masks: `Static(0.9, init_method="topk")`."""

    _keys = settings.COMMON

    def update(self, optimizer: Optimizer | None = None) -> None:
        pass


class GMP(SparsityAlgorithm):
    """Gradual magnitude pruning (Zhu and Gupta 2017): keeps the largest weights.

    >>> GMP({"type": "cubic", "init": 0, "final": 0.9, "steps": 1000}, update={"freq": 50})
    """

    def update(self, optimizer: Optimizer | None = None) -> None:
        for masked in self.masked(optimizer):
            pattern = masked.pattern
            active = pattern.table(masked.mask)
            counts = pattern.counts(active, masked.target)
            if not torch.equal(counts, active.count_nonzero(1)):
                chosen = patterns.largest(masked.magnitudes(), counts)
                masked.mask = pattern.mask(chosen, masked.mask.shape)


class SET(SparsityAlgorithm):
    """Drops the smallest weights, and grows others at random (Mocanu et al. 2018).

    >>> SET(0.9, update={"freq": 100, "stop": 5000}, drop_fraction=0.3)
    """

    _keys: tuple[str, ...] = (*settings.COMMON, "update", "drop_fraction")

    def update(self, optimizer: Optimizer | None = None) -> None:
        for masked in self.masked(optimizer):
            pattern = masked.pattern
            active = pattern.table(masked.mask)
            kept_fraction = 1 - self._settings.drop_fraction(masked.step)
            # In binary, (1 - 0.9) * 10 is just under 1.
            staying = (
                (active.count_nonzero(1).cpu().double() * kept_fraction + 1e-6)
                .long()
                .to(active.device)
            )
            kept = patterns.largest(masked.magnitudes(), staying)
            room = (pattern.counts(active, masked.target) - staying).clamp(min=0)
            grown = patterns.largest(torch.where(kept, -1, self._promise(masked, active)), room)
            masked.mask = pattern.mask(kept | grown, masked.mask.shape)

    def _promise(self, masked: Masked, active: Tensor) -> Tensor:
        """A score of 0 or more for growing each unit."""
        return first_masks.random_like(active, self.generator())


class RigL(SET):
    """Drops the smallest weights, and grows where the gradient is largest (Evci et al. 2020).

    >>> RigL(0.9, update={"freq": 100, "stop": 5000}, distribution="erk")
    """

    needs_dense_gradient = True
    _keys = (*SET._keys, *settings.BALANCE)

    def _promise(self, masked: Masked, active: Tensor) -> Tensor:
        if masked.dense_gradient is None:  # nothing speaks for a change, so the dropped come back
            return super()._promise(masked, active) + 2 * active
        return masked.pattern.table(masked.dense_gradient.abs())
