"""Our own float32 matrix product. matmul.c has the method."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.kernels import native

_SCRATCH_FLOATS = 256 * 256 + 48 * (256 + 16)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, for matrices that are not empty, and have one stride of 1."""
    (rows, depth), width = left.shape, right.shape[1]
    out = left.new_empty(rows, width)
    scratch = left.new_empty(torch.get_num_threads(), _SCRATCH_FLOATS)
    factors: Any = left, *left.stride(), right, *right.stride()
    native.call("matmul", "multiply", *factors, bias, out, rows, depth, width, scratch)
    return out
