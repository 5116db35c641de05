"""Shards a batch by rows, with differentiable slice, all-gather and all-reduce.

Outside a model every worker holds the true gradient. A worker's own rows carry N times theirs,
so that the mean of the parameters' gradients over the workers is the true one.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.split import fingerprint


class Layout(NamedTuple):
    """Where the batch lies in a tensor. That dimension may hold k entries for each sample.

    They are adjacent, as in a flattened (batch, k), or `interleaved`, as in (k, batch).
    """

    dim: int
    interleaved: bool = False


def stride_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from outermost to innermost in memory. RNG calls fill in this order."""
    strides = tensor.stride()
    if tensor.is_contiguous() or 0 in strides:
        return tuple(range(tensor.dim()))
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))


class Rows:
    """This worker's shard of a batch: `count` samples from `start`."""

    def __init__(self, group: Group, batch: int) -> None:
        self.group, self.batch = group, batch
        each, extra = divmod(batch, group.size)
        self.counts = [each + (rank < extra) for rank in range(group.size)]
        self.starts = [0, *itertools.accumulate(self.counts)]
        self.start, self.count = self.starts[group.rank], self.counts[group.rank]

    def layouts(self, own: Sequence[int], whole: Sequence[int]) -> list[Layout]:
        """The ways in which a tensor of shape `own` can be this worker's rows of shape `whole`."""
        if len(own) != len(whole):
            return []
        dims = [dim for dim in range(len(own)) if own[dim] != whole[dim]]
        if len(dims) != 1 or whole[dims[0]] % self.batch:
            return []
        each = whole[dims[0]] // self.batch
        if own[dims[0]] != each * self.count:
            return []
        return [Layout(dims[0]), Layout(dims[0], True)][: 2 if each > 1 else 1]

    def whole_shape(self, own: Sequence[int], layout: Layout) -> list[int]:
        shape = list(own)
        each, rest = divmod(shape[layout.dim], self.count)
        if rest:
            raise ValueError(f"shape {tuple(own)} does not hold {self.count} rows")
        shape[layout.dim] = each * self.batch
        return shape

    def take(self, whole: Tensor, layout: Layout) -> Tensor:
        """This worker's rows, without copying where they are adjacent."""
        own = by_sample(whole, layout, self.batch).narrow(0, self.start, self.count)
        return own.movedim(0, layout.dim + layout.interleaved).flatten(layout.dim, layout.dim + 1)

    def join(self, own: Tensor, layout: Layout, order: Sequence[int] | None = None) -> Tensor:
        """All-gathers every worker's rows into one tensor, outside autograd."""
        shape = self.whole_shape(own.shape, layout)
        whole = torch.empty_permuted(shape, [*(order or range(len(shape)))], dtype=own.dtype)
        places = by_sample(whole, layout, self.batch).split(self.counts)
        direct = all(place.is_contiguous() for place in places)
        parts = places if direct else [own.new_empty(place.shape) for place in places]
        parts[self.group.rank].copy_(by_sample(own, layout, self.count))
        self.group.all_gather(parts, "gathering a model's rows")
        if not direct:
            for place, part in zip(places, parts, strict=True):
                place.copy_(part)
        return whole

    def slice(self, whole: Tensor, layout: Layout) -> Tensor:
        if whole.requires_grad and torch.is_grad_enabled():
            return _Slice.apply(whole, self, layout)
        own = self.take(whole, layout)
        return own.clone() if layout.dim else own

    def gather(self, own: Tensor, layout: Layout, order: Sequence[int] | None = None) -> Tensor:
        return _AllGather.apply(own, self, layout, lambda: self.join(own, layout, order))

    def attach_gathered(self, own: Tensor, layout: Layout, whole: Tensor) -> Tensor:
        """`gather`, where `whole` already has every worker's rows."""
        return _AllGather.apply(own, self, layout, lambda: whole)


def by_sample(tensor: Tensor, layout: Layout, samples: int) -> Tensor:
    """A view whose first dimension counts the samples."""
    each = tensor.shape[layout.dim] // samples
    sizes = (each, samples) if layout.interleaved else (samples, each)
    return tensor.unflatten(layout.dim, sizes).movedim(layout.dim + layout.interleaved, 0)


def all_reduced(tensor: Tensor, group: Group, scale: float = 1.0) -> Tensor:
    """`scale` times the sum over the workers, as a new tensor."""
    return _AllReduce.apply(tensor, group, scale)


def replicated(tensor: Tensor, group: Group) -> Tensor:
    """A tensor that every worker uses whole: its gradient comes back averaged."""
    return _Replicated.apply(tensor, group)


def is_collective(node: Any) -> bool:
    """Whether this node of a graph is one of those below, whose backward is a collective."""
    return isinstance(getattr(node, "rows", None), Rows) or isinstance(
        getattr(node, "group", None), Group
    )


class _Slice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, rows: Rows, layout: Layout) -> Tensor:
        ctx.rows, ctx.layout = rows, layout
        return rows.take(whole, layout).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.rows.gather(grad / ctx.rows.group.size, ctx.layout), None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, rows: Rows, layout: Layout, make: Any) -> Tensor:
        ctx.rows, ctx.layout = rows, layout
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # the loss has gone straight to this worker's rows
            return None, None, None, None
        group = ctx.rows.group
        # It differs between workers if a later model read this output through an attribute.
        if len(set(group.barrier("a model's backward", fingerprint.of_tensors([grad])))) > 1:
            grad = all_reduced(grad, group, 1 / group.size)
        return ctx.rows.slice(grad, ctx.layout) * group.size, None, None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, scale: float) -> Tensor:
        ctx.group, ctx.scale = group, scale
        total = tensor.clone(memory_format=torch.contiguous_format)
        group.all_reduce([total], "a sum over the batch", scale)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_reduced(grad, ctx.group, ctx.scale), None, None


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_reduced(grad, ctx.group, 1 / ctx.group.size), None
