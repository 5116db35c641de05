"""Turns `cat([-x[..., h:], x[..., :h]], -1)`, as rotary embeddings have it, into one operation."""

from __future__ import annotations

from nano_accel.graph.nodes import Graph, Node, merged
from nano_accel.ir.expression import Expression, load, make
from nano_accel.ir.strides import dense_strides


def recognise(graph: Graph) -> bool:
    changed = False
    for node in graph.of_kind("cat"):
        if len(node.inputs) != 2 or node.options["dim"] != len(node.meta.shape) - 1:
            continue
        negated, first = node.inputs
        if negated.options.get("form") is not -load(0):
            continue
        second, half = negated.inputs[0], first.meta.shape[-1]
        if any(each.is_reachable for each in (negated, first, second)):
            continue
        source = _whole_of(first, 0)
        if source is not None and source is _whole_of(second, half):
            options = {"build": _rotated, "form": _rotated(load(0)), "is_by_rows": True}
            call = merged(node, [source], "pointwise", "rotate_half", **options)
            node.call, node.inputs, changed = call, (source,), True
    return changed


def _rotated(x: Expression) -> Expression:
    return make("rotate_half", x)


def _whole_of(node: Node, offset: int) -> Node | None:
    """The value of whose rows `node` is the half that begins at `offset`."""
    if node.kind != "strided":
        return None
    shape, own = node.inputs[0].meta.shape, node.meta.shape
    is_half = shape == (*own[:-1], 2 * own[-1])
    is_in_place = node.options["window"] == (dense_strides(shape, range(len(shape))), offset)
    return node.inputs[0] if is_half and is_in_place else None
