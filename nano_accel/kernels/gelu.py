"""Ways to compute `gelu`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import native
from nano_accel.kernels.offer import Offer, Operator, Way, are_plain
from nano_accel.tuning import magnitude

_FEWEST_VALUES = 1 << 17


def offer(input: Tensor, *, approximate: str = "none") -> Offer | None:
    count = input.numel()
    if count < _FEWEST_VALUES or count % native.CHANNELS or approximate != "none":
        return None
    if not (are_plain(input) and (input.is_contiguous() or native.is_image(input))):
        return None
    ways: dict[str, Way] = {"PyTorch": F.gelu, "ours": _Gelu.apply}
    return Offer(f"gelu on {magnitude(count)} {input.dtype}", (input,), ways, {"ours"})


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _kernel(x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        if native.can_take(grad) and grad.stride() == x.stride() and not grad.is_neg():
            return _kernel(x, grad)
        return torch.ops.aten.gelu_backward(grad, x)


def _kernel(x: Tensor, grad: Tensor | None) -> Tensor:
    output = torch.empty_like(x)
    native_library.call("gelu", x, grad, output, x.numel(), native.is_bf16(x))
    return output


OPERATORS = [
    Operator(
        "gelu",
        F.gelu,
        offer,
        "large GELUs run in the faster of PyTorch's kernel and ours",
    ),
]
