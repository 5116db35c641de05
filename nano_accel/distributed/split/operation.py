"""A recorded torch function, with what its sharding rule says of it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.split.rows import Layout, Rows
from nano_accel.graph.nodes import Meta
from nano_accel.system.backend_flags import BackendFlags


class Mode(NamedTuple):
    """What decides a result's dtype, its kernel, and whether it has a gradient."""

    learns: bool
    autocast: torch.dtype | None
    flags: BackendFlags

    @classmethod
    def now(cls) -> Mode:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return cls(torch.is_grad_enabled(), autocast, BackendFlags.now())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with (
            torch.set_grad_enabled(self.learns),
            torch.autocast("cpu", self.autocast, self.autocast is not None, False),
            self.flags.entered(),
        ):
            yield


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for an operand among a function's arguments."""

    place: int


class Axis(NamedTuple):
    """A dimension along which the work falls apart: its place in each operand and each output.

    An operand that lacks it is needed whole.
    """

    operands: tuple[int | None, ...]
    outputs: tuple[int, ...]


class Sharding(NamedTuple):
    operands: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]


@dataclasses.dataclass(eq=False)
class Operation:
    """Equal calls are one operation, in the caller."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mode: Mode
    operands: tuple[Meta, ...]
    outputs: tuple[Meta, ...]
    # With none it runs whole, unless it is a "reshape".
    axes: Sequence[Axis] = ()
    # "reshape" and "expand" are given the shape of their result. "copy" may return its operand.
    # "batch_norm" takes statistics over the batch, and "lookup" may have a sparse gradient.
    kind: str = "other"
    is_view: bool = False
    in_place: bool = False
    # The operands that it updates, as BatchNorm does its statistics.
    writes: Sequence[int] = ()
    # Whether it is worth sharing when all its operands are whole.
    starts: bool = False
    macs: int = 0
    # The operands that autograd saves.
    saves: Sequence[int] = ()

    def __call__(self, operands: Sequence[Tensor], shape: Sequence[int], **more: Any) -> Any:
        if self.kind in ("reshape", "expand"):
            return self.function(operands[0], shape)
        args, kwargs = self.arguments(operands)
        return self.function(*args, **kwargs | more)

    def arguments(self, operands: Sequence[Tensor]) -> tuple[Any, dict[str, Any]]:
        kwargs = {name: _filled(value, operands) for name, value in self.kwargs.items()}
        return _filled(self.args, operands), kwargs

    def shape_for(self, rows: Rows | None, sharding: Sharding | None) -> Sequence[int]:
        shape = self.outputs[0].shape
        return rows.shape(shape, sharding.outputs[0]) if rows and sharding else shape

    def carrying(self, place: int, layout: Layout) -> Sharding | None:
        """How all is sharded if that operand is so. None if the rows would mix."""
        if self.kind == "reshape":
            moved = _reshaped(layout, self.operands[0].shape, self.outputs[0].shape)
            return moved and Sharding((layout,), (moved,))
        axis = next((each for each in self.axes if each.operands[place] == layout.dim), None)
        return axis and _along(axis, layout)

    def starting(self, size: int, batch: int) -> Sharding | None:
        """Along the first axis that has enough rows, or one of the length `batch`."""
        long = [(axis, self.outputs[0].shape[axis.outputs[0]]) for axis in self.axes]
        long = [each for each in long if each[1] >= size]
        if not (self.starts and long):
            return None
        axis, length = next((each for each in long if each[1] == batch), long[0])
        return _along(axis, Layout(0, length))


def _along(axis: Axis, layout: Layout) -> Sharding:
    operands = (None if dim is None else layout._replace(dim=dim) for dim in axis.operands)
    return Sharding(tuple(operands), tuple(layout._replace(dim=dim) for dim in axis.outputs))


def _reshaped(layout: Layout, old: Sequence[int], new: Sequence[int]) -> Layout | None:
    """The batch must lie inside one of the new dimensions."""
    after = layout.inner * math.prod(old[layout.dim + 1 :])
    for dim, length in enumerate(new):
        inner, rest = divmod(after, math.prod(new[dim + 1 :]))
        if not rest and length % (inner * layout.batch) == 0:
            return Layout(dim, layout.batch, inner)
    return None


def _filled(value: Any, operands: Sequence[Tensor]) -> Any:
    kind = type(value)
    if kind is Slot:
        return operands[value.place]
    return kind([_filled(each, operands) for each in value]) if kind in (tuple, list) else value
