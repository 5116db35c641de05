"""SyncBatchNorm over all the workers' shards, with our kernels where they fit, else PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.distributed.comm import tensor_bytes
from nano_accel.distributed.comm.all_reduce import all_reduced
from nano_accel.engine.job import Join
from nano_accel.hooks.calls import Args, Calls, Kwargs
from nano_accel.ops import layouts, norm, norm_stages
from nano_accel.ops.norm_stages import Layer, Stages
from nano_accel.system import autograd, native_library


class Peers(Protocol):
    """The part of a `Group` that a first derivative needs."""

    size: int

    def all_gather_object(self, value: Any, purpose: str) -> list[Any]: ...


class Call(NamedTuple):
    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @property
    def options(self) -> dict[str, Any]:
        """All but the input."""
        return dict(zip(self._fields[1:], self[1:], strict=True))


def training_call(function: Any, args: Args, kwargs: Kwargs) -> Call | None:
    """The arguments, if this is a BatchNorm that takes statistics from its input."""
    if function is F.batch_norm:
        call = Call(*args, **kwargs)
    elif function is torch.batch_norm and len(args) == 9:
        call = Call(args[0], args[3], args[4], args[1], args[2], *args[5:8])
    else:
        return None
    return call if call.training else None


def layer_names(modules: Sequence[nn.Module]) -> dict[int, str]:
    """By the ids of the norms' running means and weights."""
    norms = [each for each in modules if hasattr(each, "running_mean")]
    tensors = (
        (n, getattr(each, name, None))
        for n, each in enumerate(norms, 1)
        for name in ("running_mean", "weight")
    )
    return {id(x): f"norm {number} of the model" for number, x in tensors if x is not None}


class WholeBatch:
    """As `fused_norm.Batch`, for one call of one layer.

    Each collective names the layer, so workers that are at different ones raise, and never mix.
    """

    def __init__(self, layer: str, group: Peers, calls: Calls, join: Join) -> None:
        self.layer, self.group, self.join, self._calls = layer, group, join, calls
        self._found: tuple[Tensor, int] | None = None

    def normalise(self, x: Tensor, **arguments: Any) -> Tensor:
        call = Call(x, **arguments)
        running = call.running_mean, call.running_var
        ours = F.batch_norm in self._calls.kernels and norm.fits(
            x, call.weight, call.bias, *running
        )
        ours = ours and native_library.loaded() is not None
        channels, dtype = x.shape[1], torch.promote_types(x.dtype, torch.float32)
        own = Stages(x.shape).statistics(x)[0] if ours else _statistics(x, dtype)
        moments, count = self.moments(own, x.numel() // channels, *running, call.momentum, ours)
        weight = x.new_ones(channels, dtype=dtype) if call.weight is None else call.weight.to(dtype)
        bias = None if call.bias is None else call.bias.to(dtype)
        return _Normalise.apply(x, weight, bias, moments, count, call.eps, self, ours)

    def moments(
        self, own: Tensor, count: int, mean: Any, variance: Any, momentum: float, ours: bool = True
    ) -> tuple[Tensor, int]:
        """They are exchanged once, though one worker may compute the layer again."""
        if self._found is None:
            if mean is None or variance is None:
                mean = variance = None
            summaries = self.group.all_gather_object(
                (ours, count, tensor_bytes.as_bytes(own)),
                f"BatchNorm's statistics ({self.layer}, {own.shape[1]} of {own.dtype})",
            )
            _, counts, parts = zip(*summaries[: self.group.size - self.join.joined], strict=True)
            # Workers with fewer rows may not use our kernel, and all must round alike.
            if all(each for each, _, _ in summaries):
                self._found = (
                    norm_stages.merged(parts, counts, mean, variance, momentum),
                    sum(counts),
                )
            else:
                self._found = (
                    _merged(parts, counts, own.dtype, (mean, variance), momentum),
                    sum(counts),
                )
        return self._found

    def total(self, sums: Tensor) -> Tensor:
        """Of every worker's. The collective is the same whichever kernel each one takes."""
        purpose = f"BatchNorm's backward ({self.layer}, {sums.shape[1]})"
        parts = self.group.all_gather_object(tensor_bytes.as_bytes(sums), purpose)
        stacked = torch.frombuffer(bytearray().join(parts), dtype=sums.dtype)
        return stacked.view(-1, *sums.shape).sum(0)


def _statistics(x: Tensor, dtype: torch.dtype) -> Tensor:
    # Given running statistics in float32, the kernel computes in float32 for bf16 too.
    unused = x.new_zeros(2, x.shape[1], dtype=dtype)
    own = torch.batch_norm_update_stats(x.detach(), unused[0], unused[1], 0.0)
    return torch.stack(own).to(dtype)


def _merged(
    parts: Sequence[bytes], counts: Sequence[int], dtype: torch.dtype, running: Any, momentum: float
) -> Tensor:
    table = torch.frombuffer(bytearray().join(parts), dtype=dtype).double()
    (means, variances), count = table.view(len(parts), 2, -1).unbind(1), sum(counts)
    fractions = table.new_tensor([[each / count] for each in counts])
    mean = (fractions * means).sum(0)
    variance = (fractions * (variances + (means - mean).square_())).sum(0)
    if running[0] is not None:
        unbiased = variance * (count / max(count - 1, 1))
        # Through `data`: the plain kernel leaves their versions alone too.
        for kept, new in zip(running, (mean, unbiased), strict=True):
            kept.data.lerp_(new.to(kept.dtype), momentum)
    return torch.stack([mean, variance]).to(dtype)


class _Normalise(autograd.Function):
    """`moments` is the mean and the variance, as two rows."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        moments: Tensor,
        count: int,
        eps: float,
        batch: WholeBatch,
        ours: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, moments)
        ctx.count, ctx.eps, ctx.batch, ctx.join, ctx.ours = count, eps, batch, batch.join, ours
        if ours:
            stages = Stages(x.shape)
            coefficients = stages.coefficients(moments, moments[1], weight, bias, eps)
            return stages.forward(Layer(x, coefficients), x.dtype)
        return torch.native_batch_norm(x, weight, bias, moments[0], moments[1], False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        implementation = _differentiable_backward if torch.is_grad_enabled() else _fast_backward
        if ctx.ours and layouts.can_take(grad):
            implementation = _our_backward
        grad_x, grad_weight, grad_bias = implementation(ctx, grad)
        return grad_x, grad_weight, grad_bias if ctx.needs_input_grad[2] else None, *[None] * 5


def _our_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, moments = ctx.saved_tensors
    stages, variance = Stages(x.shape), moments[1]
    layer = Layer(x, stages.coefficients(moments, variance, weight, None, ctx.eps))
    sums, _, grad = stages.gradient_sums(layer, grad.resolve_neg())
    grad_weight, grad_bias, _ = stages.corrections(variance, weight, ctx.eps, sums)
    totals = ctx.batch.total(torch.stack([grad_weight, grad_bias]))
    if ctx.join.is_joined:
        return torch.zeros_like(x), grad_weight, grad_bias
    given = totals, layer.coefficients, variance, ctx.eps, ctx.count
    corrections = norm_stages.whole_batch_corrections(*given)
    return stages.input_gradient(layer, grad, corrections), grad_weight, grad_bias


def _fast_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, (mean, variance) = ctx.saved_tensors
    if grad.stride() != x.stride():  # the fast kernel needs both in one layout
        grad = torch.empty_like(x).copy_(grad)
    _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward.default(
        grad, x, weight, mean, variance, None, None, False, ctx.eps, [False, True, True]
    )
    sums = ctx.batch.total(torch.stack([grad_weight, grad_bias])) / ctx.count
    if ctx.join.is_joined:
        return torch.zeros_like(x), grad_weight, grad_bias
    scale = weight * (variance + ctx.eps).rsqrt_()
    x_scale, shift = sums.mul_(-scale)
    grad_x = torch.native_batch_norm(x, x_scale, shift, mean, variance, False, 0.0, ctx.eps)[0]
    return grad_x.addcmul_(grad, _by_channel(scale, x).to(x.dtype)), grad_weight, grad_bias


def _differentiable_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, _ = ctx.saved_tensors
    dims = [0, *range(2, x.dim())]
    counts = not ctx.join.is_joined

    def mean(tensor: Tensor) -> Tensor:
        own = tensor.sum(dims) * counts
        return _by_channel(all_reduced(own, ctx.batch.group, 1 / ctx.count), x)

    wide, grad = x.to(weight.dtype), grad.to(weight.dtype)
    centred = wide - mean(wide)
    inverse = (mean(centred.square()) + ctx.eps).rsqrt()
    normal = centred * inverse
    grad_x = _by_channel(weight, x) * inverse * (grad - mean(grad) - normal * mean(grad * normal))
    return (grad_x * counts).to(x.dtype), (grad * normal).sum(dims), grad.sum(dims)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))
