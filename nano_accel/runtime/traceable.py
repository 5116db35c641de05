"""What a plan or a tape can't stand for."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel.system import torch_private


class Untraceable(Exception):
    """It has the reason."""


def require_ordinary(tensor: Tensor) -> None:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    is_marked = tensor.is_neg() or tensor.is_inference() or torch_private.is_zeros(tensor)
    if not is_dense or is_marked or tensor.dtype.is_complex or tensor.is_quantized:
        raise Untraceable("it has a tensor of an unusual kind")
