"""Runs each model call under autocast, and follows the low-precision tensors that leave it."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel.engine.job import Job
from nano_accel.graph import deferred
from nano_accel.hooks import backward
from nano_accel.hooks.calls import Args, Kwargs, Proceed, call_function, may_run_again
from nano_accel.hooks.chain import Order
from nano_accel.passes.float32_fallback import Float32Fallback
from nano_accel.passes.float32_first import WIDER
from nano_accel.passes.retry import LoopMode
from nano_accel.system import pytree, torch_private, usercode

# Models ask for these all the time, and they never fail.
_METADATA = {Tensor.size, Tensor.dim} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
_SHOW_THE_DTYPE = {Tensor.dtype.__get__, Tensor.type, Tensor.element_size, Tensor.__repr__}  # type: ignore[attr-defined]
# After so many calls in which the user's code has seen no bf16, a model may be tried in float32.
_UNSEEN_CALLS, _FOR_GOOD = 8, 1 << 40
_CALLS_LEFT = "calls that must run under autocast"


class Autocast:
    """Intercepting functions takes time, so the loop and backward are watched only if need be."""

    def __init__(self, job: Job, dtype: torch.dtype) -> None:
        self._job, self._dtype = job, dtype
        self._fallback = Float32Fallback()
        self._loop = LoopMode(self._outside)
        # What the running model call has made.
        self._made: list[weakref.ref[Tensor]] = []
        # The low-precision tensors that calls have left in an attribute or with a hook. Once
        # there has been one, the loop may use it or what is computed from it.
        self._left_behind: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._watches_loop = False
        # The running model's, while it has calls left that must run under autocast.
        self._notes: dict[Any, Any] | None = None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        hooks = self._job.hooks
        hooks.calls.models.add(Order.AUTOCAST, self._call)
        hooks.calls.models.add(Order.FLOAT32_FALLBACK, self._intercepted)
        hooks.backward.add(Order.RECOMPUTED_AUTOCAST, self._backward)
        hooks.calls.keeps_autocast = self._is_kept
        try:
            yield
        finally:
            self._loop.end()
            self._fallback.mirrors.end()
            self._widen_kept_state()

    def _is_kept(self, module: nn.Module) -> bool:
        if not self._job.hooks.calls.about(module).has_parameters:
            return False
        left = self._job.notes_on(module).get(_CALLS_LEFT, _UNSEEN_CALLS)
        return left > 0 or self._dtype is not torch.bfloat16

    def _call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if may_run_again():
            self._job.warn(
                "A model is called from inside `checkpoint` or the like, which repeats the call "
                "out of autocast's reach, so it runs in float32. Checkpoint inside `forward` "
                "instead."
            )
            self._job.hooks.calls.worked = True  # the next call may be within reach
            return proceed(module, args, kwargs)
        if self._watches_loop:
            torch_private.remove_function_mode(self._loop)
        notes = self._job.notes_on(module)
        left = notes.get(_CALLS_LEFT, _UNSEEN_CALLS)
        notes[_CALLS_LEFT] = max(left - 1, 0)
        self._notes = notes if 0 < left <= _UNSEEN_CALLS else None
        try:
            # For each call: around the loop, autocast would keep its first copy of the weights.
            with torch.autocast("cpu", dtype=self._dtype):
                output = proceed(module, args, kwargs)
            self._fallback.mirrors.end()
            output = pytree.map_tensors(self._widened, output, objects=True)
            return output
        finally:
            self._job.hooks.calls.worked = True
            self._watch_the_loop_if_needed()
            if self._watches_loop:
                notes[_CALLS_LEFT] = _FOR_GOOD

    def _widened(self, tensor: Tensor) -> Tensor:
        is_ours = tensor.dtype is self._dtype or (tensor.dtype in WIDER and tensor.is_complex())
        return tensor.to(WIDER[tensor.dtype]) if is_ours else tensor

    def _watch_the_loop_if_needed(self) -> None:
        made, self._made = self._made, []
        if left := [each() for each in filter(_is_left_behind, made)]:
            self._left_behind.update({id(each): each for each in left})
            self._watches_loop = True
        if self._watches_loop:
            torch_private.add_outermost_function_mode(self._loop)

    def _widen_kept_state(self) -> None:
        """A later plain call would refuse it. What autograd still holds must keep its dtype."""
        for tensor in [*self._left_behind.values()]:
            if tensor.requires_grad or torch_private.native_owners(tensor) > 1:
                continue
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = self._widened(tensor.data)

    def _intercepted(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if may_run_again():
            return proceed(module, args, kwargs)
        functions = self._job.hooks.calls.functions
        try:
            self._fallback.is_recorded = Order.SPLIT in functions
            with functions.adding(Order.AUTOCAST, self._inside):
                output = proceed(module, args, kwargs)
            if Order.GRAPH not in functions:
                return output
            # While they are deferred, the outputs need never be rounded.
            widened = functools.partial(_recorded_as_float32, functions.around(call_function))
            return pytree.map_tensors(widened, output, objects=True)
        finally:
            self._fallback.is_recorded = False

    def _inside(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if self._notes is not None and function in _SHOW_THE_DTYPE and _is_seen(args[0]):
            self._notes[_CALLS_LEFT], self._notes = _FOR_GOOD, None
        if function in _METADATA:
            return proceed(function, args, kwargs)
        output = self._fallback.function(proceed, function, args, kwargs)
        if isinstance(output, Tensor):
            self._made.append(weakref.ref(output))
        elif isinstance(output, (tuple, list)):
            self._made += map(weakref.ref, pytree.operands((output,), {}))
        return output

    def _outside(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return proceed(function, args, kwargs)
        return self._fallback.function(proceed, function, args, kwargs)

    def _backward(self, proceed: backward.Proceed, request: backward.Request) -> Any:
        if self._watches_loop or self._fallback.is_needed_in_backward:
            proceed = functools.partial(_within, LoopMode(self._outside), proceed)
        if self._job.hooks.calls.inside:  # autocast would mix the dtypes in PyTorch's formulas
            return _within(torch.autocast("cpu", enabled=False), proceed, request)
        return proceed(request)


def _is_seen(tensor: Tensor) -> bool:
    """Whether it has a low precision, and the caller is the user's own code."""
    return tensor.dtype in WIDER and usercode.is_user_file(
        usercode.calling_line().rpartition(":")[0]
    )


def _recorded_as_float32(run: Proceed, tensor: Tensor) -> Tensor:
    is_ours = deferred.pending(tensor) and tensor.dtype is torch.bfloat16
    return run(Tensor.float, (tensor,), {}) if is_ours else tensor


def _within(context: Any, proceed: backward.Proceed, request: backward.Request) -> Any:
    with context:
        return proceed(request)


def _is_left_behind(reference: weakref.ref[Tensor]) -> bool:
    """Whether it has a low precision, and more holders than autograd."""
    tensor = reference()
    if tensor is None or tensor.dtype not in WIDER:
        return False
    return torch_private.native_owners(tensor) == 1 or sys.getrefcount(tensor) > _unheld_count()


@functools.cache
def _unheld_count() -> int:
    """The reference count of a local tensor that C++ holds too. Versions differ on it."""
    with torch.inference_mode(False):
        owner, tensor = torch.empty(0), torch.empty(0)
        owner.grad = tensor
    return sys.getrefcount(tensor)
