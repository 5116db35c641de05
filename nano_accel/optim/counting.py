"""Counts an optimizer's steps."""

from __future__ import annotations

import sys
import traceback
import weakref
from typing import Any

from torch import optim

from nano_accel.errors import ConfigError

# Kept in the first parameter group, which state dicts carry and `step` ignores.
_COUNT = "global_step"
_HOOKED = "_counts_steps"
_WITHOUT_STEP = ("SGD", "LBFGS", "Muon", "Optimizer")


def global_step(optimizer: optim.Optimizer) -> int:
    """How many steps `optimizer` has taken. A state dict carries the number.

    SGD, LBFGS and Muon keep no count. For them, call this or `preinitialize` before training.
    """
    start(optimizer)
    if _COUNT in optimizer.param_groups[0]:
        return int(optimizer.param_groups[0][_COUNT])
    if not _keeps_count(optimizer) and _has_state(optimizer):
        raise ConfigError(
            f"This {type(optimizer).__name__} has taken steps, but keeps no count of them.\n"
            "Call optim.preinitialize or optim.global_step before its first step."
        )
    return max((int(state.get("step", 0)) for state in optimizer.state.values()), default=0)


def start(optimizer: optim.Optimizer) -> None:
    """Counts from here on, unless the optimizer does: a step hook would stop fused steps."""
    group = optimizer.param_groups[0]
    if not _keeps_count(optimizer) and not _has_state(optimizer):
        group.setdefault(_COUNT, 0)
    if _COUNT in group and _HOOKED not in vars(optimizer):
        vars(optimizer)[_HOOKED] = True
        optimizer.register_step_post_hook(_count)


class Rounds:
    """A loop's step is a round of its optimizers, of which Pyro has one for each parameter."""

    def __init__(self) -> None:
        self.members: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()
        self._passes = 0

    def begins_with(self, optimizer: optim.Optimizer, backward_passes: int = 0) -> bool:
        """Is told of each optimizer's step. A backward pass, where they count, ends a round."""
        members, passes, self._passes = self.members, self._passes, backward_passes
        is_member = optimizer in members
        if members and not is_member and passes == backward_passes:
            members.add(optimizer)
            return False
        if not is_member or len(members) > 1:
            self.members = weakref.WeakSet([optimizer])
        return True


def is_inner_step(optimizer: optim.Optimizer) -> bool:
    """For a step hook to ask: hooks fire a second time under `super().step()`."""
    step_frame = sys._getframe(2)
    return any(
        frame.f_code is step_frame.f_code and frame.f_locals["args"][0] is optimizer
        for frame, _ in traceback.walk_stack(step_frame.f_back)
    )


def _count(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _COUNT in optimizer.param_groups[0] and not is_inner_step(optimizer):
        optimizer.param_groups[0][_COUNT] += 1


def _has_state(optimizer: optim.Optimizer) -> bool:
    return any(optimizer.state.values())


def _keeps_count(optimizer: optim.Optimizer) -> bool:
    kind = next(k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim"))
    in_state = any("step" in state for state in optimizer.state.values())
    return in_state or kind.__name__ not in _WITHOUT_STEP
