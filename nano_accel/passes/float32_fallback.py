"""Runs in float32 each torch function that would fail in bf16 or float16.

Most refuse their operands before they do anything, and are simply tried again. Those that would
fail only later are listed in float32_first.py, and those that can't be tried twice here.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.split.rules import RULES
from nano_accel.hooks.calls import (
    Args,
    Kwargs,
    Proceed,
    call_function,
    may_run_again,
    whole_layer,
)
from nano_accel.passes import retry
from nano_accel.passes.float32_first import (
    LOW,
    WIDER,
    Condition,
    condition_for,
    has_low_operand,
    named,
)
from nano_accel.passes.numpy_mirrors import Mirrors
from nano_accel.system import pytree, torch_private

_FLOAT16_MAX = torch.finfo(torch.float16).max
_NOT_RUN = object()


class _Way(enum.Enum):
    """How a function is run, if it is not simply tried."""

    # It may have drawn random numbers by the time that it fails.
    REDRAW = enum.auto()
    # It is not PyTorch's, so it may have done anything by the time that it fails.
    FOREIGN = enum.auto()
    NUMPY = enum.auto()
    HOOK = enum.auto()
    # It runs the user's code, or changes the tensor object itself.
    ONCE = enum.auto()


_DRAWS_ON_THE_WAY = (
    "multi_head_attention_forward scaled_dot_product_attention lstm gru rnn_tanh rnn_relu "
    "gumbel_softmax rrelu fractional_max_pool2d fractional_max_pool3d svd_lowrank pca_lowrank "
    "fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices lobpcg"
)
_WAYS = {
    **dict.fromkeys([*named(_DRAWS_ON_THE_WAY), whole_layer], _Way.REDRAW),
    **dict.fromkeys([Tensor.numpy, Tensor.__array__], _Way.NUMPY),
    **dict.fromkeys([Tensor.backward, torch.autograd.backward, torch.autograd.grad], _Way.ONCE),
    **dict.fromkeys([Tensor.apply_, Tensor.map_, Tensor.map2_], _Way.FOREIGN),
    Tensor.register_hook: _Way.HOOK,
}


@functools.lru_cache(maxsize=4096)
def _known_of(function: Any) -> tuple[Condition | None, _Way | None]:
    """When it must start in float32, and how it is run otherwise."""
    home, way = getattr(function, "__module__", None) or "torch", _WAYS.get(function)
    if way is None:
        if home.startswith("nano_accel.") or getattr(function, "__name__", "") == "__set__":
            way = _Way.ONCE
        elif home.partition(".")[0] != "torch" or torch_private.is_custom_operator(function):
            way = _Way.FOREIGN
    return condition_for(function), way


class Float32Fallback:
    """One thread's. Its `function` is a wrapper for torch functions."""

    def __init__(self) -> None:
        self.mirrors = Mirrors()
        # Whether backward runs code of the model's that may meet a low-precision tensor.
        self.is_needed_in_backward = False
        # Whether the running model call is recorded for the workers.
        self.is_recorded = False
        self._verdicts: dict[Any, bool] = {}

    def function(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """It runs for every function, so the usual case takes as few steps as it can."""
        if torch_private.in_custom_function():
            self.is_needed_in_backward = True
        if self.mirrors:
            proceed = functools.partial(self.mirrors.in_step, proceed)
        (needs_float32, way), generator = _known_of(function), None
        if needs_float32 is not None and needs_float32(args, kwargs):
            return self._in_float32(proceed, function, args, kwargs)
        if way is not None:
            if (output := self._at_once(way, proceed, function, args, kwargs)) is not _NOT_RUN:
                return output
            if way is _Way.REDRAW:
                generator = torch.get_rng_state()
        if self.is_recorded and self._would_fail(function, args, kwargs):
            return self._in_float32(proceed, function, args, kwargs)
        try:
            return proceed(function, args, kwargs)
        except Exception as error:
            if not (retry.may_be_about_dtypes(error) and _is_lowered(args, kwargs)):
                raise
        if generator is not None:
            torch.set_rng_state(generator)
        # A real mistake raises here what it does in the plain call.
        return self._in_float32(proceed, function, args, kwargs)

    def _at_once(
        self, way: _Way, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        """Runs a function for which it is known beforehand how it must run."""
        if way is _Way.ONCE:
            return proceed(function, args, kwargs)
        if way is _Way.FOREIGN:
            return self._foreign(proceed, function, args, kwargs)
        if way is _Way.HOOK and args[0].dtype in WIDER:
            self.is_needed_in_backward = True
            return proceed(function, (args[0], _keeping_dtype(*args[1:], **kwargs)), {})
        if way is _Way.NUMPY and args[0].dtype in LOW:
            self.is_needed_in_backward |= may_run_again()
            return self.mirrors.export(proceed, function, args, kwargs)
        return _NOT_RUN

    def _in_float32(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        self.is_needed_in_backward |= may_run_again()
        return _in_float32(proceed, function, args, kwargs)

    def _foreign(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            return self._in_float32(proceed, function, args, kwargs)
        except Exception as error:
            if not has_low_operand(args, kwargs) or not retry.may_be_about_dtypes(error):
                raise
            try:  # The model may have made that dtype itself, for a kernel that takes no other.
                return proceed(function, args, kwargs)
            except Exception:
                raise error from None

    def _would_fail(self, function: Any, args: Args, kwargs: Kwargs) -> bool:
        """A call that is recorded for the workers would fail too late, so it is tried on zeros."""
        if function not in RULES or may_run_again():
            return False
        dtypes = [each.dtype for each in pytree.operands(args, kwargs)]
        if WIDER.keys().isdisjoint(dtypes):
            return False
        numbers = [
            each for each in (*args, *kwargs.values()) if isinstance(each, (int, float, str))
        ]
        # Of a number, only an overflow matters.
        options = [each if isinstance(each, str) else abs(each) > _FLOAT16_MAX for each in numbers]
        key = function, torch.is_autocast_enabled("cpu"), *dtypes, *options
        if key not in self._verdicts:
            in_float32 = functools.partial(_in_float32, call_function)
            fails = _fails_on_zeros(call_function, function, args, kwargs)
            if fails and _fails_on_zeros(in_float32, function, args, kwargs):
                return False  # The dtypes are not at fault, so this call says nothing of them.
            self._verdicts[key] = fails
        return self._verdicts[key]


def _keeping_dtype(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """PyTorch refuses a hook that gives another dtype, as a product with a float32 mask does."""

    @functools.wraps(hook)
    def keeping(grad: Tensor | None) -> Any:
        result = hook(grad)
        return result.to(grad.dtype) if isinstance(result, Tensor) and grad is not None else result

    return keeping


def _is_lowered(args: Args, kwargs: Kwargs) -> bool:
    names_one = any(type(each) is torch.dtype for each in (*args, *kwargs.values()))
    return torch.is_autocast_enabled("cpu") or names_one or has_low_operand(args, kwargs)


def _wider(value: Any) -> Any:
    return WIDER.get(value, value) if type(value) is torch.dtype else value


def _in_float32(proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
    # A dtype among the arguments has mostly been read off an activation: `dtype=x.dtype`.
    args, kwargs = tuple(map(_wider, args)), {name: _wider(each) for name, each in kwargs.items()}
    with torch.autocast("cpu", enabled=False):
        return retry.on_copies(_wider, proceed, function, args, kwargs)


def _fails_on_zeros(run: Proceed, function: Any, args: Args, kwargs: Kwargs) -> bool:
    def zeros(like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).zero_()

    generator = torch.get_rng_state()
    try:
        with torch.no_grad():
            run(function, *pytree.map_tensors(zeros, (args, kwargs)))
    except Exception as error:
        return retry.may_be_about_dtypes(error)
    finally:
        torch.set_rng_state(generator)
    return False
