"""Ways to compute `scaled_dot_product_attention`. The flash kernel is slow on short sequences."""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel import torch_private
from nano_accel.kernels import heads
from nano_accel.kernels.dropout import dropped
from nano_accel.kernels.offer import Offer, Way, are_plain, product_dtype
from nano_accel.tuning import magnitude

_FEWEST_PRODUCTS = 1 << 22
# The weights are kept for backward. Up to this length they are no larger than other activations.
_LONGEST_BY_WIDTH = 4


def offer(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Offer | None:
    dtype = product_dtype(query, key, value)
    if dtype is None or query.dim() != 4 or key.shape != value.shape:
        return None
    (count, head_count, length, width), keys = query.shape, key.shape[-2]
    if key.shape != (count, head_count, keys, width) or query.numel() * keys < _FEWEST_PRODUCTS:
        return None
    if attn_mask is not None and (is_causal or not _is_usual(attn_mask, query, keys)):
        return None
    operands = query, key, value, attn_mask
    products = functools.partial(_products, dtype, is_causal, scale, dropout_p)
    if dropout_p:
        # PyTorch has no fused kernel for this: it does the same, with more copies, in float32.
        return Offer("", operands, {"products": products}, {}) if 0 < dropout_p < 1 else None
    if keys > _LONGEST_BY_WIDTH * width:
        return None
    flash = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal, scale=scale)
    size = f"{magnitude(count * head_count)}x{magnitude(length)}x{magnitude(keys)}x{width}"
    kind = "causal " * is_causal + "masked " * (attn_mask is not None)
    question = f"{kind}attention on {size} {dtype}"
    ways: dict[str, Way] = {"PyTorch": flash, "products": functools.partial(_as_flash, products)}
    if attn_mask is None and heads.fits(query, key, value):
        alpha = width**-0.5 if scale is None else scale
        ways["heads"] = functools.partial(_by_heads, dtype, is_causal, alpha)
    return Offer(question, operands, ways, {"heads": ("heads",)})


def _is_usual(mask: Tensor, query: Tensor, keys: int) -> bool:
    is_flags = type(mask) is Tensor and mask.dtype is torch.bool
    if not (is_flags or are_plain(mask)) or not 2 <= mask.dim() <= 4:
        return False
    whole = (*query.shape[:3], keys)[-mask.dim() :]
    return all(size in (1, full) for size, full in zip(mask.shape, whole, strict=True))


def _products(
    dtype: torch.dtype,
    is_causal: bool,
    scale: float | None,
    dropout: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
) -> Tensor:
    shape = query.shape
    query, key, value = (each.to(dtype).flatten(0, 1) for each in (query, key, value))
    start = query.new_zeros(())
    if is_causal:
        start = query.new_full((shape[2], key.shape[1]), -math.inf).triu_(1)
    alpha = shape[3] ** -0.5 if scale is None else scale
    scores = torch.baddbmm(start, query, key.transpose(1, 2), beta=int(is_causal), alpha=alpha)
    scores = scores.unflatten(0, shape[:2])
    if mask is None:
        weights = scores.softmax(-1)
    else:
        added = torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask
        weights = torch_private.safe_softmax(scores + added.to(dtype))
    if dropout:
        weights = dropped(weights, dropout)
    return torch.bmm(weights.flatten(0, 1), value).view(shape)


def _by_heads(dtype: torch.dtype, is_causal: bool, scale: float, *operands: Tensor) -> Tensor:
    return heads.Attention.apply(is_causal, scale, *(each.to(dtype) for each in operands[:3]))


def _as_flash(products: functools.partial[Tensor], query: Tensor, *others: Tensor) -> Tensor:
    """The flash kernel's result has the query's layout, and a later `view` may rely on it."""
    output = products(query, *others)
    return torch.empty_like(query, dtype=output.dtype).copy_(output)
