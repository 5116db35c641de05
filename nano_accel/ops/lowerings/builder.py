"""What a lowering writes its nodes with, and the table of lowerings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch

from nano_accel.ir.expression import Expression, Term, load, make
from nano_accel.ir.nodes import Buffer, Node, Pointwise, View
from nano_accel.ir.strides import Sizes, contiguous_strides

# It takes a builder, and then the operator's arguments with views for tensors.
Lowering = Callable[..., object]
L = TypeVar("L", bound=Lowering)
# Gives an expression. It takes one for each view, and the other arguments as they are.
Build = Callable[..., Term]

# By the operator's name, without its overload. One that works in place is as its twin.
LOWERINGS: dict[str, Lowering] = {}
_MOST_DIMENSIONS = 5
_LONGEST_ROW = 1 << 14


class _NotLowered(Exception):
    """These arguments are left to PyTorch."""


def require(condition: object) -> None:
    if not condition:
        raise _NotLowered


def lowers(*names: str) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def lowered(name: str, builder: Builder, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the builder now has the operator's nodes."""
    try:
        require(name in LOWERINGS)
        LOWERINGS[name](builder, *args, **kwargs)
    except _NotLowered:
        return False
    return True


def same(x: Term) -> Term:
    return x


class Builder:
    """`results` are the operator's, with None for one that was not asked for."""

    def __init__(self, results: list[Any], add_buffer: Callable[[Buffer], int]) -> None:
        self.results, self.result = results, results[0]
        self.nodes: list[Node] = []
        self._add_buffer = add_buffer

    def new(self, shape: Sizes, dtype: torch.dtype = torch.float32) -> View:
        number = self._add_buffer(Buffer(torch.Size(shape).numel(), dtype))
        return View(number, 0, shape, contiguous_strides(shape), dtype)

    def map(self, result: View, build: Build, *args: Any, **kwargs: Any) -> View:
        self._over(result.shape, result, build, *args, **kwargs)
        return result

    def copy(self, result: View, source: View | float) -> View:
        return self.map(result, same, source)

    def sum(
        self, result: View, shape: Sizes, dims: Collection[int], build: Build, *args: Any
    ) -> View:
        """Of `build(*args)` along `dims`. The result may keep those dimensions or not."""
        require(result.is_contiguous and result.dtype is torch.float32)
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        self._over(shape, result.strided(kept, contiguous_strides(kept)), build, *args)
        return result

    def mean(
        self, result: View, shape: Sizes, dims: Collection[int], build: Build, *args: Any
    ) -> View:
        self.sum(result, shape, dims, build, *args)
        count = torch.Size(shape).numel() // result.numel
        return self.map(result, lambda total: make("div", total, count), result)

    def by_rows(self, result: View, build: Build, x: View, *others: Any) -> View:
        """`build` may reduce the last dimension of `x`. The result has that, or a size of 1."""
        require(x.shape and x.shape[-1] <= _LONGEST_ROW)
        self.map(result.expanded(x.shape) if result.shape != x.shape else result, build, x, *others)
        return result

    def _over(self, shape: Sizes, result: View, build: Build, *args: Any, **kwargs: Any) -> None:
        operands: list[View] = []

        def term(value: Any) -> Any:
            require(type(value) is not complex)
            if not isinstance(value, View):
                return value
            operands.append(value)
            return load(len(operands) - 1)

        root = build(*map(term, args), **{name: term(value) for name, value in kwargs.items()})
        require(len(shape) <= _MOST_DIMENSIONS)
        for each in (*operands, result):
            require(0 not in each.shape and each.dtype in (torch.float32, torch.bool))
        root = root if isinstance(root, Expression) else make("constant", low=root)
        self.nodes.append(Pointwise(result, operands, root, shape))
