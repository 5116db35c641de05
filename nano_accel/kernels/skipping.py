"""A float32 matrix product that skips zeros. csrc/gemm/sparse_gemm.c has the method."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import matmul, native
from nano_accel.kernels.offer import Way

# The lists of a left factor take up to twice its memory.
MOST_VALUES = 1 << 23
# With more values than this that are not zero, a dense product is faster.
_MOST_PERCENT = 60


def product(
    dense: Way, left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """As `dense`, which does the work unless `left` has many zeros and `right` is finite.

    The matrices are contiguous, or the transposes of such.
    """
    if native_library.call("percent_nonzero", left, left.numel()) > _MOST_PERCENT:
        return dense(left, right, bias, dtype)
    (rows, depth), width = left.shape, right.shape[1]
    factors, out = (matmul.matrix(left), matmul.matrix(right)), native.floats(rows, width)
    is_done = native_library.call("sparse_gemm", *factors, bias, out, (rows, depth, width))
    return out if is_done else dense(left, right, bias, dtype)


def half_zeros(shape: torch.Size) -> Tensor:
    """Zeros and ones in no order that a CPU could guess, without drawing a number."""
    squares = torch.arange(shape.numel(), device="cpu").square_()
    return (squares % 1_000_003 % 2).float().view(shape)
