"""Finds the rows of each value that anything reads, from the outputs back to the inputs.

A label that is ignored needs no logits, a key that is masked no value, and `x[:, 0]` one token.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from nano_accel.graph.nodes import Graph, Node
from nano_accel.graph.rewrites.pointwise import is_simple
from nano_accel.ir import expression
from nano_accel.ops import layouts
from nano_accel.ops.fused_attention import Attention, Scores
from nano_accel.ops.fused_norm import FusedNorm
from nano_accel.ops.rows import LiveRows

# None stands for all the rows.
Rows = LiveRows | None
# With more of them live, skipping the others is not worth its cost.
_MOST_PERCENT = 94
_LOSS = "cross_entropy"
# The kinds of call that compute nothing.
_SAME_ROWS = "cast", "copy", "detach", "reshape"
_MAY_LEAVE_ROWS = "strided", _LOSS, "fused"
MOVES = *_SAME_ROWS, "strided"


def can_skip(graph: Graph) -> bool:
    """Nothing is skipped before a write, since such a graph can't run a second time."""
    has_writes = any(node.call and node.call.writes for node in graph.nodes)
    has_products = bool(graph.of_kind("linear"))
    return has_products and not has_writes and any(map(_may_leave_rows, graph.nodes))


def _may_leave_rows(node: Node) -> bool:
    if node.kind == "strided" and "whole" not in node.options:
        return node.meta.numel < node.inputs[0].meta.numel
    kernel = node.options.get("kernel")
    is_masked = isinstance(kernel, Attention) and any(kernel.scores[:3])
    return is_masked or node.kind == _LOSS


class Demand:
    """`rows` has the values of which only some rows are needed.

    With `spares_visible`, that may be a value that Python holds, if the graph itself uses it.
    """

    def __init__(self, graph: Graph, inputs: Mapping[int, Tensor], spares_visible: bool) -> None:
        self._graph, self._inputs, self._has_empty_softmax = graph, inputs, False
        self._by_flags: dict[bytes, LiveRows] = {}
        # Layers repeat, and so do their calls and their rows.
        self._memo: dict[Any, Any] = {}
        self.find(spares_visible)

    def find(self, spares_visible: bool) -> None:
        graph, inputs = self._graph, self._inputs
        self.rows: dict[Node, LiveRows] = {}
        # Those and the others of which some user reads only some rows.
        self.partly_read: set[Node] = set()
        whole = {n.base for n in graph.nodes if n.is_visible and not (spares_visible and n.users)}
        for node in reversed(graph.nodes):
            if node.call is None:
                continue
            if node in whole:
                self.rows.pop(node, None)
            if node not in self.rows and node.call.kind not in _MAY_LEAVE_ROWS:
                whole.update(node.inputs)
                continue
            asked = self._of_operands(node, self.rows.get(node))
            for each, rows in zip(node.inputs, asked, strict=True):
                if rows is not None:
                    self.partly_read.add(each)
                if rows is not None and each in self.rows:
                    rows = self._union(rows, self.rows[each])
                if rows is None or each.call is None:
                    whole.add(each)
                else:
                    self.rows[each] = rows
        # In plain, a NaN in a row that nobody reads still reaches the weights' gradients.
        given = (inputs[node.number] for node in self.partly_read if node.call is None)
        if self._has_empty_softmax or not all(map(layouts.is_finite, given)):
            self.rows.clear()

    def to_check(self) -> set[Node]:
        """The values in which a NaN or an infinity would not show in another of them too."""
        own = {node for node in self.partly_read if node.call and not self._shows_elsewhere(node)}
        return own | {user for node in self.rows for user in node.users if user.kind == _LOSS}

    def _shows_elsewhere(self, node: Node) -> bool:
        if node.kind in MOVES:
            return node.inputs[0] in self.partly_read
        rows = self.rows.get(node)
        return rows is not None and self._is_carried_on(node, rows)

    def _is_carried_on(self, node: Node, rows: LiveRows) -> bool:
        for user in node.users:
            if user.kind == _LOSS and len(node.users) == 1:
                return True
            if self.rows.get(user) is rows and (
                self._is_carried_on(user, rows)
                if user.kind in _SAME_ROWS
                else user.inputs.index(node) in _carried(user)
            ):
                return True
        return False

    def saved_macs(self) -> float:
        linear = ((node, rows) for node, rows in self.rows.items() if node.kind == "linear")
        return sum(node.options["macs"] * (1 - r.count / len(r.flags)) for node, r in linear)

    def _of_operands(self, node: Node, rows: Rows) -> list[Rows]:
        kind, kernel, others = node.kind, node.options.get("kernel"), [None] * len(node.inputs)
        if kind == "strided":
            return [self._once(_through_window, node, rows)]
        if kind == _LOSS:
            labels = self._inputs[node.inputs[1].number]
            return [self._live(labels != node.options["settings"][0]), None]
        if isinstance(kernel, Attention):
            keys = self._keys(kernel, node, rows)
            return [rows, keys, keys, *others[3:]]
        if rows is None:
            return [*others]
        if kind in ("cast", "copy", "detach", "linear"):
            return [rows, *others[1:]]
        if kind == "reshape":
            return [self._once(_through_reshape, node, rows)]
        if kind == "cat":
            return [self._once(_through_cat, node, rows, place) for place in range(len(others))]
        if (kind == "fused" and not isinstance(kernel, FusedNorm)) or is_simple(node):
            leading, weights = node.meta.shape[:-1], node.options.get("weights", ())
            return [
                rows if each.meta.shape[:-1] == leading and place not in weights else None
                for place, each in enumerate(node.inputs)
            ]
        del self.rows[node]
        return [*others]

    def _keys(self, kernel: Attention, node: Node, rows: Rows) -> Rows:
        sources = [_source(each) if place > 2 else None for place, each in enumerate(node.inputs)]
        known = [None if each is None else self._inputs[each.number] for each in sources]
        terms = [known[place] for place in kernel.scores[:3] if place]
        if not (kernel.scores.causal or any(each is not None for each in terms)):
            return None
        key: Any = node.inputs[0].meta.shape, node.inputs[1].meta.shape, kernel.scores, rows
        if (key := (*key, *map(id, terms))) not in self._memo:
            self._memo[key] = self._live(kernel.needed_keys(known, rows))
            self._has_empty_softmax |= _masks_a_whole_row(kernel.scores, known)
        return self._memo[key]

    def _once(self, find: Callable[..., Tensor | None], node: Node, rows: Rows, *more: int) -> Rows:
        key = node.call, node.inputs[0].meta.shape, rows, *more
        if key not in self._memo:
            flags = find(node, None if rows is None else rows.flags, *more)
            self._memo[key] = None if flags is None else self._live(flags)
        return self._memo[key]

    def _union(self, first: LiveRows, second: LiveRows) -> Rows:
        if first is not second and (first, second) not in self._memo:
            self._memo[first, second] = self._live(first.flags | second.flags)
        return first if first is second else self._memo[first, second]

    def _live(self, flags: Tensor) -> Rows:
        flags = flags.reshape(-1).contiguous()
        content = ctypes.string_at(flags.data_ptr(), len(flags))
        count = content.count(1)
        if not 0 < count * 100 <= _MOST_PERCENT * len(content):
            return None
        return self._by_flags.setdefault(content, LiveRows(flags, count))


def _carried(node: Node) -> Collection[int]:
    """The operands from which a NaN or an infinity always reaches that row of the result."""
    if node.kind == "fused":
        return node.options["kernel"].carries
    if is_simple(node):
        return expression.carried(node.options["form"])
    return [0] if node.kind == "linear" else []


def _source(node: Node) -> Node | None:
    """The input whose values `node` has, if any."""
    while node.kind == "copy":
        node = node.inputs[0]
    return node if node.call is None else None


def _masks_a_whole_row(scores: Scores, known: list[Tensor | None]) -> bool:
    """Whether a query has no key, so that a softmax that is written out gives NaN."""
    if scores.safe:
        return False
    terms = (known[place] for place in (scores.bias, scores.addend) if place)
    masked = [each.isneginf() for each in terms if each is not None]
    if scores.mask and scores.fill == -math.inf and (mask := known[scores.mask]) is not None:
        masked.append(mask if scores.fills_where else ~mask)
    return bool(masked) and bool(functools.reduce(torch.logical_or, masked).all(-1).any())


def _through_reshape(node: Node, flags: Tensor) -> Tensor | None:
    (*_, own), (*_, theirs) = (1, *node.meta.shape), (1, *node.inputs[0].meta.shape)
    if theirs % own == 0:
        return flags.view(-1, theirs // own).any(1)
    return flags.repeat_interleave(own // theirs) if own % theirs == 0 else None


def _through_window(node: Node, flags: Tensor | None) -> Tensor | None:
    (strides, offset), shape, source = node.options["window"], node.meta.shape, node.inputs[0].meta
    if not shape or len(source.shape) < 2 or (flags is None and node.meta.numel >= source.numel):
        return None
    width = source.shape[-1]
    # Each of its rows must lie within one of the source's.
    if strides[-1] * (shape[-1] - 1) >= width:
        return None
    starts = torch.full((), offset, dtype=torch.int64, device="cpu")
    for size, step in zip(shape[:-1], strides, strict=False):
        starts = starts[..., None] + torch.arange(size, device="cpu") * step
    rows = starts.view(-1) // width
    needed = torch.zeros(source.numel // width, dtype=torch.bool, device="cpu")
    return needed.index_fill_(0, rows if flags is None else rows[flags], True)


def _through_cat(node: Node, flags: Tensor, place: int) -> Tensor:
    dim, leading = node.options["dim"], node.meta.shape[:-1]
    if dim == len(leading):
        return flags
    return flags.view(leading).split([each.meta.shape[dim] for each in node.inputs], dim)[place]
