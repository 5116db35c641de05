"""Whether a worker's result is the whole call's, up to rounding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.split import fingerprint
from nano_accel.distributed.split.trial import is_dense
from nano_accel.system import object_graph, pytree

# As a share of the largest value. Real mixing of samples is far above these.
_TOLERANCES = {torch.float64: 1e-8, torch.complex128: 1e-8, torch.float32: 1e-3}
_LOOSEST = 5e-2


def close(own: Tensor, whole: Tensor, scale: float | None = None) -> bool:
    if not (is_dense(own) and is_dense(whole)):
        return fingerprint.of_tensors([own]) == fingerprint.of_tensors([whole])
    if own.shape != whole.shape or own.dtype != whole.dtype:
        return False
    own, whole = own.detach(), whole.detach()
    if torch.equal(own, whole):
        return True
    if not (own.is_floating_point() or own.is_complex()):
        return False
    tolerance = _TOLERANCES.get(own.dtype, _LOOSEST)
    if torch.is_autocast_enabled("cpu"):
        tolerance = _LOOSEST
    # The floor is for values that are nothing but rounding, such as the mean of a centred tensor.
    limit = tolerance * max(largest(whole) if scale is None else scale, 1e-3)
    return torch.allclose(own, whole, rtol=0, atol=limit, equal_nan=True)


def largest(tensor: Tensor) -> float:
    return tensor.abs().nan_to_num_(0, 0, 0).max().item() if tensor.numel() else 0.0


def same_leaf(own: Any, whole: Any) -> bool:
    if own is whole:
        return True
    if type(own) is not type(whole):
        return False
    if isinstance(own, Tensor):
        return close(own, whole)
    if isinstance(own, float):
        return close(torch.tensor(own), torch.tensor(whole))
    if hasattr(own, "__array_interface__"):
        return fingerprint.of_tree(own) == fingerprint.of_tree(whole)
    comparable = type(own) in object_graph.ATOMS or isinstance(own, (set, frozenset, torch.device))
    return comparable and bool(own == whole)


def same_tree(own: Any, whole: Any) -> bool:
    if own is whole:
        return True
    if isinstance(own, (list, tuple)) and type(own) is type(whole):
        return len(own) == len(whole) and all(map(same_tree, own, whole))
    mine, theirs = (pytree.leaves(tree, objects=True) for tree in (own, whole))
    return len(mine) == len(theirs) and all(map(same_leaf, mine, theirs))
