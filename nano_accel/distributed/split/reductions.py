"""Losses and reductions inside a model, all-reduced over the workers' shards."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.split.rows import Layout, Rows, all_reduced
from nano_accel.hooks.calls import Args, Kwargs, Proceed
from nano_accel.system import torch_private

_CLASS_LOSSES = {F.cross_entropy, F.nll_loss}
_WEIGHTED_MEANS = {F.mse_loss, F.l1_loss, F.huber_loss}
_LOSSES = {
    *_CLASS_LOSSES,
    *_WEIGHTED_MEANS,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.cosine_embedding_loss,
    F.gaussian_nll_loss,
    F.hinge_embedding_loss,
    F.kl_div,
    F.margin_ranking_loss,
    F.multi_margin_loss,
    F.multilabel_soft_margin_loss,
    F.poisson_nll_loss,
    F.smooth_l1_loss,
    F.soft_margin_loss,
    F.triplet_margin_loss,
}

# How the workers' own results combine.
_KINDS = {"sum": "sum", "nansum": "sum", "count_nonzero": "sum", "mean": "mean"}
_KINDS |= {"max": "amax", "amax": "amax", "any": "amax"}
_KINDS |= {"min": "amin", "amin": "amin", "all": "amin"}
_REDUCTIONS: dict[Any, str] = {
    getattr(owner, name): kind for name, kind in _KINDS.items() for owner in (torch, Tensor)
} | {torch_private.is_all_true: "amin", Tensor.__contains__: "amax"}


def spans_batch(function: Any, args: Args, kwargs: Kwargs, whole_shapes: list[Any]) -> bool:
    """Whether this call on a worker's rows reduces over them, in a way that can be completed."""
    if function in _LOSSES:
        legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
        weighted = function in _WEIGHTED_MEANS and kwargs.get("weight") is not None
        return kwargs.get("reduction", "none") != "none" and not (legacy or weighted)
    if function not in _REDUCTIONS or not args or "out" in kwargs:
        return False
    own = function(*args, **kwargs)
    return isinstance(own, bool) or (isinstance(own, Tensor) and [own.shape] == whole_shapes)


def over_workers(proceed: Proceed, function: Any, args: Args, kwargs: Kwargs, group: Group) -> Any:
    if function in _LOSSES:
        return _loss(proceed, function, args, kwargs, group)
    own, kind = proceed(function, args, kwargs), _REDUCTIONS[function]
    if isinstance(own, bool):
        return any(group.barrier("a search in the batch", own))
    if kind == "sum":
        return all_reduced(own, group)
    if kind == "mean":
        count = args[0].numel() / own.numel()
        return _ratio(_wide(own) * count, count, group).to(own.dtype)
    return getattr(Rows(group, group.size).gather(own[None], Layout(0)), kind)(0)


def _loss(proceed: Proceed, function: Any, args: Args, kwargs: Kwargs, group: Group) -> Tensor:
    each = proceed(function, args, {**kwargs, "reduction": "none"})
    total = _wide(each).sum()
    if kwargs["reduction"] == "sum":
        return all_reduced(total, group).to(each.dtype)
    count: Any = len(each) if kwargs["reduction"] == "batchmean" else each.numel()
    if function in _CLASS_LOSSES and not args[1].is_floating_point():
        counted = args[1][args[1] != kwargs["ignore_index"]]
        weight = kwargs["weight"]
        count = len(counted) if weight is None else weight[counted].sum().item()
    return _ratio(total, count, group).to(each.dtype)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _ratio(total: Tensor, count: float, group: Group) -> Tensor:
    return all_reduced(total, group) / sum(group.barrier("a mean over the batch", count))
