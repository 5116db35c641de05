"""What a torch function that has no rule may do to memory."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.hooks.calls import Kwargs
from nano_accel.system import torch_private

# No schema says that they write, or that they hand the memory out.
_UNDECLARED = "batch_norm instance_norm embedding numpy array dlpack data_ptr storage reduce_ex"
_PYTHON_MODULES = "torch", "torch._tensor", "torch.functional", "torch.nn.functional"
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
)
# They take code of the user's, or run the user's hooks.
_CALLING_BACK = "backward", "apply_", "map_", "map2_"


def may_write(function: Any, kwargs: Kwargs) -> bool:
    """Whether it may change one of its tensors, or let other code do so."""
    if function is F.embedding:
        return kwargs.get("max_norm") is not None
    return _may_write(function) or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


def runs_other_code(function: Any, operands: Iterable[Tensor]) -> bool:
    """Whether Python code may run inside it, where no mode sees which tensors it uses."""
    is_ordinary = all(type(each) is Tensor or type(each) is nn.Parameter for each in operands)
    return not is_ordinary or _calls_back(function)


def address(tensor: Tensor) -> int | None:
    """That of its storage. None for one that may stand for any other tensor's."""
    return torch_private.storage_address(tensor) if torch_private.has_storage(tensor) else None


@functools.lru_cache(maxsize=4096)
def _may_write(function: Any) -> bool:
    name = getattr(function, "__name__", "_")
    if name == "__get__":
        return False
    if name.startswith(("__i", "__set", "__del")):
        return name not in ("__int__", "__index__", "__invert__", "__iter__")
    if not _is_torchs(function) or any(word in name for word in _UNDECLARED.split()):
        return True
    return (name.endswith("_") and not name.endswith("__")) or torch_private.declares_a_write(name)


@functools.lru_cache(maxsize=4096)
def _calls_back(function: Any) -> bool:
    is_known = _is_torchs(function) or torch_private.is_operator(function)
    return not is_known or getattr(function, "__name__", "") in _CALLING_BACK


def _is_torchs(function: Any) -> bool:
    if isinstance(function, types.FunctionType):
        return function.__module__ in _PYTHON_MODULES
    return isinstance(function, _NATIVE)
