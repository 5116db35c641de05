"""Has a node compute its operands itself, so that they never go through memory.

A pointwise node takes in the pointwise nodes before it, and a product takes in the sum after it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from nano_accel.ir import expression
from nano_accel.ir.expression import Expression, load, make
from nano_accel.ir.nodes import Buffer, Callback, Matmul, Node, Pointwise, View

_MOST_OPERANDS = 10
_SUM = load(0) + load(1)


@dataclasses.dataclass(slots=True)
class _Value:
    """What a node has filled a buffer with."""

    place: int
    readers: set[int] = dataclasses.field(default_factory=set)
    # Whether it has to be in memory: it outlasts the nodes, or a part of it is overwritten.
    is_stored: bool = False


def fused(nodes: Sequence[Node], buffers: Sequence[Buffer]) -> list[Node]:
    return _without_dead(_Fuser(nodes, buffers).run(), buffers)


class _Fuser:
    def __init__(self, nodes: Sequence[Node], buffers: Sequence[Buffer]) -> None:
        self._nodes: list[Node | None] = [*nodes]
        self._buffers = buffers
        # For each node, the values that it reads, by their buffers.
        self._sources: list[dict[int, _Value]] = []
        # For each buffer, the last node so far that has written to it.
        self._writers: dict[int, int] = {}
        values: dict[int, _Value] = {}
        for place, node in enumerate(nodes):
            self._sources.append(
                {x.buffer: values[x.buffer] for x in node.reads if x.buffer in values}
            )
            for value in self._sources[-1].values():
                value.readers.add(place)
            for view in node.writes:
                if view.fills(buffers[view.buffer]):
                    values[view.buffer] = _Value(place)
                elif view.buffer in values:
                    values.pop(view.buffer).is_stored = True
        for number, value in values.items():
            value.is_stored = not buffers[number].is_temporary

    def run(self) -> list[Node]:
        for place, node in enumerate(self._nodes):
            assert node is not None
            if isinstance(node, Callback):  # it may write to anything
                self._writers = dict.fromkeys(range(len(self._buffers)), place)
            elif isinstance(node, Pointwise):
                self._nodes[place] = self._as_product(place, node) or self._inlining(place, node)
            for view in node.writes:
                self._writers[view.buffer] = place
        return [each for each in self._nodes if each is not None]

    def _producer(self, value: _Value) -> Pointwise | Matmul | None:
        """One that could run now just as well."""
        node = self._nodes[value.place]
        if not isinstance(node, (Pointwise, Matmul)):
            return None
        is_current = all(self._writers.get(x.buffer, -1) <= value.place for x in node.reads)
        return node if is_current else None

    def _as_product(self, place: int, node: Pointwise) -> Matmul | None:
        result = node.result
        if node.expression is not _SUM or len({each.buffer for each in node.operands}) != 2:
            return None
        for x in (*node.operands, result):
            if (
                x.shape != node.shape
                or x.dtype is not torch.float32
                or not x.lies_as(result.strides)
            ):
                return None
        for own, other in (node.operands, node.operands[::-1]):
            value = self._sources[place].get(own.buffer)
            if value is None or value.is_stored or value.readers != {place}:
                continue
            product = self._producer(value)
            if not isinstance(product, Matmul) or product.addend:
                continue
            if own.fills(self._buffers[own.buffer]) and all(
                each.buffer != result.buffer for each in product.reads
            ):
                self._nodes[value.place], form = (
                    None,
                    (product.result.shape, product.result.strides),
                )
                return Matmul(
                    result.strided(*form), product.left, product.right, other.strided(*form)
                )
        return None

    def _inlining(self, place: int, node: Pointwise) -> Pointwise:
        operands: dict[View, Expression] = {}

        def loaded(view: View) -> Expression:
            return operands.setdefault(view, load(len(operands)))

        terms: dict[View, Expression] = {}
        room = _MOST_OPERANDS - len(node.operands)
        for number, value in self._sources[place].items():
            producer = self._producer(value)
            if not isinstance(producer, Pointwise) or len(producer.operands) > room + 1:
                continue
            views = [each for each in node.operands if each.buffer == number]
            is_alone = not value.is_stored and value.readers == {place}
            moved = [_operands_for(view, producer, node, is_alone) for view in views]
            if any(each is None for each in moved):
                continue
            for view, own in zip(views, moved, strict=True):
                term = expression.substituted(producer.expression, [*map(loaded, own or ())])
                is_bool = view.dtype is torch.bool
                terms[view] = make("if_equal", term, 0.0, 0.0, 1.0) if is_bool else term
            room -= len(producer.operands) - 1
            if is_alone:
                self._nodes[value.place] = None
        if not terms:
            return node
        given = [terms.get(each) or loaded(each) for each in node.operands]
        root = expression.substituted(node.expression, given)
        return Pointwise(node.result, [*operands], root, node.shape)


def _operands_for(view: View, producer: Pointwise, user: Pointwise, is_alone: bool) -> Any:
    """With those, the producer's expression gives `view` of its result. None if it should not."""
    result, root = producer.result, producer.expression
    if result.shape != producer.shape:
        return None
    is_whole = view.expanded(user.shape) == result.expanded(result.shape)
    if not is_whole and root.needs_whole_rows:
        return None
    is_repeated = 1 < view.numel < torch.Size(user.shape).numel()
    is_free = not root.arguments and all(x.buffer != result.buffer for x in producer.operands)
    if not (is_free or (is_alone and not is_repeated)):
        return None
    moved = [_through(view, result, each) for each in producer.operands]
    for each in moved:
        if each is None or (each.buffer == user.result.buffer and each != user.result):
            return None
    return moved


def _through(view: View, result: View, operand: View) -> View | None:
    """The part of `operand` from which that view of `result` is computed."""
    if operand.numel == 1:
        return operand.strided((), ())
    operand = operand.expanded(result.shape)
    if operand.lies_as(result.strides):
        offset = operand.offset + view.offset
        return View(operand.buffer, offset, view.shape, view.strides, operand.dtype)
    sides = zip(result.shape, result.strides, operand.strides, strict=True)
    steps = {(size, own): other for size, own, other in sides}
    strides = [
        steps.pop((size, step), None) if size > 1 and step else 0
        for size, step in zip(view.shape, view.strides, strict=True)
    ]
    return None if view.offset or None in strides else operand.strided(view.shape, (*strides,))  # type: ignore[arg-type]


def _without_dead(nodes: Sequence[Node], buffers: Sequence[Buffer]) -> list[Node]:
    """Only arithmetic is dropped. The other nodes may raise, or draw."""
    live: list[Node] = []
    read: set[int] = set()
    for node in reversed(nodes):
        if isinstance(node, (Pointwise, Matmul)):
            number = node.result.buffer
            if buffers[number].is_temporary and number not in read:
                continue
        live.append(node)
        read.update(each.buffer for each in node.reads)
    return live[::-1]
