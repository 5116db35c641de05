"""Every attribute of torch that is replaced during a call. docs/patches.md says why."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from nano_accel.system import torch_private
from nano_accel.system.patching import Shared, patched

WITHOUT_OPERATORS = tuple(
    f"Tensor.{name}"
    for name in ("numpy", "tolist", "data_ptr", "untyped_storage", "retain_grad", "register_hook")
)
# By their paths under `torch`.
PATCHES = (
    "nn.Module.__call__",
    torch_private.ENGINE_ENTRY,
    "utils.data.DataLoader.__iter__",
    "utils.data.DataLoader.__len__",
    torch_private.NEXT_BATCH,
    *torch_private.STEP_GATHERS,
    *(f"optim.{name}.step" for name in torch_private.STEPPED),
    *torch_private.FUSED_STEPS,
    torch_private.TOTAL_NORM,
    torch_private.CLIP_WITH_NORM,
    "optim.Optimizer.zero_grad",
    torch_private.ON_APPLY,
    *torch_private.HIDDEN_CALLS,
    *torch_private.CLASS_CHANGES,
    *WITHOUT_OPERATORS,
    *torch_private.TRANSFORM_STARTS,
    torch_private.COMPILED_START,
    torch_private.CHECKPOINT_START,
    torch_private.CHECKPOINT_HOOKS,
    torch_private.REENTRANT_FORWARD,
    torch_private.DISTRIBUTION_CHECKS,
    "Tensor.backward",
    "Tensor.grad",
    "Tensor.data",
    "tensor",
    "as_tensor",
    "asarray",
    "save",
    "serialization.save",
)


def wrap(path: str, wrapper: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Inside the block, the attribute is `wrapper(what it was, or None)`."""
    assert path in PATCHES, f"torch.{path} is not in the list of patches"
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch)
    return patched(owner, name, wrapper(getattr(owner, name, None)))


def shared(path: str, wrapper: Callable[[Any], Any]) -> Shared:
    """As `wrap`, for calls in several threads. The wrapper must ask which thread it is in."""
    return Shared(functools.partial(wrap, path, wrapper))


def keep(path: str) -> contextlib.AbstractContextManager[None]:
    """Puts the attribute back after the block, whoever has changed it."""
    return wrap(path, lambda current: current)
