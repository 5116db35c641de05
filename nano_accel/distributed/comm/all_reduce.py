"""An all-reduce that autograd can differentiate."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.comm.group import Group


def all_reduced(tensor: Tensor, group: Group, scale: float = 1.0) -> Tensor:
    """`scale` times the sum over the workers, as a new tensor."""
    return _AllReduce.apply(tensor, group, scale)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, scale: float) -> Tensor:
        ctx.group, ctx.scale = group, scale
        total = tensor.clone(memory_format=torch.contiguous_format)
        group.all_reduce([total], "a sum over the batch", scale)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_reduced(grad, ctx.group, ctx.scale), None, None
