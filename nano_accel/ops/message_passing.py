"""Gather, scale and scatter along a graph's edges, as one sparse product.

No message is ever stored. csrc/scatter has the kernels.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from nano_accel.ops import layouts
from nano_accel.ops.candidates import are_plain
from nano_accel.system import autograd, native_library

_MOST_INT32 = 2**31 - 1
_MOST_CACHED = 32
_MOST_CACHED_BYTES = 256 << 20


def fits(x: Tensor, source: Tensor, weight: Tensor | None, target: Tensor) -> bool:
    """Whether `aggregate` takes these. It does not read the indices."""
    if not (_is_float32(x) and x.dim() == 2 and x.is_contiguous() and x.numel()):
        return False
    if not (_is_index(source) and _is_index(target) and source.shape == target.shape):
        return False
    edges = source.numel()
    if not 0 < edges <= _MOST_INT32 or x.shape[0] > _MOST_INT32 or not native_library.loaded():
        return False
    if weight is None:
        return True
    is_matrix = _is_float32(weight) and weight.dim() == 2 and weight.numel() > 0
    return is_matrix and weight.shape[0] == edges and x.shape[1] % weight.shape[1] == 0


def aggregate(
    x: Tensor, source: Tensor, weight: Tensor | None, target: Tensor, base: Tensor | None, rows: int
) -> Tensor:
    """`base.index_add(0, target, x.index_select(0, source) * weight)`, for operands that fit.

    `base` is (rows, columns), and None stands for zeros. `weight` is None or (edges, heads), and
    each head scales its share of neighbouring columns. An index out of range is an IndexError.
    """
    if not fits(x, source, weight, target) or not 0 <= rows <= _MOST_INT32:
        raise ValueError("aggregate can't take these operands. Ask `fits` first.")
    if base is not None and not (_is_float32(base) and base.shape == (rows, x.shape[1])):
        raise ValueError(f"base must be float32 and of shape {(rows, x.shape[1])}.")
    if torch.is_grad_enabled() and weight is not None and weight.requires_grad:
        x = x.clone()  # plain saves the gathered rows, so x may change before backward
    return Aggregate.apply(x, source, weight, target, base, rows)


def _is_float32(tensor: Tensor) -> bool:
    return are_plain(tensor) and tensor.dtype is torch.float32


def _is_index(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype in (torch.int64, torch.int32)
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.dim() == 1
    )


class Aggregate(autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        source: Tensor,
        weight: Tensor | None,
        target: Tensor,
        base: Tensor | None,
        rows: int,
    ) -> Tensor:
        wants_x, _, wants_weight, *_ = ctx.needs_input_grad
        sources = _ends(source, x.shape[0])
        ctx.nodes, ctx.heads = x.shape[0], 1 if weight is None else weight.shape[1]
        # With x, it stands for the rows as they were gathered.
        ctx.gathered = sources if wants_weight else None
        ctx.save_for_backward(
            x if wants_weight else None,
            source if wants_x else None,
            weight if wants_x else None,
            target if wants_x or wants_weight else None,
        )
        return _product(x, sources, weight, _ends(target, rows), base)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, source, weight, target = ctx.saved_tensors
        wants_x, _, wants_weight, _, wants_base, _ = ctx.needs_input_grad
        grad_x = grad_weight = None
        if (wants_x or wants_weight) and layouts.can_take(grad):
            dense, targets = grad.resolve_neg().contiguous(), _ends(target, grad.shape[0])
            if wants_x:
                grad_x = _product(dense, targets, weight, _ends(source, ctx.nodes), None)
            if wants_weight:
                grad_weight = _dots(x, ctx.gathered, dense, targets, ctx.heads)
        elif wants_x or wants_weight:
            edges, columns = target.shape[0], grad.shape[1]
            messages = grad.index_select(0, target).reshape(edges, ctx.heads, -1)
            if wants_x:
                scaled = messages if weight is None else messages * weight[:, :, None]
                zeros = grad.new_zeros(ctx.nodes, columns)
                grad_x = zeros.index_add(0, source, scaled.reshape(edges, columns))
            if wants_weight:
                # A new tensor: the cached one may have been made in inference mode.
                gathered = x.index_select(0, ctx.gathered.copy.long())
                grad_weight = (messages * gathered.view(messages.shape)).sum(2)
        return grad_x, None, grad_weight, None, grad if wants_base else None, None


class _Ends:
    """One end of every edge: our own copy of the indices, all below `nodes`."""

    def __init__(self, indices: Tensor, nodes: int) -> None:
        self.edges, self.nodes = indices.shape[0], nodes
        self.copy = _int32(self.edges)
        if not native_library.call("copy_indices", _indices(indices), self.copy, self.edges, nodes):
            raise IndexError("index out of range in self")
        self.bytes = 4 * (2 * self.edges + nodes + 1)  # with `csr`
        self.address = indices.data_ptr()  # only a hint at what to compare first

    def equals(self, indices: Tensor) -> bool:
        return native_library.call("same_indices", _indices(indices), self.copy, self.edges)

    @functools.cached_property
    def csr(self) -> tuple[Tensor, Tensor]:
        """As `EdgeCsr` in csrc/api/scatter.h."""
        csr = _int32(self.nodes + 1), _int32(self.edges)
        native_library.call("sort_edges", self.copy, csr, self.edges, self.nodes)
        return csr


# The most recently used come first. It is replaced whole, so that threads need no lock.
_cache: tuple[_Ends, ...] = ()


def _ends(indices: Tensor, nodes: int) -> _Ends:
    """Compares every value, since NumPy or `.data` can change one without a trace."""
    global _cache
    edges, address = indices.shape[0], indices.data_ptr()
    alike = [each for each in _cache if each.edges == edges and each.nodes == nodes]
    alike.sort(key=lambda each: each.address != address)
    found = next((each for each in alike if each.equals(indices)), None) or _Ends(indices, nodes)
    kept, room = [], _MOST_CACHED_BYTES
    for each in (found, *(each for each in _cache if each is not found)):
        if each.bytes <= room:
            kept.append(each)
            room -= each.bytes
    _cache = tuple(kept[:_MOST_CACHED])
    return found


def _product(
    x: Tensor, sources: _Ends, weight: Tensor | None, targets: _Ends, base: Tensor | None
) -> Tensor:
    out = layouts.floats(targets.nodes, x.shape[1])
    weights = (None, 0, 0) if weight is None else (weight, *weight.stride())
    shape = _shape(x, sources, targets, 1 if weight is None else weight.shape[1])
    base = layouts.as_floats(base)
    native_library.call("aggregate", x, sources.copy, weights, targets.csr, base, out, shape)
    return out


def _dots(x: Tensor, sources: _Ends, y: Tensor, targets: _Ends, heads: int) -> Tensor:
    dots, shape = layouts.floats(sources.edges, heads), _shape(x, sources, targets, heads)
    native_library.call("edge_dots", x, sources.copy, y, targets.copy, dots, shape)
    return dots


def _shape(x: Tensor, sources: _Ends, targets: _Ends, heads: int) -> tuple[int, ...]:
    """As `AggregateShape` in csrc/api/scatter.h."""
    return sources.nodes, targets.nodes, sources.edges, x.shape[1], heads


def _indices(tensor: Tensor) -> tuple[Tensor, int, bool]:
    """As `Indices` in csrc/api/scatter.h."""
    return tensor, tensor.stride(0), tensor.dtype is torch.int64


def _int32(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int32, device="cpu")
