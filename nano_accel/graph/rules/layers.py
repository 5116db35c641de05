"""Products, attention and the loss."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.graph.nodes import OUTPUT, Call, Meta
from nano_accel.graph.rules import given_masks, signature
from nano_accel.graph.rules.miniatures import asked
from nano_accel.graph.rules.signature import Rule, Signature, Site, are_floats, spelled
from nano_accel.ir.strides import dense_strides
from nano_accel.ops import dropout, linear
from nano_accel.system import torch_private

# A smaller product starts no graph, and so a small model runs as it is.
_FEWEST_MACS = 1 << 21
_FEWEST_LOGITS = 1 << 15


def _linear(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(site, input, weight, bias, False)


def _addmm(site: Site, input: Tensor, mat1: Tensor, mat2: Tensor) -> Any:
    return _product(site, mat1, mat2, input, True) if mat1.dim() == 2 else None


def _product(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Any:
    """With the option `transposed`, the weight is (inputs, outputs)."""
    if "matmul" not in site.passes or weight.dim() != 2 or x.dim() < 2:
        return None
    out, inputs = weight.t().shape if transposed else weight.shape
    if not are_floats(x, weight, bias) or x.shape[-1] != inputs:
        return None
    if bias is not None and bias.shape != (out,):
        return None

    saves_matrix = transposed and (bias is not None or _saves_right_factor(x, weight))

    def plain(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = weight.float()
        if saves_matrix:
            return linear.with_matrix(x, weight, bias)
        return F.linear(x, weight.t() if transposed else weight, bias)

    options = {"transposed": transposed, "saves_matrix": saves_matrix, "macs": x.numel() * out}
    meta, _ = asked(site.known(), site.tensors, (*x.shape[:-1], out))
    call = Call("linear", "linear", meta, plain, options)
    is_kept = x.dim() == 2 or x.is_contiguous()  # otherwise a copy of it may be
    call.saves = [0] * (is_kept and signature.learns(weight)) + [1] * signature.learns(x)
    operands = [x, weight] if bias is None else [x, weight, bias]
    return site.signature(call, operands, starts=x.numel() * out >= _FEWEST_MACS)


def _saves_right_factor(x: Tensor, matrix: Tensor) -> bool:
    """Itself, and not a view, which would not follow a new `.data`."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: matrix):
        x @ matrix
    return not signature.learns(x) or any(each is matrix for each in saved)


def _matmul(site: Site, input: Tensor, other: Tensor) -> Any:
    name = site.function.__name__
    if {"mm": {2}, "bmm": {3}}.get(name) not in (None, {input.dim(), other.dim()}):
        return None
    if other.dim() == 2:
        return _product(site, input, other, None, True)
    if not are_floats(input, other) or input.dim() != other.dim() or input.dim() < 3:
        return None
    if input.shape[:-2] != other.shape[:-2] or input.shape[-1] != other.shape[-2]:
        return None
    meta, _ = asked(site.known(), site.tensors, (*input.shape[:-1], other.shape[-1]))
    call = Call("matmul", name, meta, torch.matmul)
    for place, (own, partner) in enumerate(((input, other), (other, input))):
        is_kept = own.dim() == 3 or own.is_contiguous() or own.mT.is_contiguous()
        call.saves = [*call.saves, *[place] * (is_kept and signature.learns(partner))]
    starts = input.numel() * other.shape[-1] >= _FEWEST_MACS
    return site.signature(call, [input, other], starts=starts)


def _attention(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    kept: Tensor | None = None,
) -> Signature | None:
    if "attention" not in site.passes or not are_floats(query, key, value):
        return None
    (count, heads, length, width), (_, key_heads, keys, _) = query.shape, key.shape
    if key.shape != value.shape or key.shape != (count, key_heads, keys, width):
        return None
    if (heads % key_heads if enable_gqa else heads != key_heads) or type(is_causal) is not bool:
        return None
    of_scores = count, heads, length, keys
    if attn_mask is not None and (is_causal or not _is_mask(attn_mask, of_scores)):
        return None
    draws = dropout_p and kept is None
    if draws and not ("dropout" in site.passes and dropout.can_draw(dropout_p)):
        return None
    if kept is not None and not (kept.shape == of_scores and kept.is_contiguous()):
        return None
    operands = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    options = {
        "causal": is_causal,
        "has_mask": attn_mask is not None,
        "scale": width**-0.5 if scale is None else float(scale),
        "dropout_scale": dropout.scale_for(dropout_p) if dropout_p else None,
    }
    real = [_stand_in(each) for each in (query, key, value, attn_mask)]
    is_flash = torch_private.takes_flash_kernel(*real, dropout_p, is_causal, enable_gqa=enable_gqa)
    flash = functools.partial(F.scaled_dot_product_attention, enable_gqa=enable_gqa)
    strides = dense_strides(query.shape, range(4))  # the math path ends in a product
    meta = Meta(query.shape, strides, query.dtype, signature.learns(*operands))
    if is_flash:
        meta = meta._replace(strides=asked(flash, operands[:3], query.shape)[0].strides)
    rest = {
        "dropout_p": dropout_p,
        "is_causal": is_causal,
        "scale": scale,
        "enable_gqa": enable_gqa,
    }
    plain = functools.partial(_by_flash if is_flash else _by_math, rest)
    call = Call("attention", "attention", meta, plain, options)
    if is_flash and call.output.requires_grad:
        call.saves = [OUTPUT, *(n for n, each in enumerate(operands) if each.is_floating_point())]
    backends = _backends()

    def prepare(*_: Tensor) -> list[Tensor] | None:
        if _backends() != backends:
            return None
        strides = dense_strides(of_scores, range(4))
        return [dropout.kept(of_scores, strides, dropout_p)] if draws else []

    operands += [] if kept is None else [kept]
    return site.signature(
        call, operands, starts=query.numel() * keys >= _FEWEST_MACS, prepare=prepare
    )


def _backends() -> tuple[bool, bool]:
    return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()


def _is_mask(mask: Tensor, of_scores: tuple[int, ...]) -> bool:
    is_usual = mask.dtype in (torch.bool, torch.float32) and mask.dim() >= 2
    return is_usual and signature.broadcast(mask.shape, of_scores) == of_scores


def _stand_in(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    own = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return own.requires_grad_(tensor.requires_grad)


def _by_flash(options: dict[str, Any], *operands: Any) -> Tensor:
    """With a row's values apart in memory, PyTorch would take its math path."""
    dense: Any = (x if x.stride(-1) == 1 else x.contiguous() for x in operands[:3])
    return F.scaled_dot_product_attention(*dense, *operands[3:], **options)


def _by_math(options: dict[str, Any], *operands: Tensor) -> Tensor:
    """In another layout PyTorch might take its flash kernel, which treats infinities otherwise.

    With dropout, the last operand is the mask that has been drawn.
    """
    query, key, value, *others = operands
    kept = others.pop() if options["dropout_p"] else None
    return given_masks.attention(query, key, value, (*others, None)[0], kept=kept, **options)


def _cross_entropy(
    site: Site,
    input: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Signature | None:
    if any(each is not None for each in others.values()) or not 0 <= label_smoothing <= 1:
        return None
    if not (are_floats(input) and input.dim() == 2 and target.shape == input.shape[:1]):
        return None
    if target.dtype is not torch.int64 or reduction not in ("mean", "sum", "none"):
        return None
    shape, classes = target.shape if reduction == "none" else (), input.shape[1]
    meta, _ = asked(site.known(), site.tensors, shape)
    options = {"settings": (ignore_index, float(label_smoothing), reduction)}
    is_large = input.numel() >= _FEWEST_LOGITS
    call = Call(
        "cross_entropy" if is_large else "other", "cross_entropy", meta, site.bound(), options
    )
    call.saves, call.needs = [1] * meta.requires_grad, [0] * is_large

    def prepare(_: Tensor, labels: Tensor) -> list[Tensor] | None:
        return signature.in_range(labels.masked_fill(labels == ignore_index, 0), classes)

    return site.signature(call, [input, target], starts=is_large, prepare=prepare)


RULES: dict[object, Rule] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
    given_masks.attention: _attention,
    F.cross_entropy: _cross_entropy,
    **dict.fromkeys(spelled("addmm"), _addmm),
    **dict.fromkeys(spelled("matmul __matmul__ mm bmm"), _matmul),
}
