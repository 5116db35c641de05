"""Sums, and softmax with its relatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from nano_accel.ir.expression import Expression, make
from nano_accel.ir.nodes import View
from nano_accel.ops.lowerings.builder import Build, Builder, lowers, require, same
from nano_accel.ops.lowerings.pointwise import if_equal


def _dims(x: View, dims: Sequence[int] | None) -> Sequence[int]:
    return [each % max(len(x.shape), 1) for each in dims] if dims else range(len(x.shape))


@lowers("sum")
def _sum(b: Builder, x: View, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> None:
    b.sum(b.result, x.shape, _dims(x, dims), same, x)


@lowers("mean")
def _mean(b: Builder, x: View, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> None:
    b.mean(b.result, x.shape, _dims(x, dims), same, x)


@lowers("dot", "mv")
def _dot(b: Builder, x: View, vector: View) -> None:
    b.sum(b.result, x.shape, [len(x.shape) - 1], lambda x, y: x * y, x, vector)


@lowers("linalg_vector_norm")
def _norm(b: Builder, x: View, order: float = 2, dims: Any = None, *_: Any, **__: Any) -> None:
    """Of one value, PyTorch takes the size without squaring it."""
    require(order == 2 and x.numel > b.result.numel)
    b.sum(b.result, x.shape, _dims(x, dims), lambda x: x * x, x)
    b.map(b.result, functools.partial(make, "sqrt"), b.result)


def _along_rows(b: Builder, build: Build, dim: int, *operands: View) -> None:
    require(b.result.shape)
    b.by_rows(b.result.ending_in(dim), build, *(each.ending_in(dim) for each in operands))


def _shares(x: Expression) -> Expression:
    weights = make("exp", x - make("row_max", x))
    return weights / make("row_sum", weights)


@lowers("_softmax")
def _softmax(b: Builder, x: View, dim: int, _: bool) -> None:
    _along_rows(b, _shares, dim, x)


@lowers("_safe_softmax")
def _safe_softmax(b: Builder, x: View, dim: int, dtype: Any = None) -> None:
    """A row that is all minus infinity gives zeros."""

    def build(x: Expression) -> Expression:
        others = make("row_sum", if_equal(x, -math.inf, 0.0, 1.0))
        return if_equal(others, 0.0, 0.0, _shares(x))

    _along_rows(b, build, dim, x)


@lowers("_log_softmax")
def _log_softmax(b: Builder, x: View, dim: int, _: bool) -> None:
    def build(x: Expression) -> Expression:
        shifted = x - make("row_max", x)
        return shifted - _log_of_sum(shifted)

    _along_rows(b, build, dim, x)


@lowers("_softmax_backward_data")
def _softmax_backward(b: Builder, grad: View, y: View, dim: int, _: Any) -> None:
    _along_rows(b, lambda g, y: y * (g - make("row_sum", g * y)), dim, grad, y)


@lowers("_log_softmax_backward_data")
def _log_softmax_backward(b: Builder, grad: View, y: View, dim: int, _: Any) -> None:
    _along_rows(b, lambda g, y: g - make("exp", y) * make("row_sum", g), dim, grad, y)


@lowers("logsumexp")
def _logsumexp(b: Builder, x: View, dims: list[int], keepdim: bool = False) -> None:
    def build(x: Expression) -> Expression:
        largest = make("row_max", x)
        shift = if_equal(make("abs", largest), math.inf, 0.0, largest)
        return _log_of_sum(x - shift) + shift

    require(x.shape and len(dims) == 1)
    result = b.result.ending_in(dims[0]) if keepdim else b.result.unsqueezed(len(x.shape) - 1)
    b.by_rows(result, build, x.ending_in(dims[0]))


def _log_of_sum(x: Expression) -> Expression:
    return make("log", make("row_sum", make("exp", x)))
