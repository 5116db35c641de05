"""The GEMMs and the bias gradient that the operators share. csrc/gemm has the methods."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from nano_accel.ops import arithmetic, layouts
from nano_accel.ops.candidates import Implementation
from nano_accel.ops.epilogue import Epilogue
from nano_accel.ops.rows import Listed, Rows
from nano_accel.system import native_library

# Below this, PyTorch's sum is as fast as our bias gradient.
_FEWEST_VALUES = 1 << 17
# The sparse GEMM's lists of nonzeros take up to twice the memory of its left factor.
MOST_SPARSE_VALUES = 1 << 23
# With more nonzeros than this, a dense GEMM is faster.
_MOST_PERCENT = 60
# With more rows than this that are not zero, skipping the others gains less than the tuned GEMM.
_MOST_PERCENT_OF_ROWS = 90
# With a side below this, rounding the other operand costs more than a coarse product saves.
_FEWEST_TO_ROUND = 32


def multiply(
    left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype, rows: Rows | None = None
) -> Tensor:
    """`left @ right + bias` as `dtype`. It runs in bf16 if that or `left` is bf16.

    The matrices are not empty, and have one stride of 1. If `rows` lists some rows of a row-major
    `left`, in rising order, the others become zeros.
    """
    (count, depth), width = left.shape, right.shape[1]
    out, bias = left.new_empty(count, width, dtype=dtype), layouts.as_floats(bias)
    given = matrix(left, rows), matrix(right), bias, out, dtype is torch.bfloat16, count
    native_library.call("gemm", *given, (count if rows is None else rows.count, depth, width))
    return out


def multiply_with(
    epilogue: Epilogue,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    rows: Rows | None = None,
    *,
    in_bf16: bool = False,
) -> Tensor:
    """`multiply` of float32 rows, or its twin in bf16, which runs the epilogue as it goes."""
    count = left.shape[0]
    shape = count if rows is None else rows.count, *right.shape
    out = layouts.floats(count, shape[2])
    given = matrix(left, rows), matrix(right), bias, out, count, shape, in_bf16
    epilogue.run_with(out, functools.partial(native_library.call, "fused_gemm", *given))
    return out


def multiply_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` of float32 tensors, without a gradient."""
    (width, depth), bias = weight.shape, layouts.as_floats(bias)
    out = layouts.floats(*x.shape[:-1], width)
    shape = x.numel() // depth, depth, width
    native_library.call("few_rows_gemm", x.contiguous(), weight.contiguous(), bias, out, shape)
    return out


def multiply_transposed(left: Tensor, right: Tensor, rows: Rows) -> Tensor:
    """`left[rows].T @ right[rows]`, of row-major float32 matrices."""
    if 1 in (left.shape[1], right.shape[1]):  # both its strides are 1, which hides its layout
        index = rows.index[: int(rows.count)]
        return multiply(left[index].t(), right[index], None, torch.float32)
    out = layouts.floats(left.shape[1], right.shape[1])
    factors = _transposed(left, rows), matrix(right, rows)
    native_library.call(
        "gemm", *factors, None, out, False, len(out), (len(out), rows.count, out.shape[1])
    )
    return out


@dataclasses.dataclass(frozen=True)
class Coarse:
    """`multiply` and `multiply_transposed` of float32 matrices, in a coarse arithmetic."""

    arithmetic: str

    def __call__(
        self,
        left: Tensor,
        right: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype = torch.float32,
        rows: Rows | None = None,
    ) -> Tensor:
        shape = left.shape[0] if rows is None else rows.count, *right.shape
        if any(size < _FEWEST_TO_ROUND for size in shape):
            return multiply(left, right, bias, dtype, rows)
        return self._product(matrix(left, rows), matrix(right), bias, left.shape[0], shape)

    def transposed(self, left: Tensor, right: Tensor, rows: Rows) -> Tensor:
        shape = left.shape[1], rows.count, right.shape[1]
        if any(size < _FEWEST_TO_ROUND for size in shape):
            return multiply_transposed(left, right, rows)
        return self._product(_transposed(left, rows), matrix(right, rows), None, shape[0], shape)

    def _product(self, left: Any, right: Any, bias: Any, count: int, shape: Any) -> Tensor:
        out, bias = layouts.floats(count, shape[2]), layouts.as_floats(bias)
        native_library.call(f"{self.arithmetic}_gemm", left, right, bias, out, count, shape)
        return out


def coarse() -> dict[str, Coarse]:
    """Those that `precision` allows, by name."""
    return {name: Coarse(name) for name in arithmetic.allowed()}


def nonzero_rows(grad: Tensor, x: Tensor | None, among: Rows | None = None) -> Listed:
    """The rows that matter to a product's gradients, or all if that would leave out few or all.

    Those that `among` leaves out are known not to matter.
    """
    count, width = grad.shape
    index = torch.empty(count, dtype=torch.int64, device="cpu")
    of_x = (None, 0, 0, False, None, None) if x is None else matrix(x)
    shape = count if among is None else among.count, 0 if x is None else x.shape[1], width
    given = matrix(grad, among), of_x, shape, _MOST_PERCENT_OF_ROWS * count // 100, count, index
    return Listed(index, native_library.call("nonzero_rows", *given))


def matrix(tensor: Tensor, rows: Rows | None = None) -> tuple[Any, ...]:
    """As `Matrix` in csrc/api/gemm.h."""
    return tensor, *tensor.stride(), tensor.dtype is torch.bfloat16, rows and rows.index, None


def _transposed(tensor: Tensor, rows: Rows) -> tuple[Any, ...]:
    return tensor, 1, tensor.stride(0), False, None, rows.index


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


def dense_of(multiply: Implementation) -> Implementation:
    """The dense product that a `sparse_multiply` was given, or else `multiply` itself."""
    if isinstance(multiply, functools.partial) and multiply.func is sparse_multiply:
        return multiply.args[0]
    return multiply


def unless_dense(multiply: Implementation, left: Tensor) -> Implementation:
    """A `sparse_multiply` gives way to its dense product, if that would do the work."""
    dense = dense_of(multiply)
    return dense if dense is multiply or _is_dense(left) else multiply


def _is_dense(left: Tensor) -> bool:
    return native_library.call("percent_nonzero", left, left.numel()) > _MOST_PERCENT


def sparse_multiply(
    dense: Implementation, left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """As `dense`, which does the work unless `left` has many zeros to skip and `right` is finite.

    The matrices are contiguous, or the transposes of such.
    """
    if _is_dense(left):
        return dense(left, right, bias, dtype)
    (rows, depth), width = left.shape, right.shape[1]
    factors, out = (matrix(left), matrix(right)), layouts.floats(rows, width)
    is_done = native_library.call("sparse_gemm", *factors, bias, out, (rows, depth, width))
    return out if is_done else dense(left, right, bias, dtype)
