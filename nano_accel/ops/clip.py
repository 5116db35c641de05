"""The two halves of `clip_grad_norm_`, each in one pass over all the gradients."""

from __future__ import annotations

import array
import ctypes
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.ops import step_table
from nano_accel.system import aliases, native_library, torch_private

_address = Tensor.data_ptr


@dataclasses.dataclass(slots=True)
class _Checked:
    """It holds no tensor, and is true of any gradients that pass `are_alike`."""

    are_alike: Callable[..., bool]
    sizes: list[int]
    # The last ones' addresses, with their `Span`s of csrc/api/optim.h. None if they overlap.
    last: tuple[list[int], array.array[int] | None] = ([], None)


# By the number of gradients.
_checked: dict[int, _Checked] = {}


def total_norm(grads: Sequence[Any]) -> Tensor | None:
    """None if it leaves them to PyTorch, as it does when the norm is not finite."""
    if (spans := _spans(grads)) is None:
        return None
    if not (norm := math.sqrt(native_library.call("sum_of_squares", spans, len(grads)))) < 1e19:
        return None
    found = torch_private.empty_strided((), (), torch.float32)
    ctypes.c_float.from_address(_address(found)).value = norm
    return found


def scale(grads: list[Any], limit: float, norm: Tensor) -> bool:
    """False if it leaves them to PyTorch."""
    spans = _spans(grads)
    if spans is None or type(norm) is not Tensor or norm.dim() or not norm.is_cpu:
        return False
    factor = limit / (norm.item() + 1e-6)
    if not factor >= 1:
        native_library.call("scale_spans", spans, len(grads), factor)
    torch_private.increment_versions(grads)
    return True


def _spans(grads: Sequence[Any]) -> array.array[int] | None:
    known = _checked.get(len(grads))
    if known is None or not known.are_alike(*grads):
        if not (grads and all(map(_is_dense, grads))):
            return None
        known = _Checked(torch_private.guard_for([*grads]), [*map(Tensor.numel, grads)])
        _checked[len(grads)] = known
    with torch_private.without_modes():  # there are only ours
        addresses, (before, spans) = [*map(_address, grads)], known.last
    if addresses != before:
        words = itertools.chain(*zip(addresses, known.sizes, strict=True))
        spans = None if aliases.overlap(grads) else array.array("q", words)
        known.last = addresses, spans
    return spans


def _is_dense(grad: Any) -> bool:
    return type(grad) is Tensor and grad.dtype is torch.float32 and step_table.is_like(grad, grad)
