"""Attention without a mask or dropout, one head at a time. csrc/attention has the method."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import native


def fits(*operands: Tensor) -> bool:
    return all(each.shape[3] % native.CHANNELS == 0 and each.stride(3) == 1 for each in operands)


def forward(operands: Any, output: Tensor, options: Any) -> Tensor:
    """Gives the attention weights. It computes in float32, also for operands in bf16."""
    query, key, value, _ = operands
    shape, tensors = _shape(query, key, options), map(_by_head, (query, key, value, output))
    weights = native.floats(native_library.call("attention_probabilities_size", shape))
    native_library.call("attention_forward", *tensors, weights, options.scale, shape)
    return weights


def backward(operands: Any, weights: Tensor, grad: Tensor, found: Any, options: Any) -> None:
    """Fills `found` with the gradients of the query, the key and the value."""
    grad = grad.resolve_neg() if fits(grad) else grad.resolve_neg().contiguous()
    query, key, value, _ = operands
    shape, tensors = _shape(query, key, options), map(_by_head, (query, key, value, grad, *found))
    native_library.call("attention_backward", *tensors, weights, options.scale, shape)


def _by_head(tensor: Tensor) -> tuple[Tensor | int, ...]:
    return tensor, *tensor.stride()[:3]


def _shape(query: Tensor, key: Tensor, options: Any) -> tuple[int, ...]:
    return *query.shape[:3], *key.shape[2:], options.is_causal, native.is_bf16(query)
