"""Attention without a mask or dropout, one head at a time. heads.c has the method."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.kernels import native

_BLOCK = 16


def fits(*operands: Tensor) -> bool:
    return all(each.shape[3] % native.CHANNELS == 0 and each.stride(3) == 1 for each in operands)


def forward(operands: Any, output: Tensor, options: Any) -> Tensor:
    """Gives the attention weights. It computes in float32, also for operands in bf16."""
    query, key, value, _ = operands
    weights = native.floats(*query.shape[:2], *_padded(query, key))
    _call("attend", [query, key, value, output], weights, options.is_causal, options.scale)
    return weights


def backward(operands: Any, weights: Tensor, grad: Tensor, found: Any, options: Any) -> None:
    """Fills `found` with the gradients of the query, the key and the value."""
    grad = grad.resolve_neg() if fits(grad) else grad.resolve_neg().contiguous()
    _call("attend_back", [*operands[:3], grad, *found], weights, options.is_causal, options.scale)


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
