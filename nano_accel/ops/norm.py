"""`batch_norm` and `group_norm` of NHWC images, where PyTorch's kernels round too much."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.ops import layouts
from nano_accel.ops.candidates import Candidates, Operator, are_plain
from nano_accel.ops.fallback import recomputed
from nano_accel.ops.norm_stages import Layer, Stages
from nano_accel.system import autograd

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


def _gradients(ctx: Any, x: Tensor, weight: Any, found: Tensor, grad: Tensor) -> tuple[Any, ...]:
    """Those of `x`, the weight and the bias. `found` has the statistics."""
    stages, wanted, variance = ctx.stages, ctx.needs_input_grad, found[0, 1]
    layer = Layer(x, stages.coefficients(found, variance, weight, None, ctx.eps))
    sums, _, grad = stages.gradient_sums(layer, grad.resolve_neg())
    *affine, corrections = stages.corrections(variance, weight, ctx.eps, sums)
    corrections = corrections if ctx.training else None
    grad_x = stages.input_gradient(layer, grad, corrections) if wanted[0] else None
    return grad_x, *(each if wanted[place] else None for place, each in enumerate(affine, 1))


def _normalised(ctx: Any, x: Tensor, weight: Any, bias: Any, found: Tensor) -> Tensor:
    coefficients = ctx.stages.coefficients(found, found[0, 1], weight, bias, ctx.eps)
    return ctx.stages.forward(Layer(x, coefficients), x.dtype)


class _BatchNorm(autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, *others: Any) -> Tensor:
        (*running, ctx.training, momentum, ctx.eps), ctx.stages = others, Stages(x.shape)
        if ctx.training:
            found = ctx.stages.statistics(x, (*running, momentum))
        else:
            found = torch.stack(running)[None]
        ctx.save_for_backward(x, weight, *running, found)
        return _normalised(ctx, x, weight, bias, found)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, *running, found), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if not ctx.training:  # as in PyTorch, it reads the statistics as they are now
            found = torch.stack(running)[None]
        if not layouts.can_take(grad):
            saved = *running, found[0, 0], (found[0, 1] + ctx.eps).rsqrt(), ctx.training, ctx.eps
            plain = torch.ops.aten.native_batch_norm_backward(grad, x, weight, *saved, wanted)
            return *plain, *[None] * 5
        return *_gradients(ctx, x, weight, found, grad), *[None] * 5


class _GroupNorm(autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> Tensor:
        ctx.stages, ctx.groups, ctx.eps, ctx.training = Stages(x.shape, groups), groups, eps, True
        ctx.save_for_backward(x, weight, found := ctx.stages.statistics(x))
        return _normalised(ctx, x, weight, bias, found)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, found), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if not layouts.can_take(grad):
            # The gradients don't depend on the bias.
            bias = torch.zeros_like(found[0, 0]) if wanted[2] else None

            def plain(x: Tensor, weight: Any, bias: Any) -> Tensor:
                return torch.group_norm(x, ctx.groups, weight, bias, ctx.eps)

            return *recomputed(plain, (x, weight, bias), wanted, grad), None, None
        return *_gradients(ctx, x, weight, found, grad), None, None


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
