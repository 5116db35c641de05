"""The two halves of `clip_grad_norm_`, each in one pass over all the gradients."""

from __future__ import annotations

import array
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.ops import step_table
from nano_accel.system import aliases, native_library, torch_private

# By their number, what passes the gradients that were last found to be dense.
_guards: dict[int, Callable[..., bool]] = {}
_address = Tensor.data_ptr


def total_norm(grads: Sequence[Any]) -> Tensor | None:
    """None if it leaves them to PyTorch, as it does when the norm is not finite."""
    spans = _spans(grads)
    norm = (
        math.sqrt(native_library.call("sum_of_squares", spans, len(grads))) if spans else math.inf
    )
    return torch.scalar_tensor(norm, dtype=torch.float32, device="cpu") if norm < 1e19 else None


def scale(grads: Sequence[Any], limit: float, norm: Tensor) -> bool:
    """False if it leaves them to PyTorch."""
    spans = _spans(grads)
    if not spans or type(norm) is not Tensor or norm.dim() or not norm.is_cpu:
        return False
    factor = limit / (norm.item() + 1e-6)
    if not factor >= 1:
        if aliases.overlap(grads):
            return False
        native_library.call("scale_spans", spans, len(grads), factor)
    torch.autograd.graph.increment_version(grads)
    return True


def _spans(grads: Sequence[Any]) -> array.array[int] | None:
    """As `Span` in csrc/api/optim.h."""
    are_alike = _guards.get(len(grads))
    if are_alike is None or not are_alike(*grads):
        if not (grads and all(map(_is_dense, grads))):
            return None
        _guards[len(grads)] = torch_private.guard_for([*grads])
    spans = array.array("q", [0, 0]) * len(grads)
    spans[::2] = array.array("q", map(_address, grads))
    spans[1::2] = array.array("q", map(Tensor.numel, grads))
    return spans


def _is_dense(grad: Any) -> bool:
    return type(grad) is Tensor and grad.dtype is torch.float32 and step_table.is_like(grad, grad)
