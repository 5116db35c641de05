"""`scaled_dot_product_attention`. The flash kernel is slow on short sequences.

PyTorch takes its flash kernel or its math path. They differ in what they save, in their results'
strides and in where a NaN spreads, so each has stand-ins of its own here.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.autotune import magnitude
from nano_accel.ops import layouts
from nano_accel.ops.candidates import Candidates, Implementation, Operator, are_plain, gemm_dtype
from nano_accel.ops.dropout import dropped
from nano_accel.ops.fallback import recomputed
from nano_accel.system import native_library, torch_private

_FEWEST_MACS = 1 << 22
# The weights are kept for backward. Up to this length they are no larger than other activations.
_LONGEST_BY_WIDTH = 4


class _Options(NamedTuple):
    is_causal: bool
    scale: float
    dropout: float

    def plain(self, *operands: Any) -> Tensor:
        attention = torch.ops.aten.scaled_dot_product_attention
        return attention(*operands, self.dropout, self.is_causal, scale=self.scale)


def candidates(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Candidates | None:
    dtype = gemm_dtype(query, key, value)
    if dtype is None or query.dim() != 4 or key.shape != value.shape or not 0 <= dropout_p < 1:
        return None
    (count, head_count, length, width), keys = query.shape, key.shape[-2]
    if key.shape != (count, head_count, keys, width) or query.numel() * keys < _FEWEST_MACS:
        return None
    if attn_mask is not None and (is_causal or not _is_usual(attn_mask, query, keys, dtype)):
        return None
    if keys > _LONGEST_BY_WIDTH * width and not dropout_p:
        return None
    if attn_mask is not None and attn_mask.is_floating_point() and torch.is_autocast_enabled("cpu"):
        attn_mask = attn_mask.to(dtype)
    operands = *(each.to(dtype) for each in (query, key, value)), attn_mask
    options = _Options(is_causal, width**-0.5 if scale is None else float(scale), float(dropout_p))
    is_flash = torch_private.takes_flash_kernel(*operands, dropout_p, is_causal)
    ours: dict[str, Implementation] = {"bmm": _as_math}
    if is_flash:
        ours["bmm"] = functools.partial(_as_flash, _Bmm)
        if attn_mask is None and _Fused.fits(query, key, value):
            ours["fused"] = functools.partial(_as_flash, _Fused)
    implementations: dict[str, Implementation] = {"PyTorch": options.plain}
    if dropout_p:  # the math path does the same with more copies, and timing would use the RNG
        implementations.clear()
    implementations |= {
        name: functools.partial(_if_finite, implementation, options)
        for name, implementation in ours.items()
    }
    size = f"{magnitude(count * head_count)}x{magnitude(length)}x{magnitude(keys)}x{width}"
    kind = "causal " * is_causal + "masked " * (attn_mask is not None) + "math " * (not is_flash)
    return Candidates(f"{kind}attention on {size} {dtype}", operands, implementations, {"fused"})


def _is_usual(mask: Tensor, query: Tensor, keys: int, dtype: torch.dtype) -> bool:
    is_flags = type(mask) is Tensor and mask.dtype is torch.bool and mask.is_cpu
    is_added = are_plain(mask) and mask.dtype in (torch.float32, dtype)
    if not (is_flags or is_added) or not 2 <= mask.dim() <= 4:
        return False
    whole = (*query.shape[:3], keys)[-mask.dim() :]
    return all(size in (1, full) for size, full in zip(mask.shape, whole, strict=True))


def _if_finite(implementation: Implementation, options: _Options, *operands: Any) -> Tensor:
    """Which masked positions a NaN or an infinity reaches depends on the order of the work."""
    *tensors, mask = operands
    if not all(map(_is_finite, tensors)):
        return options.plain(*operands)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(tensors[0].dtype)
    return implementation(options, *tensors, mask)


def _is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.detach().sum())


def _weights(options: _Options, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    """As (batch, heads, queries, keys)."""
    start, beta = query.new_zeros(()), int(options.is_causal)
    if options.is_causal:
        start = query.new_full((query.shape[2], key.shape[2]), -math.inf).triu_(1)
    factors = query.flatten(0, 1), key.flatten(0, 1).mT
    scores = torch.baddbmm(start, *factors, beta=beta, alpha=options.scale)
    scores = scores.unflatten(0, query.shape[:2])
    if mask is None:
        return scores.softmax(-1)
    return torch_private.safe_softmax(scores + mask.to(scores.dtype))


def _as_math(options: _Options, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
    # The math path saves scaled copies of the first two, and a float32 copy of a bf16 value.
    query, key = (each.clone(memory_format=torch.contiguous_format) for each in (query, key))
    if layouts.is_bf16(value):
        value = value.clone(memory_format=torch.contiguous_format)
    weights = _weights(options, query, key, mask)
    return (dropped(weights, options.dropout) if options.dropout else weights) @ value


def _as_flash(method: Any, options: _Options, *operands: Any) -> Tensor:
    return _Flash.apply(method, options, *operands)


class _Bmm:
    """PyTorch's `bmm` and softmax, behind the interface of `_Fused`."""

    @staticmethod
    def forward(operands: Any, output: Tensor, options: _Options) -> Tensor:
        query, key, value, mask = operands
        weights = _weights(options, query, key, mask)
        output.copy_(weights @ value)
        return weights

    @staticmethod
    def backward(operands: Any, weights: Tensor, grad: Tensor, found: Any, options: Any) -> None:
        query, key, value, _ = operands
        grad = grad.contiguous()
        to_scores = torch_private.softmax_backward(grad @ value.mT, weights).mul_(options.scale)
        found[0].copy_(to_scores @ key)
        found[1].copy_(to_scores.mT @ query)
        found[2].copy_(weights.mT @ grad)


class _Fused:
    """Without a mask or dropout, one head at a time. csrc/attention has the method."""

    @staticmethod
    def fits(*operands: Tensor) -> bool:
        return all(
            each.shape[3] % layouts.CHANNELS == 0 and each.stride(3) == 1 for each in operands
        )

    @staticmethod
    def forward(operands: Any, output: Tensor, options: Any) -> Tensor:
        """Gives the attention weights. It computes in float32, also for operands in bf16."""
        query, key, value, _ = operands
        shape, tensors = _shape(query, key, options), map(_by_head, (query, key, value, output))
        weights = layouts.floats(native_library.call("attention_probabilities_size", shape))
        native_library.call("attention_forward", *tensors, weights, options.scale, shape)
        return weights

    @staticmethod
    def backward(operands: Any, weights: Tensor, grad: Tensor, found: Any, options: Any) -> None:
        """Fills `found` with the gradients of the query, the key and the value."""
        grad = grad.resolve_neg() if _Fused.fits(grad) else grad.resolve_neg().contiguous()
        query, key, value, _ = operands
        shape, tensors = (
            _shape(query, key, options),
            map(_by_head, (query, key, value, grad, *found)),
        )
        native_library.call("attention_backward", *tensors, weights, options.scale, shape)


def _by_head(tensor: Tensor) -> tuple[Tensor | int, ...]:
    return tensor, *tensor.stride()[:3]


def _shape(query: Tensor, key: Tensor, options: Any) -> tuple[int, ...]:
    return *query.shape[:3], *key.shape[2:], options.is_causal, layouts.is_bf16(query)


class _Flash(torch.autograd.Function):
    """Saves what the flash kernel saves, and lays its results out as that does."""

    @staticmethod
    def forward(ctx: Any, method: Any, options: _Options, *operands: Any) -> Tensor:
        output = torch.empty_like(operands[0])
        ctx.save_for_backward(*operands, output, method.forward(operands, output, options))
        ctx.method, ctx.options = method, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *operands, _, weights = ctx.saved_tensors
        if not (layouts.can_take(grad) and _is_finite(grad)):
            wanted = ctx.needs_input_grad[2:]
            return None, None, *recomputed(ctx.options.plain, operands, wanted, grad)
        found = [x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in operands[:3]]
        ctx.method.backward(operands, weights, grad, found, ctx.options)
        return None, None, *found, None


OPERATORS = [
    Operator(
        "attention",
        F.scaled_dot_product_attention,
        candidates,
        "short sequences run in the fastest of PyTorch's kernel, bmm and our fused kernel",
        "short sequences run in the faster of PyTorch's kernel and bmm",
    ),
]
