"""`batch_norm` and `group_norm` of NHWC images, where PyTorch's kernels round too much.

The stages are separate, so that synchronised BatchNorm can all-gather the sums in between.
"""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.ops import layouts
from nano_accel.ops.candidates import Candidates, Operator, are_plain
from nano_accel.ops.fallback import recomputed
from nano_accel.system import native_library

# Below this, PyTorch's NCHW kernel is faster, with its copies.
_FEWEST_VALUES = 1 << 14


def batch_norm_candidates(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Candidates | None:
    if not (fits(input, running_mean, running_var, weight, bias) and _are_numbers(momentum, eps)):
        return None
    running = [each for each in (running_mean, running_var) if each is not None]
    if len(running) == 1 or not (training or running) or any(t.requires_grad for t in running):
        return None
    if eps <= 0 or not sums_pixels(input, running_mean, running_var, weight, bias, training):
        return None

    def ours(*operands: Any) -> Tensor:
        return _BatchNorm.apply(*operands, training, momentum, eps)

    operands = input, weight, bias, running_mean, running_var
    return Candidates("", operands, {"ours": ours}, {"ours"})


def sums_pixels(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    **others: Any,
) -> bool:
    """Whether this `batch_norm`, or its backward, adds up anything."""
    learns = any(getattr(each, "requires_grad", False) for each in (weight, bias))
    return training or (learns and torch.is_grad_enabled())


def group_norm_candidates(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Candidates | None:
    if not (fits(input, weight, bias) and _are_numbers(eps) and type(num_groups) is int):
        return None
    if num_groups < 1 or input.shape[1] % num_groups or eps <= 0:
        return None

    def ours(*operands: Any) -> Tensor:
        return _GroupNorm.apply(*operands, num_groups, eps)

    return Candidates("", (input, weight, bias), {"ours": ours}, {"ours"})


def fits(x: Tensor, *by_channel: Tensor | None) -> bool:
    if x.numel() < _FEWEST_VALUES or x.dim() != 4 or not are_plain(x, *by_channel):
        return False
    # With one channel or one pixel it would be NCHW too, and our result would not.
    if x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last):
        return False
    shape = (x.shape[1],)
    return all(
        each is None or (each.dtype, each.shape, each.stride()) == (torch.float32, shape, (1,))
        for each in by_channel
    )


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, (int, float)) for value in values)


def statistics(x: Tensor, mean: Any = None, variance: Any = None, momentum: float = 0) -> Tensor:
    """Each channel's mean and variance, as two rows. It updates the running ones, if given."""
    found = layouts.floats(2, x.shape[1])
    _call("norm_statistics", 1, x, 1, found, (mean, variance, momentum))
    return found


def merged(
    parts: Sequence[bytes], counts: Sequence[int], mean: Any, variance: Any, momentum: float
) -> Tensor:
    """As `statistics`, of a whole whose parts have these statistics and numbers of pixels."""
    channels = len(parts[0]) // (2 * torch.float32.itemsize)
    found, given = (
        layouts.floats(2, channels),
        (b"".join(parts), array.array("q", counts).tobytes()),
    )
    running = mean, variance, float(momentum)
    native_library.call("norm_merge_statistics", *given, len(parts), found, running, channels)
    return found


def normalised(x: Tensor, statistics: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """`statistics` is for the whole batch, or for each image."""
    y, images = layouts.new_image(x, *x.shape), statistics.shape[:-2].numel()
    _call("norm_forward", images, x, statistics, weight, bias, float(eps), y)
    return y


def affine_gradients(x: Tensor, grad: Tensor, statistics: Tensor, eps: float) -> Tensor:
    """The gradients of the weight and the bias, as two rows."""
    found = layouts.floats(2, x.shape[1])
    _call("norm_backward_affine", 1, x, grad, statistics, float(eps), found)
    return found


def input_gradient(
    x: Tensor, grad: Tensor, found: Tensor, weight: Any, parts: Tensor, count: int, eps: float
) -> Tensor:
    """BatchNorm's, given the `affine_gradients` of each part of all the `count` pixels."""
    grad_x, sums = layouts.new_image(x, *x.shape), (parts, parts.shape[:-2].numel(), float(count))
    _call("batch_norm_backward", 1, x, grad, found, weight, *sums, float(eps), grad_x)
    return grad_x


def _call(stage: str, images: int, x: Tensor, *arguments: Any) -> None:
    channels = x.shape[1]
    shape = images, x.numel() // images // channels, channels, layouts.is_bf16(x)
    native_library.call(stage, x, *arguments, shape)


def _rows(gradients: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [gradients[row].clone() if wanted[row] else None for row in range(2)]


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, *others: Any) -> Tensor:
        mean, variance, ctx.training, momentum, ctx.eps = others
        found = statistics(x, mean, variance, momentum) if ctx.training else torch.stack(others[:2])
        ctx.save_for_backward(x, weight, mean, variance, found)
        return normalised(x, found, weight, bias, ctx.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, *running, found), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if not ctx.training:  # as in PyTorch, it reads the statistics as they are now
            found = torch.stack(running)
        if not layouts.can_take(grad):
            saved = *running, found[0], (found[1] + ctx.eps).rsqrt(), ctx.training, ctx.eps
            plain = torch.ops.aten.native_batch_norm_backward(grad, x, weight, *saved, wanted)
            return *plain, *[None] * 5
        x, grad, grad_x = layouts.as_image(x), layouts.as_image(grad), None
        sums = affine_gradients(x, grad, found, ctx.eps)
        if wanted[0] and ctx.training:
            grad_x = input_gradient(x, grad, found, weight, sums, x.numel() // x.shape[1], ctx.eps)
        elif wanted[0]:
            found[0] = 0
            grad_x = normalised(grad, found, weight, None, ctx.eps)
        return grad_x, *_rows(sums, wanted[1:]), *[None] * 5


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> Tensor:
        found, ctx.size, ctx.eps = layouts.floats(len(x), 2, x.shape[1]), x.shape[1] // groups, eps
        _call("norm_statistics", len(x), x, ctx.size, found, (None, None, 0))
        ctx.save_for_backward(x, weight, found)
        return normalised(x, found, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, found), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if not layouts.can_take(grad):
            # The gradients don't depend on the bias.
            bias = torch.zeros_like(found[0, 0]) if wanted[2] else None

            def plain(x: Tensor, weight: Any, bias: Any) -> Tensor:
                return torch.group_norm(x, x.shape[1] // ctx.size, weight, bias, ctx.eps)

            return *recomputed(plain, (x, weight, bias), wanted, grad), None, None
        x, grad, sums = layouts.as_image(x), layouts.as_image(grad), layouts.floats(2, x.shape[1])
        grad_x = layouts.new_image(x, *x.shape) if wanted[0] else None
        given = grad, found, weight, ctx.size, float(ctx.eps)
        _call("group_norm_backward", len(x), x, *given, sums, grad_x)
        return grad_x, *_rows(sums, wanted[1:]), None, None


OPERATORS = [
    Operator(
        "batch_norm",
        F.batch_norm,
        batch_norm_candidates,
        "BatchNorm of NHWC images runs in our own kernel",
    ),
    Operator(
        "group_norm",
        F.group_norm,
        group_norm_candidates,
        "GroupNorm of NHWC images runs in our own kernel",
    ),
]
