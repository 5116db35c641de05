"""What the tracers of plans and of tapes have in common."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel.system import torch_private

# The operators whose results have no values yet.
ALLOCATIONS = "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"


class Untraceable(Exception):
    """It has the reason."""


def require_ordinary(tensor: Tensor) -> None:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    is_marked = tensor.is_neg() or tensor.is_inference() or torch_private.is_zeros(tensor)
    if not is_dense or is_marked or tensor.dtype.is_complex or tensor.is_quantized:
        raise Untraceable("it has a tensor of an unusual kind")
