"""Nodes as the tables that csrc/plan runs. Those between two of Python's are one native call."""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nano_accel.ir.nodes import Index, Matmul, Pointwise, View
from nano_accel.ir.strides import order_of
from nano_accel.ops import pointwise
from nano_accel.ops.program import Form
from nano_accel.system import native_library

Native = Pointwise | Matmul | Index

# Below this, waking other threads takes longer than it saves.
_VALUES_FOR_THREADS = 1 << 15
# A segment that touches fewer values keeps the GIL.
_BRIEF_VALUES = 1 << 18
_NO_INDEX = -(1 << 63)


class Segment:
    """An array of `PlanNode`, as in csrc/api/plan.h, with all that it points to."""

    def __init__(self, nodes: Sequence[Native]) -> None:
        self.words, self.count = array.array("q"), len(nodes)
        self._kept: list[Any] = []
        for node in nodes:
            if isinstance(node, Pointwise):
                self._program(node)
            elif isinstance(node, Matmul):
                self._product(node)
            else:
                self._index(node)
        self.is_brief = sum(x.numel for node in nodes for x in node.reads) < _BRIEF_VALUES
        self.scratch_bytes: int = native_library.call("segment_scratch", self.words, self.count)

    def _address(self, table: array.array[Any]) -> int:
        self._kept.append(table)
        return native_library.address_of(table)

    def _append(self, kind: int, own: Iterable[int], views: Sequence[View], threads: int) -> None:
        places = ((each.buffer, each.offset * each.dtype.itemsize) for each in views)
        tables = (array.array("q", words) for words in (own, itertools.chain(*places)))
        self.words.extend((kind, *map(self._address, tables), len(views), threads))

    def _program(self, node: Pointwise) -> None:
        views, shape = [*node.operands, node.result], node.shape
        output = ((len(node.operands), node.expression),)
        is_sum = node.result.shape != shape
        code = pointwise.compiled((), output) if is_sum else pointwise.compiled(output, ())
        order = tuple(range(len(shape)))
        if not code.needs_whole_rows:
            whole = (x.strides for x in views[::-1] if x.shape == shape and all(x.strides))
            order = order_of(strides) if (strides := next(whole, None)) else order
        forms = (Form(each.shape, each.strides, each.dtype) for each in views)
        slots = {slot: (0, form) for slot, form in enumerate(forms)}
        instructions, length, space, operands, _ = code.call(shape, order, slots, None)
        own = self._address(instructions), length, self._address(space), self._address(operands)
        threads = torch.get_num_threads() if math.prod(shape) >= _VALUES_FOR_THREADS else 1
        self._append(0, own, [views[slot] for slot in code.slots], threads)

    def _product(self, node: Matmul) -> None:
        views = [node.left, node.right, node.result, node.addend or node.result]
        own = *node.left.shape, node.right.shape[2], *(step for x in views for step in x.strides)
        self._append(1, own, views[: 3 + bool(node.addend)], torch.get_num_threads())

    def _index(self, node: Index) -> None:
        step, limit = node.picked.strides[node.dim], node.picked.shape[node.dim]
        views = node.index, node.walked, node.picked.selected(node.dim, 0).unsqueezed(node.dim)
        index, walked, picked = (each.unsqueezed(0, 4 - len(each.shape)) for each in views)
        strides = *index.strides, *walked.strides, *picked.strides
        ignored = _NO_INDEX if node.ignored is None else node.ignored
        own = node.is_scatter, *walked.shape, *strides, step, limit, node.wraps, ignored
        self._append(2, own, views, 1)
