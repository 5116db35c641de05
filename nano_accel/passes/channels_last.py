"""Runs convolutions, and the layers between them, in NHWC, which oneDNN's fast kernels read."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from nano_accel.autotune import Tuner, magnitude, timer, with_mode
from nano_accel.config.flags import Config
from nano_accel.engine.job import Job
from nano_accel.hooks.calls import Args, Calls, Kwargs, Proceed, WeakTensorSet, can_replace
from nano_accel.hooks.chain import Order
from nano_accel.ops import convolution, interpolation, layouts, norm
from nano_accel.passes.interface import Pass
from nano_accel.passes.no_op_cache import NoOpCache
from nano_accel.system import autograd, native_library, pytree, torch_private

_NHWC = torch.channels_last
# A recorded call is laid out when its recording runs.
_RECORDERS = Order.SPLIT, Order.GRAPH
_CONVOLUTIONS = {F.conv2d, F.conv_transpose2d}
# Under "auto", a smaller convolution is not worth following the call for.
_FEWEST_MACS = 1 << 20
# The layers after a convolution gain from NHWC too, so NCHW must win by this much.
_LEAD = 1.5

# Functions whose values don't depend on the layout, and which return no view.
_INDIFFERENT = {
    getattr(owner, name + suffix)
    for names in (
        "add sub mul div neg cat concat clamp clone float __radd__ __rsub__ __rmul__ __truediv__",
        "__iadd__ __isub__ __imul__ pad dropout2d",
        "relu relu6 leaky_relu elu selu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh",
        "max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d",
    )
    for name in names.split()
    for suffix in ("", "_")
    for owner in (F, torch, Tensor)
    if hasattr(owner, name + suffix)
}
# These too, but only our kernels add up an NHWC image as exactly as PyTorch's do an NCHW one.
_NORMS = {F.batch_norm, F.group_norm}
_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")
}


class ChannelsLast(Pass):
    """Only activations change layout, and only inside a model call.

    Any function that could tell the difference, such as `view` or dropout, first gets the plain
    layout back. Weights keep theirs, so `p.view(-1)`, copies and saved files are as in plain.
    """

    name = "channels_last"

    def is_requested(self, config: Config) -> bool:
        return config.channels_last is True

    def skip_reason(self, job: Job) -> str | None:
        if job.config.channels_last is False:
            return "channels_last=False"
        if job.config.channels_last == "auto" and job.config.precision is torch.float64:
            return "oneDNN has no float64 kernels"
        return None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        calls, no_ops = job.hooks.calls, NoOpCache(job.hooks.calls)
        tuner = job.tuner if job.config.channels_last == "auto" else None
        convolving: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()

        def call(proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
            if module not in convolving:
                convolving[module] = _has_filters(module, any_dtype=tuner is None)
            is_ours = convolving[module] and not any(each in calls.functions for each in _RECORDERS)
            kind = no_ops.kind(module, args, kwargs) if is_ours else None
            if kind is None:
                return proceed(module, args, kwargs)
            if not (torch.backends.mkldnn.enabled and can_replace()):
                calls.worked = True  # the next call may be free to
                return proceed(module, args, kwargs)
            layout = _Layout(calls, tuner)
            with calls.functions.adding(Order.CHANNELS_LAST, layout.run):
                output = proceed(module, args, kwargs)
            layout.release(output)
            no_ops.worked = layout.was_used
            no_ops.ended(module, kind)
            if layout.was_used:
                job.report.count(self.name)
            return output

        calls.models.add(Order.CHANNELS_LAST, call)
        with job.reporting_use(
            self.name, lambda: job.why_no_kernels() or "no 2-D convolution gained"
        ):
            yield "convolutions and the layers between them run in NHWC"


def _has_filters(module: nn.Module, any_dtype: bool) -> bool:
    """oneDNN has no float64 kernels."""
    filters = (p for p in module.parameters() if nn.parameter.is_lazy(p) or p.dim() == 4)
    return any(any_dtype or each.dtype is not torch.float64 for each in filters)


class _Layout:
    """Follows, through one call, the tensors that are NHWC here and NCHW in the plain call."""

    def __init__(self, calls: Calls, tuner: Tuner | None) -> None:
        self._kernels, self._tuner, self.was_used = calls.kernels, tuner, False
        # What was read in NHWC, and so will get its gradient in NHWC.
        self._read = WeakTensorSet()
        self._converted, self._ever_nhwc = WeakTensorSet(), WeakTensorSet()
        self._addresses: dict[int, int] = {}

    def run(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if function in _METADATA or (function is Tensor.is_contiguous and _asks_nhwc(kwargs)):
            return proceed(function, args, kwargs)
        operands = pytree.operands(args, kwargs)
        converted = [tensor for tensor in operands if self._is_converted(tensor)]
        convolves = function in _CONVOLUTIONS and len(args) > 1 and args[0].dim() == 4
        convolves = convolves and convolution.is_safe_in_nhwc(*args, **kwargs)
        if not (converted or convolves):
            return proceed(function, args, kwargs)
        if not (
            (convolves or self._ignores_layout(function, args, kwargs))
            and all(tensor in self._converted or _is_nchw(tensor) for tensor in operands)
            and can_replace()
            and "memory_format" not in kwargs
            and (converted or self._is_worth_converting(function, args, kwargs))
        ):
            for tensor in converted:
                self._restore(tensor)
            return proceed(function, args, kwargs)
        for tensor in converted:
            self._read.add(tensor)
        aliases = []
        if convolves:
            self.was_used = True
            is_nhwc = args[0] in self._converted and args[0].is_contiguous(memory_format=_NHWC)
            source, weight = args[:2]
            args = (source if is_nhwc else _to_nhwc(source), self._shielded(args[1]), *args[2:])
            aliases = [(weight, args[1])]
        elif len(converted) < len(operands) and function not in _NORMS:
            kept, given = int(_is_in_place(function)), pytree.operands(args, {})
            args = (*args[:kept], *pytree.map_tensors(self._shielded, args[kept:]))
            aliases = [*zip(given, pytree.operands(args, {}), strict=True)]
        output = proceed(function, args, kwargs)
        if convolves:
            output = layouts.following(output, source, args[0])
        for own, alias in aliases if isinstance(output, Tensor) else ():
            layouts.follow_view(output, own, alias)
        is_new = isinstance(output, Tensor) and not any(output is t for t in operands)
        if is_new and torch_private.base_of(output) is None:
            self._mark(output)
        elif is_new or isinstance(output, tuple):
            output = pytree.map_tensors(_nchw_copy, output)
        return output

    def release(self, output: Any) -> None:
        """Restores what outlives the call. Copying what only autograd holds would be wasted."""
        for tensor in pytree.tensors(output, objects=True):
            self._is_converted(tensor)
        for tensor, holders in _holders(self._converted):
            if torch_private.native_owners(tensor) == 1 or holders >= _holders_of_a_kept_tensor():
                self._restore(tensor)

    def _ignores_layout(self, function: Any, args: Args, kwargs: Kwargs) -> bool:
        if function in _INDIFFERENT:
            return True
        if function is F.interpolate:
            return interpolation.ignores_layout(*args, **kwargs)
        if function is F.batch_norm and not norm.sums_pixels(*args, **kwargs):
            return True
        ours = self._kernels.get(function) if function in _NORMS else None
        return bool(ours and ours.candidates(*args, **kwargs) and native_library.loaded())

    def _shielded(self, tensor: Any) -> Any:
        """An NCHW operand of a function that runs in NHWC must still get an NCHW gradient."""
        if tensor in self._converted or not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        return _NchwGradient.apply(tensor, False) if tensor.dim() > 2 else tensor

    def _is_worth_converting(self, function: Any, args: Args, kwargs: Kwargs) -> bool:
        if self._tuner is None:
            return True
        x, weight = args[:2]
        if weight.dim() != 4 or len(x) * x.shape[2:].numel() * weight.numel() < _FEWEST_MACS:
            return False

        def plain(*operands: Any) -> Tensor:
            return function(*operands, **kwargs)

        def measure() -> str:
            images = (_to_nhwc(x), *args[1:])
            steps = {"NHWC": timer.step_of(plain, images), "NCHW": timer.step_of(plain, args)}
            return timer.fastest(steps, _LEAD)

        size = "x".join(str(magnitude(side)) for side in (len(x), *x.shape[2:]))
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        key = f"layout for {function.__name__} {[*weight.shape]} on {size} {dtype}"
        return self._tuner.choose(with_mode(key, args), ("NHWC", "NCHW"), measure) == "NHWC"

    def _is_converted(self, tensor: Tensor) -> bool:
        base = torch_private.base_of(tensor)
        # An `autograd.Function` that returns its input makes a view without our seeing it.
        if base in self._ever_nhwc and tensor.data_ptr() == self._addresses[id(base)]:
            if tensor not in self._converted:
                _give_nchw_gradient(tensor)
            self._converted.add(tensor)
        return tensor in self._converted

    def _mark(self, tensor: Tensor) -> None:
        self._converted.add(tensor)
        self._ever_nhwc.add(tensor)
        self._addresses[id(tensor)] = tensor.data_ptr()

    def _restore(self, tensor: Tensor) -> None:
        # In place, so that a later write through a view still reaches this tensor.
        self._converted.discard(tensor)
        tensor.data = _nchw_copy(before := tensor.data)
        if torch_private.other_views(before):  # its operator has saved it
            layouts.following(tensor, tensor, before)
        if tensor in self._read:
            _give_nchw_gradient(tensor)


def _holders(marks: WeakTensorSet) -> list[tuple[Tensor, int]]:
    return [(tensor, sys.getrefcount(tensor)) for tensor in marks]


@functools.cache
def _holders_of_a_kept_tensor() -> int:
    """The count for a tensor with one holder in Python and one in C++. Versions differ on it."""
    marks = WeakTensorSet()
    with torch.inference_mode(False):
        owner, kept = torch.empty(0), [torch.empty(0)]
        owner.grad = kept[0]
    marks.add(kept[0])
    return _holders(marks)[0][1]


def _asks_nhwc(kwargs: Kwargs) -> bool:
    return kwargs.get("memory_format") is _NHWC


def _is_nchw(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.dim() > 4:
        return False
    if tensor.is_inference() and torch.is_grad_enabled():  # PyTorch refuses to save it
        return False
    # With one channel or one pixel, only the strides tell which layout PyTorch takes it for.
    return tensor.dim() < 4 or tensor.stride()[1:] == (tensor.shape[2:].numel(), tensor.shape[3], 1)


def _nchw_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _is_in_place(function: Any) -> bool:
    name = function.__name__
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _to_nhwc(tensor: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return tensor.clone(memory_format=_NHWC)
    return _NchwGradient.apply(tensor, True)


def _give_nchw_gradient(tensor: Tensor) -> None:
    """For whoever can see this tensor's gradient: a hook, a custom backward or `autograd.grad`."""
    if tensor.grad_fn is not None:
        tensor.register_hook(_as_nchw)


@unserializable_hook
def _as_nchw(grad: Tensor | None) -> Tensor | None:
    return grad if grad is None or _is_nchw(grad) else _nchw_copy(grad)


class _NchwGradient(autograd.Function):
    """The tensor itself, or a copy in NHWC, whose gradient is NCHW.

    It shares the original's version counter. So where it is saved, a change to the original
    before backward is an error, as in plain.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, converts: bool) -> Tensor:
        alias = tensor.detach()
        if converts:
            alias.data = tensor.clone(memory_format=_NHWC)
        return alias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        return _as_nchw(grad), None
