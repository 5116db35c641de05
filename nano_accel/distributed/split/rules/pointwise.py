"""Sharding rules for pointwise operations, dropout, and reductions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.distributed.split.operation import Axis
from nano_accel.distributed.split.rules.site import Rule, Site, dims_of
from nano_accel.graph.rules import given_masks
from nano_accel.graph.rules.signature import spelled
from nano_accel.ops import dropout

_POINTWISE = """
add sub rsub mul div true_divide neg pow square sqrt rsqrt reciprocal abs sign exp exp2 expm1 log
log1p log2 log10 sin cos tan atan atan2 sinh cosh tanh erf sigmoid logit relu relu6 leaky_relu elu
selu celu gelu silu mish softplus softsign logsigmoid hardtanh hardsigmoid hardswish hardshrink
softshrink tanhshrink threshold clamp clip clamp_min clamp_max floor ceil round maximum minimum lerp
addcmul addcdiv masked_fill nan_to_num eq ne lt le gt ge isnan isinf isfinite logical_not
"""
_OPERATORS = """
__radd__ __iadd__ __rsub__ __isub__ __rmul__ __imul__ __truediv__ __rtruediv__ __itruediv__ __neg__
__pow__ __rpow__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __invert__
"""
# The rank of the input that each takes for a batch.
_BY_CHANNEL = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}


def _pointwise(site: Site, *_: Any, **kwargs: Any) -> list[Axis] | None:
    if "out" in kwargs:
        return None
    # As a layer's own scale or shift does.
    weights = [each for each in site.tensors if site.is_weight(each)]
    site.starts = not site.in_place and 0 < len(weights) < len(site.tensors)
    site.starts &= all(each.dim() < site.result.dim() or len(each) == 1 for each in weights)
    site.ask_for_strides()
    return site.aligned()


def _where(site: Site, condition: Tensor, input: Any, other: Any) -> list[Axis]:
    return site.aligned()


def _dropout(
    site: Site, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> list[Axis] | None:
    """The caller draws the mask of the whole batch, in plain's order."""
    if (not training and 0 <= p <= 1) or p == 0:
        site.in_place, site.result = False, input
        return []
    rank = input.dim()
    if not 0 < p < 1 or rank != _BY_CHANNEL.get(site.function, rank):
        return None
    if site.function is F.dropout:
        mask = torch.empty_like(input, dtype=torch.uint8)
    else:
        mask = torch.empty(*input.shape[:2], *[1] * (rank - 2), dtype=torch.uint8, device="cpu")
    shape, strides = mask.shape, mask.stride()
    site.prepare = lambda _: [dropout.kept(shape, strides, p)]
    site.call_instead(given_masks.dropout, input, mask, float(p))
    return site.aligned()


def _along(site: Site, input: Tensor, dim: int, *_: Any, **__: Any) -> list[Axis]:
    return site.aligned(input, but=dims_of(dim, input.dim()))


def _normalize(site: Site, input: Tensor, p: Any = 2, dim: int = 1, *_: Any, **kwargs: Any) -> Any:
    return _along(site, input, dim) if kwargs.get("out") is None else None


def _glu(site: Site, input: Tensor, dim: int = -1) -> list[Axis]:
    return _along(site, input, dim)


def _reduction(site: Site, input: Tensor, dim: Any = None, *_: Any, **kwargs: Any) -> Any:
    """Over the batch, it runs whole."""
    if type(dim) is bool or len(site.tensors) > 1 or not {"axis", "out"}.isdisjoint(kwargs):
        return None
    reduced = dims_of(dim, input.dim())
    kept = [each for each in range(input.dim()) if each not in reduced]
    keeps = site.result.dim() == input.dim()
    return [site.axis({input: dim}, dim if keeps else place) for place, dim in enumerate(kept)]


def _norm(
    site: Site, input: Tensor, p: Any = "fro", dim: Any = None, *_: Any, **kwargs: Any
) -> Any:
    return _reduction(site, input, dim) if kwargs.get("out") is None else None


def _loss(site: Site, *_: Any, **__: Any) -> list[Axis]:
    """It runs whole. Recording it lets the model drop its other tensors first."""
    return []


_METHODS = torch, Tensor
_BY_RULE: dict[Rule, list[Any]] = {
    _pointwise: [
        *spelled(_POINTWISE),
        *spelled(" ".join(f"{name}_" for name in _POINTWISE.split())),
        *spelled(_OPERATORS, [Tensor]),
    ],
    _where: spelled("where", _METHODS),
    _dropout: [F.dropout, *_BY_CHANNEL],
    _along: spelled("softmax log_softmax cumsum cumprod"),
    _normalize: [F.normalize],
    _glu: [F.glu],
    _loss: spelled(
        "mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits", [F]
    ),
    _reduction: spelled("sum mean prod amax amin var std logsumexp argmax argmin", _METHODS),
    _norm: spelled("norm", _METHODS),
}
RULES = {function: rule for rule, functions in _BY_RULE.items() for function in functions}
