"""Nodes as the tables that csrc/plan runs. Those between two of PyTorch's are one native call."""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from nano_accel.ir.nodes import Aten, Matmul, Node, Pointwise, View
from nano_accel.ops import pointwise, program
from nano_accel.ops.program import Form
from nano_accel.system import native_library

# Below these, waking other threads takes longer than it saves.
_VALUES_FOR_THREADS, _MACS_FOR_THREADS = 1 << 16, 1 << 21
_NODE_WORDS = 14


class Segment:
    """An array of `PlanNode`, as in csrc/api/plan.h, with all that it points to."""

    def __init__(self, nodes: Sequence[Pointwise | Matmul]) -> None:
        self.words, self.count = array.array("q"), len(nodes)
        self._kept: list[Any] = []
        for node in nodes:
            words = self._product(node) if isinstance(node, Matmul) else self._program(node)
            self.words.extend(words + [0] * (_NODE_WORDS - len(words)))
        self.scratch_bytes: int = native_library.call("segment_scratch", self.words, self.count)

    def _address(self, table: array.array[Any]) -> int:
        self._kept.append(table)
        return native_library.address_of(table)

    def _head(self, views: Sequence[View], is_large: bool) -> list[int]:
        places = ((each.buffer, each.offset * each.dtype.itemsize) for each in views)
        table = array.array("q", itertools.chain(*places))
        return [self._address(table), len(views), torch.get_num_threads() if is_large else 1]

    def _product(self, node: Matmul) -> list[int]:
        shape = *node.left.shape, node.right.shape[1]
        head = self._head(node.views, math.prod(shape) >= _MACS_FOR_THREADS)
        return [*head, 0, 0, 0, 0, *shape, *node.left.strides, *node.right.strides]

    def _program(self, node: Pointwise) -> list[int]:
        views, shape = node.views, node.shape
        output = ((len(node.operands), node.expression),)
        is_sum = node.result.shape != shape
        code = pointwise.compiled((), output) if is_sum else pointwise.compiled(output, ())
        forms = [Form(each.shape, each.strides, each.dtype is torch.bool) for each in views]
        order = tuple(range(len(shape)))
        if not code.needs_whole_rows:
            like = forms[0] if is_sum else forms[-1]
            order = program.order_of(like.strides) if all(like.strides) else order
        slots = {slot: (0, form) for slot, form in enumerate(forms)}
        instructions, length, space, operands, _ = code.call(shape, order, slots, None)
        head = self._head([views[n] for n in code.slots], math.prod(shape) >= _VALUES_FOR_THREADS)
        return [*head, self._address(instructions), length, *map(self._address, (space, operands))]


def of(nodes: Sequence[Node]) -> list[Segment | Aten]:
    found: list[Segment | Aten] = []
    for is_aten, run in itertools.groupby(nodes, lambda node: isinstance(node, Aten)):
        own: list[Any] = [*run]
        found += own if is_aten else [Segment(own)]
    return found
