"""Attention without a mask or dropout, one head at a time. heads.c has the method."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nano_accel.kernels import native

_BLOCK = 16


def fits(*operands: Tensor) -> bool:
    return all(each.shape[3] % native.CHANNELS == 0 and each.stride(3) == 1 for each in operands)


class Attention(torch.autograd.Function):
    """Computes in float32, also where the operands and the result are bf16."""

    @staticmethod
    def forward(ctx: Any, causal: bool, scale: float, *operands: Tensor) -> Tensor:
        query, key, _ = operands
        # In the query's layout, as from PyTorch's kernel: a later `view` may rely on it.
        output = torch.empty_like(query)
        weights = query.new_empty(*query.shape[:2], *_padded(query, key), dtype=torch.float32)
        ctx.save_for_backward(*operands, weights)
        ctx.options = causal, scale
        _call("attend", [*operands, output], weights, *ctx.options)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *operands, weights = ctx.saved_tensors
        if not native.can_take(grad):
            return None, None, *_differentiable_backward(grad, *operands, *ctx.options)
        grad = grad.resolve_neg() if fits(grad) else grad.resolve_neg().contiguous()
        found = [torch.empty_like(each) for each in operands]
        _call("attend_back", [*operands, grad, *found], weights, *ctx.options)
        return None, None, *found


def _padded(*operands: Tensor) -> list[int]:
    return [-(-each.shape[2] // _BLOCK) * _BLOCK for each in operands]


def _call(name: str, tensors: list[Tensor], weights: Tensor, causal: bool, scale: float) -> None:
    query, key = tensors[:2]
    (count, heads, queries, width), (tall, wide) = query.shape, _padded(query, key)
    shape = heads, queries, key.shape[2], width, causal, native.is_bf16(query)
    strides = (step for each in tensors for step in each.stride()[:3])
    numbers = weights.new_tensor([*shape, *strides], dtype=torch.int64)
    room = 4 * max(tall, wide) * width + (_BLOCK + tall) * wide
    scratch = weights.new_empty(torch.get_num_threads(), room)
    common = numbers, weights.new_tensor(scale), count * heads, scratch, room
    native.call("heads", name, *tensors, weights, *common)


def _differentiable_backward(grad: Tensor, *saved: Any) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, causal, scale = saved
    scores = query @ key.mT * scale
    if causal:
        scores = scores + query.new_full(scores.shape[2:], -math.inf).triu_(1)
    weights, slopes = scores.softmax(-1), grad @ value.mT
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdim=True)) * scale
    return slopes @ key, slopes.mT @ query, weights.mT @ grad
