"""Ways to compute `linear`. PyTorch's own uses MKL for float32, which is slow on AMD's CPUs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel import torch_private
from nano_accel.kernels import native
from nano_accel.kernels.offer import Offer, product_dtype
from nano_accel.tuning import magnitude

# Below these, oneDNN's cost for a call outweighs its faster kernel.
_FEWEST_PRODUCTS = 1 << 23
_NARROWEST = 32


def offer(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Offer | None:
    if weight.dim() != 2 or input.numel() * len(weight) < _FEWEST_PRODUCTS:
        return None
    if product_dtype(input, weight, bias) is not torch.float32:
        return None
    out, inputs = weight.shape
    rows = input.numel() // inputs
    if min(rows, inputs, out) < _NARROWEST or input.shape[-1] != inputs:
        return None
    if (bias is not None and bias.shape != (out,)) or not torch_private.has_onednn_linear():
        return None
    ways = {"PyTorch": F.linear, "oneDNN": _OneDNN.apply}
    return Offer(f"linear {inputs} to {out} on {magnitude(rows)}", (input, weight, bias), ways)


class _OneDNN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # As in plain, each is kept only if the other's gradient needs it.
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        bias = None if bias is None else bias.contiguous()
        # Detached, because autograd forbids in-place changes to a view made in here.
        return torch_private.onednn_linear(x, weight.contiguous(), bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        linear = torch_private.onednn_linear if native.can_take(grad) else F.linear
        grad = grad.contiguous()
        rows = grad.view(-1, grad.shape[-1])
        grad_x = grad_weight = None
        if weight is not None:
            grad_x = linear(grad, weight.contiguous().t())
        if x is not None:
            # oneDNN copies a transposed left operand, so the narrower one goes there.
            x = x.reshape(len(rows), -1).contiguous()
            if rows.shape[1] > x.shape[1] and len(rows) > x.shape[1]:
                grad_weight = linear(x.t(), rows.t()).t().contiguous()
            else:
                grad_weight = linear(rows.t(), x.t())
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None
