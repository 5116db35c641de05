"""The GEMMs and the bias gradient that the operators share. csrc/gemm has the methods."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel.ops import layouts
from nano_accel.ops.candidates import Implementation
from nano_accel.system import native_library

# Below this, PyTorch's sum is as fast as our bias gradient.
_FEWEST_VALUES = 1 << 17
# The sparse GEMM's lists of nonzeros take up to twice the memory of its left factor.
MOST_SPARSE_VALUES = 1 << 23
# With more nonzeros than this, a dense GEMM is faster.
_MOST_PERCENT = 60


def multiply(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`left @ right + bias` as `dtype`. It runs in bf16 if that or `left` is bf16.

    The matrices are not empty, and have one stride of 1.
    """
    (rows, depth), width = left.shape, right.shape[1]
    out, bias = left.new_empty(rows, width, dtype=dtype), layouts.as_floats(bias)
    shape = rows, depth, width
    native_library.call("gemm", matrix(left), matrix(right), bias, out, layouts.is_bf16(out), shape)
    return out


def matrix(tensor: Tensor) -> tuple[Tensor | int, ...]:
    """As `Matrix` in csrc/api/gemm.h."""
    return tensor, *tensor.stride(), layouts.is_bf16(tensor)


def rows_of(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous().view(-1, tensor.shape[-1])


def bias_gradient(grad: Tensor) -> Tensor:
    """The sums of a contiguous matrix's columns, or of an NHWC image's channels."""
    width = grad.shape[1]
    is_worth = grad.numel() >= _FEWEST_VALUES and width % layouts.CHANNELS == 0
    if not (is_worth and layouts.can_take(grad) and native_library.loaded()):
        return grad.movedim(1, -1).reshape(-1, width).sum(0)
    sums = layouts.floats(width)
    native_library.call(
        "bias_gradient", grad, sums, grad.numel() // width, width, layouts.is_bf16(grad)
    )
    return sums


def sparse_multiply(
    dense: Implementation, left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """As `dense`, which does the work unless `left` has many zeros to skip and `right` is finite.

    The matrices are contiguous, or the transposes of such.
    """
    if native_library.call("percent_nonzero", left, left.numel()) > _MOST_PERCENT:
        return dense(left, right, bias, dtype)
    (rows, depth), width = left.shape, right.shape[1]
    factors, out = (matrix(left), matrix(right)), layouts.floats(rows, width)
    is_done = native_library.call("sparse_gemm", *factors, bias, out, (rows, depth, width))
    return out if is_done else dense(left, right, bias, dtype)
