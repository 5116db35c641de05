"""Ways to compute `batch_norm` on NHWC images while training.

Our kernel's stages are separate, so that workers can exchange their sums in between.
"""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.comm import raw
from nano_accel.kernels import native
from nano_accel.kernels.offer import Offer, Way, are_plain
from nano_accel.tuning import magnitude

_FEWEST_VALUES = 1 << 17


def offer(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Offer | None:
    if not (training and eps > 0 and fits(input, running_mean, running_var, weight, bias)):
        return None
    if (running_mean is None) != (running_var is None) or input.numel() == input.shape[1]:
        return None

    def usual(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any) -> Tensor:
        return F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)

    def ours(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any) -> Tensor:
        found = statistics(x, mean, variance, momentum)
        return _Normalise.apply(x, weight, bias, found, eps)

    question = f"batch norm of {input.shape[1]} on {magnitude(input.numel())} {input.dtype}"
    operands = input, weight, bias, running_mean, running_var
    ways: dict[str, Way] = {"PyTorch": usual, "ours": ours}
    return Offer(question, operands, ways, {"ours": ("normalisation",)}, written=2)


def fits(x: Tensor, *by_channel: Tensor | None) -> bool:
    if x.numel() < _FEWEST_VALUES or not (native.is_image(x) and are_plain(x, *by_channel)):
        return False
    shape = (x.shape[1],)
    return all(
        each is None or (each.dtype, each.shape, each.stride()) == (torch.float32, shape, (1,))
        for each in by_channel
    )


def statistics(x: Tensor, mean: Any = None, variance: Any = None, momentum: float = 0) -> Tensor:
    """Each channel's mean and variance, as two rows. It updates the running ones, if given."""
    found = native.floats(2, x.shape[1])
    _call("measure", x, found, mean, variance, float(momentum))
    return found


def merged(
    parts: Sequence[bytes], counts: Sequence[int], mean: Any, variance: Any, momentum: float
) -> Tensor:
    """As `statistics`, of a whole whose parts have these statistics and numbers of pixels."""
    channels = len(parts[0]) // (2 * torch.float32.itemsize)
    found, given = native.floats(2, channels), (b"".join(parts), array.array("q", counts).tobytes())
    running = mean, variance, float(momentum)
    native.call("normalisation", "merge", *given, len(parts), found, *running, channels)
    return found


def normalised(x: Tensor, statistics: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    y = native.new_image(x, *x.shape)
    _call("normalise", x, statistics, weight, bias, float(eps), y)
    return y


def slopes(x: Tensor, grad: Tensor, statistics: Tensor, eps: float) -> Tensor:
    """The gradients of the weight and the bias, as two rows."""
    found = native.floats(2, x.shape[1])
    _call("measure_slopes", x, grad, statistics, float(eps), found)
    return found


def propagated(
    x: Tensor, grad: Tensor, found: Tensor, weight: Any, parts: list[bytes], count: int, eps: float
) -> Tensor:
    """The gradient of `x`, given the `slopes` of each part of all the `count` pixels."""
    grad_x, sums = native.new_image(x, *x.shape), (b"".join(parts), len(parts), float(count))
    _call("propagate", x, grad, found, weight, *sums, float(eps), grad_x)
    return grad_x


def _call(stage: str, x: Tensor, *arguments: Any) -> None:
    channels = x.shape[1]
    scratch = native.floats(torch.get_num_threads(), 4, channels)
    sizes = x.numel() // channels, channels, native.is_bf16(x)
    native.call("normalisation", stage, x, *arguments, scratch, *sizes)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, found: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, found)
        ctx.eps = eps
        return normalised(x, found, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, found), eps, wanted = ctx.saved_tensors, ctx.eps, ctx.needs_input_grad[:3]
        if not native.can_take(grad):
            saved = None, None, found[0], (found[1] + eps).rsqrt()
            plain = torch.ops.aten.native_batch_norm_backward
            return *plain(grad, x, weight, *saved, True, eps, wanted), None, None
        x, grad = native.as_image(x), native.as_image(grad)
        sums, count = slopes(x, grad, found, eps), x.numel() // x.shape[1]
        parts = [raw.as_bytes(sums)]
        grad_x = propagated(x, grad, found, weight, parts, count, eps) if wanted[0] else None
        own = (sums[row].clone() if wanted[1 + row] else None for row in range(2))
        return grad_x, *own, None, None
