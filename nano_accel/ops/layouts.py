"""Prepares tensors for the native library's kernels."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nano_accel.ir.strides import dense_strides, is_dense
from nano_accel.system import autograd, native_library, torch_private

DTYPES = (torch.float32, torch.bfloat16)
# Most kernels need a multiple of this many channels.
CHANNELS = 16
# By the number of dimensions: for images, and for volumes.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def as_floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def is_bf16(tensor: Tensor) -> bool:
    return tensor.dtype is torch.bfloat16


def is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    if tensor.dtype is torch.float32 and is_dense(tensor.shape, tensor.stride()):
        return bool(native_library.call("are_finite", tensor, tensor.numel()))
    # The sum is the quickest test, but it can overflow.
    return bool(tensor.detach().sum().isfinite()) or bool(tensor.isfinite().all())


def is_image(tensor: Tensor) -> bool:
    """Whether the kernels can read it as it is."""
    return (
        tensor.dim() == 4
        and tensor.dtype in DTYPES
        and tensor.shape[1] % CHANNELS == 0
        and tensor.shape[2:] != (1, 1)  # that would be NCHW too, and our result would not
        and tensor.is_contiguous(memory_format=torch.channels_last)
    )


@functools.lru_cache(maxsize=1024)
def nhwc_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


def as_image(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous(memory_format=CHANNELS_LAST[tensor.dim()])


def new_image(like: Tensor, *shape: int) -> Tensor:
    layout = CHANNELS_LAST[len(shape)]
    return torch.empty(shape, dtype=like.dtype, device="cpu", memory_format=layout)


def can_take(gradient: Tensor) -> bool:
    """Not where the backward is differentiated or observed, or is given a batch of gradients."""
    is_seen = torch.is_grad_enabled() or torch_private.is_observed()
    return not is_seen and torch_private.has_memory(gradient)


def channels_last(tensor: Tensor) -> Tensor:
    """A tensor of any rank with dimension 1 innermost. Its gradient returns to its own layout."""
    is_image = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    if is_image or tensor.movedim(1, -1).is_contiguous():
        return tensor
    return Relaid.apply(tensor, lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1))


def with_contiguous_gradient(tensor: Tensor) -> Tensor:
    return (
        Relaid.apply(tensor, None) if tensor.requires_grad and torch.is_grad_enabled() else tensor
    )


class Relaid(autograd.Function):
    """The tensor itself, or `copy` of it. If the tensor is contiguous, so is its gradient.

    It shares the original's version counter. So where it is saved, a change to the original
    before backward is an error, as in plain.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, copy: Callable[[Tensor], Tensor] | None) -> Tensor:
        alias, ctx.is_contiguous = tensor.detach(), tensor.is_contiguous()
        if copy is not None:
            if alias.is_inference() or torch.is_inference_mode_enabled():
                return copy(alias).detach()
            alias.data = copy(alias)
        return alias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.contiguous() if ctx.is_contiguous else grad, None


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """It takes the tensor's place in autograd's graph."""
    return Relaid.apply(tensor, lambda _: values)


def follow(output: Tensor, source: Tensor, update: Callable[[Tensor], object]) -> None:
    """For an operator that has saved a copy or a view of `source`, where plain's saves `source`.

    The user may overwrite or replace its values through `.data` or NumPy, and plain's backward
    reads the new ones. So `update` is given them, just before the backward of `output`.
    """
    if output.grad_fn is None or source.is_inference():
        return
    # Weakly, since a change in place may make `source` depend on `output`.
    held = [(weakref.ref(source), source.detach(), update)]

    def before_backward(_: Any) -> None:
        with torch_private.hidden_from_others():
            for reference, alias, update in held:
                update(alias if (own := reference()) is None else own.detach())
        if not torch_private.retains_graph():
            held.clear()

    output.grad_fn.register_prehook(before_backward)


def following(output: Tensor, source: Tensor, copy: Tensor) -> Tensor:
    """The result of an operator that has saved `copy`, which is `source` in another layout."""
    if copy is not source and not torch.is_autocast_enabled("cpu"):  # there plain saves a copy too
        follow(output, source, copy.data.copy_)
    return output


def follow_view(
    output: Tensor, source: Tensor, view: Tensor, make: Callable[[Tensor], Tensor] = Tensor.detach
) -> None:
    """A view sees writes by itself, but not that `source.data` is replaced."""
    if view is not source:
        follow(output, source, lambda values: setattr(view, "data", make(values)))
