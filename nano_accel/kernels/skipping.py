"""A float32 matrix product that skips zeros. skipping.c has the method."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel.kernels import native
from nano_accel.kernels.offer import Way

# The lists of a left factor take up to twice its memory.
MOST_VALUES = 1 << 23
# With more values than this that are not zero, a dense product is faster.
_MOST_PERCENT = 60
# The least DEEP, and the most TALL * WIDE, in skipping.c.
_SHALLOWEST, _SCRATCH_FLOATS = 48, 512 * 128


def product(
    dense: Way, left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """As `dense`, which does the work unless `left` has many zeros and `right` is finite.

    The matrices are contiguous, or the transposes of such.
    """
    if native.call("skipping", "percent_set", left, left.numel()) > _MOST_PERCENT:
        return dense(left, right, bias, dtype)
    (rows, depth), width = left.shape, right.shape[1]
    factors, out = (left, *left.stride(), right, *right.stride()), native.floats(rows, width)
    lists = native.floats(rows, depth, 2), native.floats(rows, depth // _SHALLOWEST + 1)
    room = *lists, native.floats(torch.get_num_threads(), _SCRATCH_FLOATS)
    is_done = native.call("skipping", "multiply", *factors, bias, out, rows, depth, width, *room)
    return out if is_done else dense(left, right, bias, dtype)


def half_zeros(shape: torch.Size) -> Tensor:
    """Zeros and ones in no order that a CPU could guess, without drawing a number."""
    squares = torch.arange(shape.numel(), device="cpu").square_()
    return (squares % 1_000_003 % 2).float().view(shape)
