"""Checks that saved state fits an object before anything is changed, and then loads it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nano_accel.checkpoint.file import CheckpointError

_NAMES_SHOWN = 4


def prepared(target: Any, state: Any, what: str) -> Callable[[], object]:
    """Gives the action that loads `state`. `what` names the entry and its file, for errors."""
    if isinstance(target, nn.Module):
        state = _for_module(target, state, what)
    elif isinstance(target, Optimizer):
        _check_optimizer(target, state, what)
        return lambda: _load_optimizer(target, state)
    return lambda: target.load_state_dict(state)


def _for_module(module: nn.Module, state: Any, what: str) -> Any:
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise CheckpointError(f"{what} is not the state of a model.")
    own = module.state_dict()
    state = copy.copy(state)
    for key in _masks(state) - own.keys():  # a dense run takes the zeros alone
        del state[key]
    problems = {
        "only the model has": [k for k in own if k not in state and k not in _masks(own)],
        "only the file has": [k for k in state if k not in own],
        "shapes differ": [
            f"{key} is {tuple(state[key].shape)} in the file and {tuple(value.shape)} in the model"
            for key, value in own.items()
            if _shapes_differ(value, state.get(key))
        ],
    }
    if any(problems.values()):
        lines = [f"  {kind}: {_some(names)}" for kind, names in problems.items() if names]
        fix = "Build the model as it was when it was saved, or use another file or model_dir."
        raise CheckpointError("\n".join([f"{what} does not match this model:", *lines, fix]))
    return state


def _masks(state: Mapping[str, Any]) -> set[str]:
    return {
        key
        for key, value in state.items()
        if key.endswith("_mask")
        and key.removesuffix("_mask") in state
        and isinstance(value, Tensor)
        and not value.is_floating_point()
    }


def _shapes_differ(own: Any, saved: Any) -> bool:
    comparable = all(isinstance(t, Tensor) and not nn.parameter.is_lazy(t) for t in (own, saved))
    return comparable and own.shape != saved.shape


def _some(names: list[str]) -> str:
    more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _check_optimizer(optimizer: Optimizer, state: Any, what: str) -> None:
    if not isinstance(state, dict) or "param_groups" not in state:
        raise CheckpointError(f"{what} is not the state of an optimizer.")
    saved, own = (
        [len(group["params"]) for group in groups]
        for groups in (state["param_groups"], optimizer.param_groups)
    )
    if saved != own:
        raise CheckpointError(
            f"{what} has groups of {saved} parameters, but this optimizer has {own}.\n"
            "Build the optimizer as it was, or take the weights alone."
        )


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # That cast every tensor to its parameter's dtype, also counters such as NAdam's float32 one.
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        for index, parameter in zip(saved["params"], group["params"], strict=True):
            entries = state["state"].get(index)
            for name, value in entries.items() if isinstance(entries, dict) else ():
                if isinstance(value, Tensor) and not value.dim() and parameter.dim():
                    optimizer.state[parameter][name] = value.clone()
