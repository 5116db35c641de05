"""Runs a torch function on copies of its operands in another dtype, where it refuses theirs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nano_accel.errors import NanoAccelError
from nano_accel.graph import deferred
from nano_accel.hooks.calls import Args, Kwargs, Proceed, Wrapper, call_function
from nano_accel.system import pytree, torch_private

# A copy has memory of its own, and would hide these mistakes.
_ABOUT_MEMORY = re.compile("memory location|view size|[Ii]nference tensor|must have (a )?stride")


def may_be_about_dtypes(error: Exception) -> bool:
    is_refusal = isinstance(error, (RuntimeError, TypeError, ValueError, AssertionError))
    return is_refusal and not (
        isinstance(error, NanoAccelError) or _ABOUT_MEMORY.search(str(error))
    )


def is_loss(function: Any) -> bool:
    """Some losses take mixed operands, and then fail in backward."""
    return getattr(function, "__name__", "").endswith("_loss")


def on_copies(
    dtype_for: Callable[[torch.dtype], torch.dtype],
    proceed: Proceed,
    function: Any,
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """What the function writes to a copy is then written to the original."""
    operands = {id(each): each for each in pytree.tensors((args, kwargs))}
    deferred.resolve(operands.values())
    copies = {
        key: _copy(proceed, each, dtype_for(each.dtype))
        for key, each in operands.items()
        if dtype_for(each.dtype) is not each.dtype
    }
    versions = {key: torch_private.version(copy) for key, copy in copies.items()}
    args, kwargs = pytree.map_tensors(lambda each: copies.get(id(each), each), (args, kwargs))
    output = proceed(function, args, kwargs)
    written = {
        id(copy): _write_back(proceed, operands[key], copy)
        for key, copy in copies.items()
        if torch_private.version(copy) != versions[key]
    }
    if not written:
        return output
    return pytree.map_tensors(lambda each: written.get(id(each), each), output)


def _copy(proceed: Proceed, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():  # a tensor that is made there counts no writes
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        return deferred.resolved(proceed(Tensor.to, (tensor, dtype), {}))


def _write_back(proceed: Proceed, original: Tensor, copy: Tensor) -> Tensor:
    if copy.is_floating_point() and copy.layout is torch.strided:
        # A mask's -1e9 must stay finite in float16, or a row that is all masked gives NaN.
        largest = torch.finfo(original.dtype).max
        copy = torch.where(copy.isinf(), copy, copy.clamp(-largest, largest))
    if original.shape != copy.shape:  # as after `out=torch.empty(0)`
        proceed(Tensor.resize_, (original, copy.shape), {})
    return proceed(Tensor.copy_, (original, copy), {})


class LoopMode(torch_private.FunctionMode):
    """Has a wrapper see the torch functions of the loop, or of backward, outside model calls."""

    def __init__(self, wrapper: Wrapper) -> None:
        self._wrapper: Wrapper | None = wrapper

    def start(self) -> None:
        self.__enter__()

    def end(self) -> None:
        """In another thread it can't be removed, and so stays without doing anything."""
        self._wrapper = None
        torch_private.remove_function_mode(self)

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if self._wrapper is None:
            return function(*args, **(kwargs or {}))
        return self._wrapper(call_function, function, args, kwargs or {})
