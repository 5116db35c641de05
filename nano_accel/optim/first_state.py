"""Makes an optimizer's state before its first step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, optim
from tqdm import tqdm

from nano_accel.errors import ConfigError
from nano_accel.optim import counting
from nano_accel.system import torch_private

_PATIENCE = 1.0
_PROVISIONAL = "_has_provisional_state"


@torch.no_grad()
def preinitialize(optimizer: optim.Optimizer) -> None:
    """Makes the state now, so that it can be moved, saved or measured. No later result changes.

    >>> optim.preinitialize(torch.optim.Adam(model.parameters()))
    """
    counting.start(optimizer)
    if hasattr(optimizer, "preinitialize"):
        optimizer.preinitialize()
        return
    if isinstance(optimizer, optim.LBFGS):
        state = optimizer.state[optimizer.param_groups[0]["params"][0]]
        state.update({"func_evals": 0, "n_iter": 0} | state)
        return
    waiting = [
        (group, parameter)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and not optimizer.state.get(parameter)
    ]
    for group, parameter in with_progress(waiting):
        _make(optimizer, group, parameter)
    dampened = isinstance(optimizer, optim.SGD) and any(g["dampening"] for g, _ in waiting)
    if dampened or (waiting and isinstance(optimizer, (optim.Rprop, optim.ASGD))):
        if _PROVISIONAL not in vars(optimizer):
            optimizer.register_step_pre_hook(_drop_provisional_state)
        vars(optimizer)[_PROVISIONAL] = True


def with_progress(items: list[Any]) -> Any:
    return tqdm(items, desc="optimizer state", unit="tensor", delay=_PATIENCE)


def _make(optimizer: optim.Optimizer, group: dict[str, Any], parameter: Tensor) -> None:
    if isinstance(optimizer, optim.SGD):
        if group["momentum"]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    elif isinstance(optimizer, optim.SparseAdam):
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter].update(step=0, **moments)
    else:
        gradient, parameter.grad = parameter.grad, torch.zeros_like(parameter)
        try:
            made = torch_private.make_state(optimizer, {**group, "params": [parameter]})
        finally:
            parameter.grad = gradient
        if not made:
            raise ConfigError(
                f"{type(optimizer).__name__} is not from torch.optim, so its state is unknown.\n"
                "Give it a `preinitialize` method, as nano_accel.optim.Optimizer has."
            )


def _drop_provisional_state(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Rprop and ASGD start from the first step's `lr`, and SGD does not dampen its first step."""
    if vars(optimizer)[_PROVISIONAL]:
        vars(optimizer)[_PROVISIONAL] = False
        for state in optimizer.state.values():
            sign_of_a_step = state.get("step", state.get("momentum_buffer"))
            if sign_of_a_step is not None and not sign_of_a_step.any():
                state.clear()
