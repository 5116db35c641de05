"""Operators that fill, join and pad."""

from __future__ import annotations

from typing import Any

from nano_accel.ir.nodes import View
from nano_accel.ir.strides import Sizes
from nano_accel.ops.lowerings.builder import Builder, lowers, require


@lowers("zero", "zeros", "zeros_like", "new_zeros")
def _zeros(b: Builder, *_: Any, **__: Any) -> None:
    b.copy(b.result, 0.0)


@lowers("ones", "ones_like", "new_ones")
def _ones(b: Builder, *_: Any, **__: Any) -> None:
    b.copy(b.result, 1.0)


@lowers("fill", "full", "full_like", "new_full", "scalar_tensor")
def _full(b: Builder, *args: Any, **_: Any) -> None:
    b.copy(b.result, args[-1])


@lowers("cat")
def _cat(b: Builder, parts: list[View], dim: int = 0) -> None:
    start = 0
    for part in (each for each in parts if each.numel):
        b.copy(b.result.narrowed(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


@lowers("stack")
def _stack(b: Builder, parts: list[View], dim: int = 0) -> None:
    for place, part in enumerate(parts):
        b.copy(b.result.selected(dim, place), part)


@lowers("select_backward")
def _select_backward(b: Builder, grad: View, sizes: Sizes, dim: int, index: int) -> None:
    b.copy(b.copy(b.result, 0.0).selected(dim, index % sizes[dim]), grad)


@lowers("slice_backward")
def _slice_backward(b: Builder, grad: View, sizes: Sizes, dim: int, *bounds: int) -> None:
    taken = range(sizes[dim])[slice(*bounds)]
    if len(taken) < sizes[dim]:
        b.copy(b.result, 0.0)
    b.copy(b.result.narrowed(dim, taken.start, len(taken), taken.step), grad)


@lowers("constant_pad_nd")
def _pad(b: Builder, x: View, margins: list[int], value: float = 0) -> None:
    """A negative margin cuts."""
    inner = b.result
    for dim, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True), 1):
        require((length := x.shape[-dim] + min(before, 0) + min(after, 0)) > 0)
        x = x.narrowed(-dim, max(-before, 0), length)
        inner = inner.narrowed(-dim, max(before, 0), length)
    if inner.shape != b.result.shape:
        b.copy(b.result, value)
    b.copy(inner, x)
