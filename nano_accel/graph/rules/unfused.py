"""Functions that PyTorch computes. They are recorded only so that they don't cut a graph."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.graph.rules import signature
from nano_accel.graph.rules.signature import Rule, Signature, Site, are_floats, spelled


def _unfused(site: Site, *_: Any, **kwargs: Any) -> Signature | None:
    if kwargs.get("out") is not None or not are_floats(*site.tensors):
        return None
    output = site.bound()(*site.tensors)
    return signature.other(site, output.shape) if are_floats(output) else None


def _norm(site: Site, input: Tensor, p: Any = 2, *_: Any, **kwargs: Any) -> Signature | None:
    """Of the other norms, some have no gradient, and some can fail on a value."""
    return _unfused(site, **kwargs) if kwargs.get("ord", p) in (1, 2, "fro") else None


def _roll(site: Site, input: Tensor, *_: Any, **__: Any) -> Signature | None:
    """Its result's layout depends on how far it goes round."""
    return signature.other(site, whole=input.dim()) if are_floats(input) else None


def _repeat(site: Site, input: Tensor, *args: Any, **kwargs: Any) -> Signature | None:
    """Counts that are given in a tensor decide the result's shape."""
    return _unfused(site, **kwargs) if len(site.tensors) == 1 else None


def _shuffle(site: Site, input: Tensor, *_: Any, **__: Any) -> Signature | None:
    """With more dimensions, PyTorch refuses the layout that a volume has in the graph."""
    return signature.other(site, whole=3) if are_floats(input) and input.dim() <= 4 else None


def _glu(site: Site, input: Tensor, dim: int = -1) -> Signature | None:
    """Half of a miniature's dimension would not show where that lies."""
    return (
        signature.other(site, whole=input.dim() - dim % input.dim()) if are_floats(input) else None
    )


def _gather(site: Site, input: Tensor, dim: int, index: Tensor) -> Signature | None:
    if not (are_floats(input) and index.numel() and index.dim() == input.dim()):
        return None
    count, others = input.shape[dim], {*range(input.dim())} - {dim % input.dim()}
    if site.tensors[0] is not input or any(index.shape[n] > input.shape[n] for n in others):
        return None
    found = signature.other(site, index.shape)
    found.prepare = lambda _, index: signature.in_range(index, count)
    return found


_BY_RULE: dict[Rule, list[Any]] = {
    _unfused: [
        *spelled("stack flip baddbmm cumsum log_softmax logsumexp amax amin std"),
        F.normalize,
    ],
    _repeat: spelled("repeat tile repeat_interleave"),
    _norm: [*spelled("norm"), torch.linalg.vector_norm],
    _roll: spelled("roll"),
    _glu: [F.glu],
    _shuffle: spelled("pixel_shuffle pixel_unshuffle"),
    _gather: spelled("gather"),
}
RULES = {function: rule for rule, functions in _BY_RULE.items() for function in functions}
