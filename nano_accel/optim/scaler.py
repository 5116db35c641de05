"""The one loss scaler, for `precision=16` and for the runner's `loss_scaling_factor`.

`torch.amp.GradScaler` can't serve both, since it unscales only once for each optimizer step.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nano_accel.system import aliases, torch_private

INITIAL_SCALE = 2.0**15
GROWTH_INTERVAL = 2000
_MIN_SCALE, _MAX_SCALE = 2.0**-14, 2.0**127
# The growth interval that marks a fixed scale in a state dict.
_NEVER = 2**31 - 1


class LossScaler:
    """A dynamic scale halves at an overflow, and doubles after enough steps without one.

    It lives in `state`, under the keys that a checkpoint's "counters" have.
    """

    def __init__(self, state: dict[Any, Any], fixed: float | None = None) -> None:
        self._notes, self.is_dynamic = state, fixed is None
        state.setdefault("loss scale", fixed or INITIAL_SCALE)
        state.setdefault("good steps", 0)

    @property
    def scale(self) -> float:
        return self._notes["loss scale"]

    def back_off(self) -> None:
        self._notes["good steps"] = 0
        if self.is_dynamic:
            self._notes["loss scale"] = max(self.scale / 2, _MIN_SCALE)

    def count_good_step(self, may_grow: bool = True) -> None:
        self._notes["good steps"] += 1
        if self.is_dynamic and may_grow and self._notes["good steps"] % GROWTH_INTERVAL == 0:
            self._notes["loss scale"] = min(self.scale * 2, _MAX_SCALE)

    def scale_gradients(self, leaves: Iterable[Tensor]) -> None:
        _multiply(leaves, self.scale)

    def unscale_gradients(self, leaves: Iterable[Tensor]) -> None:
        _multiply(leaves, 1 / self.scale)

    def state_dict(self) -> dict[str, Any]:
        """In `GradScaler`'s form, so a user's own loop can go on from the runner's checkpoint."""
        interval = GROWTH_INTERVAL if self.is_dynamic else _NEVER
        return {
            "scale": self.scale,
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": interval,
            "_growth_tracker": self._notes["good steps"] % interval,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A fixed scale is a setting, so it is neither replaced nor taken over."""
        if self.is_dynamic and state["growth_interval"] != _NEVER:
            self._notes["loss scale"] = state["scale"]
            self._notes["good steps"] = state["_growth_tracker"]


@torch.no_grad()
def gradients_are_finite(leaves: Iterable[Tensor]) -> bool:
    # The sum is quick, and works on any gradient. It can overflow by itself, though.
    return all(
        grad.sum().isfinite() or (torch_private.has_memory(grad) and grad.isfinite().all())
        for grad in (leaf.grad for leaf in leaves)
        if grad is not None
    )


@torch.no_grad()
def _multiply(leaves: Iterable[Tensor], factor: float) -> None:
    dense = []
    for grad in (leaf.grad for leaf in leaves if leaf.grad is not None):
        if torch_private.has_memory(grad):
            dense.append(grad)
        else:  # sparse, or of a sharded table
            grad.mul_(factor)
    with aliases.apart(dense) as grads:
        for grad in grads:
            grad.mul_(factor)
