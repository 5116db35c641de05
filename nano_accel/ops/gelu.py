"""Implementations of `gelu`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.autotune import magnitude
from nano_accel.ops import layouts
from nano_accel.ops.candidates import Candidates, Implementation, Operator, are_plain
from nano_accel.system import autograd, native_library

_FEWEST_VALUES = 1 << 17


def candidates(input: Tensor, *, approximate: str = "none") -> Candidates | None:
    count = input.numel()
    if count < _FEWEST_VALUES or count % layouts.CHANNELS or approximate != "none":
        return None
    if not (are_plain(input) and (input.is_contiguous() or layouts.is_image(input))):
        return None
    implementations: dict[str, Implementation] = {"PyTorch": F.gelu, "ours": _Gelu.apply}
    return Candidates(
        f"gelu on {magnitude(count)} {input.dtype}", (input,), implementations, {"ours"}
    )


class _Gelu(autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _kernel(x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        if layouts.can_take(grad) and grad.stride() == x.stride() and not grad.is_neg():
            return _kernel(x, grad)
        return torch.ops.aten.gelu_backward(grad, x)


def _kernel(x: Tensor, grad: Tensor | None) -> Tensor:
    output = torch.empty_like(x)
    native_library.call("gelu", x, grad, output, x.numel(), layouts.is_bf16(x))
    return output


OPERATORS = [
    Operator(
        "gelu",
        F.gelu,
        candidates,
        "large GELUs run in the faster of PyTorch's kernel and ours",
    ),
]
