"""Our own matrix product. panels.h has the method."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel.kernels import native

# DEPTH in panels.h is one of these.
_SHALLOWEST, _DEEPEST = 256, 512
SCRATCH_FLOATS = _DEEPEST * 256 + 48 * (_DEEPEST + 16)


def product(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`left @ right + bias` as `dtype`. It runs in bf16 if that or `left` is bf16.

    The matrices are not empty, and have one stride of 1.
    """
    (rows, depth), width = left.shape, right.shape[1]
    sums = out = left.new_empty(rows, width, dtype=dtype)
    if native.is_bf16(out) and depth > 2 * _SHALLOWEST:
        sums = native.floats(rows, width)
    factors = [word for m in (left, right) for word in (m, *m.stride(), native.is_bf16(m))]
    results = native.as_floats(bias), sums, out, native.is_bf16(out)
    scratch = native.floats(torch.get_num_threads(), SCRATCH_FLOATS)
    native.call("matmul", "multiply", *factors, *results, rows, depth, width, scratch)
    return out


def rows_of(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous().view(-1, tensor.shape[-1])
