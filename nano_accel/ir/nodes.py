"""Operations on views of numbered buffers. They run in order, and hold no tensor of the user's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.ir.expression import Expression
from nano_accel.ir.strides import (
    Sizes,
    are_alike,
    broadcast_strides,
    contiguous_strides,
    dense_strides,
    order_of,
)


@dataclasses.dataclass(slots=True)
class Buffer:
    numel: int
    dtype: torch.dtype
    # The slot of the tensor whose memory it is in each step: an input, or a gradient.
    slot: int | None = None
    # Whether it outlasts the call that makes it: the user gets a tensor in it, or autograd does.
    is_kept: bool = False
    constant: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_temporary(self) -> bool:
        return self.slot is None and self.constant is None and not self.is_kept


class View(NamedTuple):
    """The offset and the strides count elements."""

    buffer: int
    offset: int
    shape: Sizes
    strides: Sizes
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.lies_as(contiguous_strides(self.shape))

    @property
    def is_dense(self) -> bool:
        return self.lies_as(dense_strides(self.shape, order_of(self.strides)))

    def fills(self, buffer: Buffer) -> bool:
        return self.numel == buffer.numel and self.is_dense

    def lies_as(self, strides: Sizes) -> bool:
        return strides == self.strides or are_alike(self.shape, self.strides, strides)

    def strided(self, shape: Sizes, strides: Sizes) -> View:
        return View(self.buffer, self.offset, shape, strides, self.dtype)

    def narrowed(self, dim: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = [*self.shape], [*self.strides]
        shape[dim], strides[dim] = length, strides[dim] * step
        offset = self.offset + start * self.strides[dim]
        return View(self.buffer, offset, (*shape,), (*strides,), self.dtype)

    def selected(self, dim: int, index: int) -> View:
        own, dim = self.narrowed(dim, index, 1), dim % len(self.shape)
        return own.strided(*(each[:dim] + each[dim + 1 :] for each in (own.shape, own.strides)))

    def unsqueezed(self, dim: int, count: int = 1) -> View:
        shape, strides = self.shape, self.strides
        return self.strided(
            (*shape[:dim], *[1] * count, *shape[dim:]),
            (*strides[:dim], *[0] * count, *strides[dim:]),
        )

    def ending_in(self, dim: int) -> View:
        """With that dimension moved to the end."""
        rest = self.selected(dim, 0)
        return self.strided((*rest.shape, self.shape[dim]), (*rest.strides, self.strides[dim]))

    def expanded(self, shape: Sizes) -> View:
        return self.strided(shape, broadcast_strides(self.shape, self.strides, len(shape)))


class Number(View):
    """A Python number that may change from step to step. Its buffer has it as a float32."""

    __slots__ = ()


@dataclasses.dataclass(slots=True)
class Pointwise:
    """The expression loads the operands, broadcast to `shape`. A smaller result gets its sums."""

    result: View
    operands: list[View]
    expression: Expression
    shape: Sizes

    @property
    def reads(self) -> list[View]:
        return self.operands

    @property
    def writes(self) -> list[View]:
        return [self.result]


@dataclasses.dataclass(slots=True)
class Matmul:
    """Each view is a batch of matrices. Rows are contiguous, or in a factor its columns may be."""

    result: View
    left: View
    right: View
    addend: View | None

    @property
    def reads(self) -> list[View]:
        return [self.left, self.right, *([self.addend] if self.addend else [])]

    @property
    def writes(self) -> list[View]:
        return [self.result]


@dataclasses.dataclass(slots=True)
class Index:
    """As `IndexNode` in csrc/api/plan.h. `index` has the shape of `walked`, and `picked` has too,
    but in the dimension that is indexed."""

    is_scatter: bool
    index: View
    walked: View
    picked: View
    dim: int
    wraps: bool = False
    ignored: int | None = None

    @property
    def reads(self) -> list[View]:
        return [self.index, self.picked, *[self.walked] * self.is_scatter]

    @property
    def writes(self) -> list[View]:
        return [self.picked if self.is_scatter else self.walked]


@dataclasses.dataclass(slots=True)
class Bernoulli:
    """It fills a flat buffer of bools from PyTorch's generator."""

    result: View
    probability: float

    @property
    def reads(self) -> list[View]:
        return []

    @property
    def writes(self) -> list[View]:
        return [self.result]


@dataclasses.dataclass(slots=True)
class Opaque:
    """An operator with no lowering, or a recurrent layer's kernel. Views stand for its tensors."""

    name: str
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    is_random: bool = False
    # Where each of its results is copied to. None for one that it has written in place.
    results: list[View | None] = dataclasses.field(default_factory=list)
    updated: list[View] = dataclasses.field(default_factory=list)

    @property
    def reads(self) -> list[View]:
        return _views_in([*self.args, *self.kwargs.values()])

    @property
    def writes(self) -> list[View]:
        return [*filter(None, self.results), *self.updated]


@dataclasses.dataclass(slots=True)
class Callback:
    """The user's hook, which is in that slot, may replace a gradient."""

    slot: int
    gradient: View
    # How many of the leaves' gradients are whole by then. The hook may read those.
    ready: int

    @property
    def reads(self) -> list[View]:
        return [self.gradient]

    writes = reads


Node = Pointwise | Matmul | Index | Bernoulli | Opaque | Callback


def is_random(node: Node) -> bool:
    return isinstance(node, Bernoulli) or (isinstance(node, Opaque) and node.is_random)


def _views_in(values: list[Any]) -> list[View]:
    found = []
    for each in values:
        if isinstance(each, View):
            found.append(each)
        elif type(each) is list:
            found += _views_in(each)
    return found
