"""The two halves of `clip_grad_norm_`, each in one pass over all the gradients."""

from __future__ import annotations

import array
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.system import aliases, native_library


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
    spans = array.array("q")
    for grad in grads:
        is_plain = type(grad) is Tensor and grad.dtype is torch.float32 and grad.is_cpu
        if not (is_plain and grad.layout is torch.strided and _is_dense(grad)):
            return None
        spans.extend((grad.data_ptr(), grad.numel()))
    return spans


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
