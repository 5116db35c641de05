"""Gathers and scatters along one dimension."""

from __future__ import annotations

from typing import Any

import torch

from nano_accel.ir.nodes import Index, View
from nano_accel.ops.lowerings.builder import Builder, lowers, require

_MOST_DIMENSIONS = 4


def gather(b: Builder, result: View, x: View, dim: int, index: View, **options: Any) -> None:
    """The index is broadcast to the result."""
    _append(b, Index(False, index.expanded(result.shape), result, x, dim, **options))


def scatter(b: Builder, result: View, dim: int, index: View, source: View, **options: Any) -> None:
    """It adds to the result. The index is broadcast to the source."""
    _append(b, Index(True, index.expanded(source.shape), source, result, dim, **options))


def _append(b: Builder, node: Index) -> None:
    views = node.index, node.walked, node.picked
    require([each.dtype for each in views] == [torch.int64, torch.float32, torch.float32])
    require(all(each.numel and len(each.shape) == len(node.walked.shape) for each in views))
    require(0 < len(node.walked.shape) <= _MOST_DIMENSIONS)
    node.dim %= len(node.walked.shape)
    b.nodes.append(node)


def _along(index: View, x: View, dim: int) -> View:
    """For an index of one dimension."""
    require(len(index.shape) == 1 and x.shape)
    return index.unsqueezed(1, len(x.shape) - 1 - dim % len(x.shape))


def _of_rows(index: View, table: View) -> tuple[View, int, View]:
    """The table, its dimension and the index, for an index of any shape into the rows."""
    require(index.shape)
    dim = len(index.shape) - 1
    return table.unsqueezed(0, dim), dim, index.unsqueezed(dim + 1, len(table.shape) - 1)


def _start(b: Builder, x: View) -> View:
    return x if x == b.result else b.copy(b.result, x)


@lowers("gather")
def _gather(b: Builder, x: View, dim: int, index: View, sparse_grad: bool = False) -> None:
    gather(b, b.result, x, dim, index)


@lowers("scatter_add")
def _scatter_add(b: Builder, x: View, dim: int, index: View, source: View) -> None:
    require(len(index.shape) == len(source.shape))
    scatter(b, _start(b, x), dim, index, source.strided(index.shape, source.strides))


@lowers("index_select")
def _index_select(b: Builder, x: View, dim: int, index: View) -> None:
    gather(b, b.result, x, dim, _along(index, x, dim))


@lowers("index_add")
def _index_add(b: Builder, x: View, dim: int, index: View, source: View, alpha: Any = 1) -> None:
    require(alpha == 1 and len(x.shape) == len(source.shape))
    scatter(b, _start(b, x), dim, _along(index, x, dim), source)


@lowers("index")
def _index(b: Builder, x: View, indices: list[View | None]) -> None:
    require(len(indices) == 1 and indices[0])
    gather(b, b.result, *_of_rows(indices[0], x), wraps=True)  # type: ignore[arg-type]


@lowers("index_put", "_index_put_impl")
def _index_put(
    b: Builder, x: View, indices: list[Any], source: View, adds: bool = False, *_: Any
) -> None:
    require(adds and len(indices) == 1 and indices[0])
    require(source.shape == indices[0].shape + x.shape[1:])
    scatter(b, *_of_rows(indices[0], _start(b, x)), source, wraps=True)


@lowers("embedding")
def _embedding(b: Builder, table: View, index: View, *_: Any) -> None:
    gather(b, b.result, *_of_rows(index, table))


@lowers("embedding_dense_backward")
def _embedding_backward(
    b: Builder, grad: View, index: View, rows: int, padding: int, is_scaled: bool
) -> None:
    require(not is_scaled and grad.shape[:-1] == index.shape)
    scatter(b, *_of_rows(index, b.copy(b.result, 0.0)), grad, ignored=padding)
