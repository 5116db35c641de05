"""Dropout and attention with a mask that was drawn elsewhere, as torch functions of our own."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nano_accel.system import torch_private


def dropout(input: Tensor, kept: Tensor, p: float) -> Tensor:
    if has_torch_function((input, kept)):
        return handle_torch_function(dropout, (input, kept), input, kept, p)
    return input * kept.to(input.dtype).div_(1 - p)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    kept: Tensor | None,
    **options: Any,
) -> Tensor:
    """As PyTorch's math path."""
    given = query, key, value, attn_mask, dropout_p, is_causal
    if has_torch_function(tensors := (query, key, value, attn_mask, kept)):
        return handle_torch_function(attention, tensors, *given, kept=kept, **options)
    if options.get("enable_gqa"):
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scale = options.get("scale")
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").tril()
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0, -math.inf).to(scores.dtype)
    weights = torch_private.safe_softmax(scores if attn_mask is None else scores + attn_mask)
    return (weights if kept is None else dropout(weights, kept, dropout_p)) @ value
