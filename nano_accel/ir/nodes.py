"""Operations on views of numbered buffers. They run in order, and hold no tensor of the user's."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.ops.expression import Expression
from nano_accel.ops.program import Sizes, dense_strides


@dataclasses.dataclass
class Buffer:
    numel: int
    dtype: torch.dtype
    # The slot of the tensor whose memory it is in each step: an input, or a gradient.
    slot: int | None = None
    # Whether the user gets a tensor in it.
    is_visible: bool = False
    constant: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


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
        return self.lies_as(dense_strides(self.shape, range(len(self.shape))))

    def lies_as(self, strides: Sizes) -> bool:
        sides = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or own == other for size, own, other in sides)

    def narrowed(self, dim: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = [*self.shape], [*self.strides]
        shape[dim], strides[dim] = length, strides[dim] * step
        offset = self.offset + start * self.strides[dim]
        return self._replace(offset=offset, shape=(*shape,), strides=(*strides,))

    def selected(self, dim: int, index: int) -> View:
        own, dim = self.narrowed(dim, index, 1), dim % len(self.shape)
        shape, strides = (each[:dim] + each[dim + 1 :] for each in (own.shape, own.strides))
        return own._replace(shape=shape, strides=strides)


@dataclasses.dataclass
class Pointwise:
    """The expression loads the operands, broadcast to `shape`. A smaller result gets its sums."""

    result: View
    operands: list[View]
    expression: Expression
    shape: Sizes

    @property
    def views(self) -> list[View]:
        return [*self.operands, self.result]


@dataclasses.dataclass
class Matmul:
    """The result is contiguous, and each factor has a stride of 1."""

    result: View
    left: View
    right: View
    bias: View | None

    @property
    def views(self) -> list[View]:
        return [self.left, self.right, self.result, *([self.bias] if self.bias else [])]


@dataclasses.dataclass
class Aten:
    """An operator with no lowering, which PyTorch runs. Its arguments have views for tensors."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    # Where each of its results is copied to. None for one that it has written in place.
    results: list[View | None]

    @property
    def views(self) -> list[View]:
        given = [*self.args, *self.kwargs.values(), self.results]
        parts = (each if type(each) is list else [each] for each in given)
        return [each for part in parts for each in part if type(each) is View]


Node = Pointwise | Matmul | Aten
