"""BatchNorm over all the workers' rows, built from our kernels where they fit, else PyTorch's."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.comm.group import Group
from nano_accel.hooks.calls import Args, Calls, Kwargs
from nano_accel.kernels import native, normalisation
from nano_accel.parallel.rows import summed

_BACKWARD = "BatchNorm's backward"


class Call(NamedTuple):
    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


def training_call(function: Any, args: Args, kwargs: Kwargs) -> Call | None:
    """The arguments, if this is a BatchNorm that takes statistics from its input."""
    if function is F.batch_norm:
        call = Call(*args, **kwargs)
    elif function is torch.batch_norm and len(args) == 9:
        call = Call(args[0], args[3], args[4], args[1], args[2], *args[5:8])
    else:
        return None
    return call if call.training else None


def over_workers(call: Call, group: Group, calls: Calls) -> Tensor:
    x = call.input
    ours = F.batch_norm in calls.kernels and normalisation.fits(x, call.weight, call.bias)
    ours = ours and native.library("normalisation") is not None
    dtype = torch.promote_types(x.dtype, torch.float32)
    with torch.no_grad():
        count, mean, variance = _statistics(x, dtype, group, ours)
        if call.running_mean is not None and call.running_var is not None:
            # Through `data`: the plain kernel leaves their versions alone too.
            unbiased = variance * (count / max(count - 1, 1))
            for running, new in ((call.running_mean, mean), (call.running_var, unbiased)):
                running.data.lerp_(new.to(running.dtype), call.momentum)
    weight = x.new_ones(x.shape[1], dtype=dtype) if call.weight is None else call.weight.to(dtype)
    bias = None if call.bias is None else call.bias.to(dtype)
    return _Normalise.apply(x, weight, bias, mean, variance, count, call.eps, group, ours)


def _statistics(
    x: Tensor, dtype: torch.dtype, group: Group, ours: bool
) -> tuple[float, Tensor, Tensor]:
    channels = x.shape[1]
    own: Any
    if ours:
        own = normalisation.statistics(x)
    else:
        # Given running statistics in float32, the kernel computes in float32 for bf16 too.
        unused = x.new_zeros(2, channels, dtype=dtype)
        own = torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)
    table = torch.empty(group.size, 3, channels, dtype=torch.float64)
    row = table[group.rank]
    row[0], row[1], row[2] = x.numel() // channels, own[0], own[1]
    group.fill(table.unbind(), "BatchNorm's statistics")
    counts, means, variances = table[: group.active].unbind(1)
    count = counts[:, 0].sum().item()
    shares = counts / count
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square_())).sum(0)
    return count, mean.to(dtype), variance.to(dtype)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        count: float,
        eps: float,
        group: Group,
        ours: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.count, ctx.eps, ctx.group = count, eps, group
        ctx.statistics = torch.stack([mean, variance]) if ours else None
        if ours:
            return normalisation.normalised(x, ctx.statistics, weight, bias, eps)
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        way = _differentiable_backward if torch.is_grad_enabled() else _fast_backward
        if ctx.statistics is not None and native.can_take(grad):
            way = _our_backward
        grad_x, grad_weight, grad_bias = way(ctx, grad)
        return grad_x, grad_weight, grad_bias if ctx.needs_input_grad[2] else None, *[None] * 6


def _our_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, _, _ = ctx.saved_tensors
    x, grad = native.as_image(x), native.as_image(grad)
    sums = normalisation.slopes(x, grad, ctx.statistics, ctx.eps)
    grad_weight, grad_bias = sums[0].clone(), sums[1].clone()
    ctx.group.sum([sums], _BACKWARD, 1 / ctx.count)
    if ctx.group.idle:
        return torch.zeros_like(x), grad_weight, grad_bias
    grad_x = normalisation.propagated(x, grad, ctx.statistics, weight, sums, 1, ctx.eps)
    return grad_x, grad_weight, grad_bias


def _fast_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, mean, variance = ctx.saved_tensors
    if grad.stride() != x.stride():  # the fast kernel needs both in one layout
        grad = torch.empty_like(x).copy_(grad)
    _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward.default(
        grad, x, weight, mean, variance, None, None, False, ctx.eps, [False, True, True]
    )
    sums = torch.stack([grad_weight, grad_bias])
    ctx.group.sum([sums], _BACKWARD, 1 / ctx.count)
    if ctx.group.idle:
        return torch.zeros_like(x), grad_weight, grad_bias
    scale = weight * (variance + ctx.eps).rsqrt_()
    slope, shift = sums.mul_(-scale)
    grad_x = torch.native_batch_norm(x, slope, shift, mean, variance, False, 0.0, ctx.eps)[0]
    return grad_x.addcmul_(grad, _by_channel(scale, x).to(x.dtype)), grad_weight, grad_bias


def _differentiable_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, _, _ = ctx.saved_tensors
    dims = [0, *range(2, x.dim())]
    counts = not ctx.group.idle

    def mean(tensor: Tensor) -> Tensor:
        return _by_channel(summed(tensor.sum(dims) * counts, ctx.group, 1 / ctx.count), x)

    wide, grad = x.to(weight.dtype), grad.to(weight.dtype)
    centred = wide - mean(wide)
    inverse = (mean(centred.square()) + ctx.eps).rsqrt()
    normal = centred * inverse
    grad_x = _by_channel(weight, x) * inverse * (grad - mean(grad) - normal * mean(grad * normal))
    return (grad_x * counts).to(x.dtype), (grad * normal).sum(dims), grad.sum(dims)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))
