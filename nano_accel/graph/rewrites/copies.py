"""Drops the copies that nobody can tell from their source, and adds those that backward needs."""

from __future__ import annotations

from torch import Tensor, nn

from nano_accel.graph.nodes import Call, Graph, Node
from nano_accel.ir.strides import dense_strides
from nano_accel.ops import layouts
from nano_accel.system import copy_on_write


def remove(graph: Graph) -> bool:
    """Inside the graph, values never change and their layout is free."""
    sources: dict[Node, Node] = {}
    for node in graph.nodes:
        if sources and not sources.keys().isdisjoint(node.inputs):
            node.inputs = tuple(sources.get(each, each) for each in node.inputs)
        is_same = node.kind in ("copy", "reshape", "strided") and _changes_nothing(node)
        if is_same and not (node.base.is_held or node.inputs[0].base.is_held):
            sources[node] = node.inputs[0]
    return bool(sources)


def _changes_nothing(node: Node) -> bool:
    shape = node.inputs[0].meta.shape
    if node.meta.shape != shape or "whole" in node.options:
        return False
    return node.kind != "strided" or node.options["window"] == (_contiguous(shape), 0)


def _contiguous(shape: tuple[int, ...]) -> tuple[int, ...]:
    return dense_strides(shape, range(len(shape)))


def protect(graph: Graph) -> bool:
    """The user may change a tensor that plain does not save, and may look at its gradient."""
    has_images, changed = bool(graph.of_kind("convolution")), False
    made: dict[tuple[Node, bool, bool, bool], Node] = {}
    for node in graph.nodes:
        if node.call is None or not node.meta.requires_grad or node.call.is_view:
            continue
        inputs = [*node.inputs]
        for place, each in enumerate(inputs):
            if not each.base.is_held:
                continue
            is_exposed = place in node.call.needs and place not in node.call.saves
            is_image = has_images and _is_image(each) and (node.kind, place) != ("convolution", 1)
            if is_exposed or is_image:
                if (key := (each, is_exposed, is_image, place in node.call.saves)) not in made:
                    made[key] = _guarded(*key)
                inputs[place], changed = made[key], True
        node.inputs = tuple(inputs)
    return changed


def _is_image(node: Node) -> bool:
    meta = node.meta
    return meta.requires_grad and len(meta.shape) > 2 and meta.strides == _contiguous(meta.shape)


def _guarded(node: Node, is_exposed: bool, is_image: bool, is_saved: bool) -> Node:
    if is_exposed:
        node = Node(Call("copy", "snapshot", node.meta, copy_on_write.copy_of), [node])
    if is_image:
        alias = _unless_leaf if is_saved else layouts.with_contiguous_gradient
        node = Node(Call("copy", "contiguous_gradient", node.meta, alias, is_view=True), [node])
    return node


def _unless_leaf(x: Tensor) -> Tensor:
    """A saved alias would not follow a new `.data`. Autograd lays out a leaf's `grad` itself."""
    return x if type(x) is nn.Parameter else layouts.with_contiguous_gradient(x)
