"""Our own matrix product. csrc/gemm/gemm.c has the method."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import native


def product(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`left @ right + bias` as `dtype`. It runs in bf16 if that or `left` is bf16.

    The matrices are not empty, and have one stride of 1.
    """
    (rows, depth), width = left.shape, right.shape[1]
    out, bias = left.new_empty(rows, width, dtype=dtype), native.as_floats(bias)
    shape = rows, depth, width
    native_library.call("gemm", matrix(left), matrix(right), bias, out, native.is_bf16(out), shape)
    return out


def matrix(tensor: Tensor) -> tuple[Tensor | int, ...]:
    """As `Matrix` in csrc/api.h."""
    return tensor, *tensor.stride(), native.is_bf16(tensor)


def rows_of(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous().view(-1, tensor.shape[-1])
