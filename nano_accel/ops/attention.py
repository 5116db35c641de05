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
from nano_accel.ops import arithmetic, layouts
from nano_accel.ops.candidates import Candidates, Implementation, Operator, are_plain, gemm_dtype
from nano_accel.ops.dropout import dropped
from nano_accel.ops.fallback import recomputed
from nano_accel.ops.fused_attention import Attention, Scores, coarse_for
from nano_accel.system import autograd, torch_private
from nano_accel.system.backend_flags import BackendFlags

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
    is_long = keys > _LONGEST_BY_WIDTH * width and not dropout_p
    may_round = dtype is torch.float32 and arithmetic.BF16 in arithmetic.allowed() and not dropout_p
    coarse = coarse_for(query.shape, key.shape) if dtype is torch.float32 else ()
    if is_long and not (may_round or coarse):
        return None
    if attn_mask is not None and attn_mask.is_floating_point() and torch.is_autocast_enabled("cpu"):
        attn_mask = attn_mask.to(dtype)
    operands = *(each.to(dtype) for each in (query, key, value)), attn_mask
    options = _Options(is_causal, width**-0.5 if scale is None else float(scale), float(dropout_p))
    is_flash = torch_private.takes_flash_kernel(*operands, dropout_p, is_causal)
    ours: dict[str, Implementation] = {"bmm": _as_math}
    if is_flash:
        ours["bmm"] = functools.partial(_as_flash, _Bmm)
        ours["fused"] = functools.partial(_as_flash, _Fused)
    implementations: dict[str, Implementation] = {"PyTorch": options.plain}
    if dropout_p:  # the math path does the same with more copies, and timing would use the RNG
        implementations.clear()
    implementations |= {
        name: functools.partial(_if_finite, implementation, options)
        for name, implementation in ours.items()
        if not is_long
    }
    for each in coarse if is_flash else ():
        rounding = functools.partial(_as_flash, _COARSE[each])
        implementations[f"{each} fused"] = functools.partial(_if_finite, rounding, options)
    if may_round:
        implementations["bf16 PyTorch"] = functools.partial(arithmetic.in_bf16, options.plain)
    size = f"{magnitude(count * head_count)}x{magnitude(length)}x{magnitude(keys)}x{width}"
    kind = "causal " * is_causal + "masked " * (attn_mask is not None) + "math " * (not is_flash)
    native = "fused", *(f"{each} fused" for each in coarse)
    return Candidates(f"{kind}attention on {size} {dtype}", operands, implementations, native)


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
    """PyTorch's `bmm` and softmax. Forward gives a value and some tensors, for backward."""

    @staticmethod
    def forward(operands: Any, output: Tensor, options: _Options) -> tuple[Any, ...]:
        query, key, value, mask = operands
        weights = _weights(options, query, key, mask)
        output.copy_(weights @ value)
        return None, weights

    @staticmethod
    def backward(operands: Any, kept: Any, grad: Tensor, options: _Options) -> Any:
        (query, key, value, _), weights, grad = operands, kept[1], grad.contiguous()
        to_scores = torch_private.softmax_backward(grad @ value.mT, weights).mul_(options.scale)
        found = to_scores @ key, to_scores.mT @ query, weights.mT @ grad
        return [each.transpose(1, 2).contiguous().transpose(1, 2) for each in found]


class _Fused:
    """Our own kernel. It computes in float32, also for operands in bf16."""

    _ARITHMETIC: str | None = None

    @staticmethod
    def kernel(operands: Any, options: _Options) -> Attention:
        query, key, _, mask = operands
        scores = Scores(None if mask is None else 3, scale=options.scale, causal=options.is_causal)
        return Attention(scores, query.shape, key.shape, layouts.is_bf16(query))

    @classmethod
    def forward(cls, operands: Any, output: Tensor, options: _Options) -> tuple[Any, ...]:
        kernel = cls.kernel(operands, options)
        own = output if output.stride(3) == 1 else output.new_empty(output.shape)
        forward = kernel.into(own, _with_float_mask(operands), None, True, cls._ARITHMETIC)
        if own is not output:
            output.copy_(own)
        return kernel, *forward.kept

    @classmethod
    def backward(cls, operands: Any, kept: Any, grad: Tensor, options: _Options) -> Any:
        given = kept[1:], cls._ARITHMETIC, grad.resolve_neg(), (True, True, True, False), None
        return kept[0].backward(_with_float_mask(operands), *given)[:3]


class _Int16Fused(_Fused):
    _ARITHMETIC = arithmetic.INT16


class _Bf16Fused(_Fused):
    _ARITHMETIC = arithmetic.BF16


_COARSE = {arithmetic.INT16: _Int16Fused, arithmetic.BF16: _Bf16Fused}


def _with_float_mask(operands: Any) -> Any:
    return *operands[:3], None if operands[3] is None else operands[3].float()


class _Flash(autograd.Function):
    """Saves what the flash kernel saves, and lays its results out as that does."""

    @staticmethod
    def forward(ctx: Any, method: Any, options: _Options, *operands: Any) -> Tensor:
        output = torch.empty_like(operands[0])
        ctx.value, *kept = method.forward(operands, output, options)
        ctx.save_for_backward(*operands, output, *kept)
        ctx.method, ctx.options, ctx.flags = method, options, BackendFlags.now()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        operands, kept = saved[:4], (ctx.value, *saved[5:])
        if not (layouts.can_take(grad) and _is_finite(grad)):
            wanted = ctx.needs_input_grad[2:]
            with ctx.flags.entered():
                return None, None, *recomputed(ctx.options.plain, operands, wanted, grad)
        return None, None, *ctx.method.backward(operands, kept, grad, ctx.options), None


OPERATORS = [
    Operator(
        "attention",
        F.scaled_dot_product_attention,
        candidates,
        "short sequences run in the fastest of PyTorch's kernel, bmm and our fused kernel",
        "short sequences run in the faster of PyTorch's kernel and bmm",
    ),
]
