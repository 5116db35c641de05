"""Fuses chains of pointwise operations and row reductions, with the norm that they may follow."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from nano_accel.graph.nodes import OUTPUT, Graph, Node, merged
from nano_accel.graph.rewrites.epilogue import path_from_product
from nano_accel.graph.rules import pointwise as rules
from nano_accel.ir.expression import Expression, load
from nano_accel.ops import fused_norm
from nano_accel.ops.fusion import Kernel
from nano_accel.ops.pointwise import Pointwise

_LARGEST_GROUP = 48
# Alone, these are as fast in PyTorch, and harmless on the zeros of a row that was skipped.
_SIMPLE = "add", "sub", "scale", "divide", "shift", "relu", "load"


def fuse(graph: Graph) -> bool:
    taken: set[Node] = set()
    order = {node: place for place, node in enumerate(graph.nodes)}
    reduced, norms = _reduced(graph), graph.of_kind("norm")
    # A fused norm runs in its root's place. Workers exchange statistics, so none may pass the next.
    limits = {norm: order[following] for norm, following in itertools.pairwise(norms)}
    for root in reversed(graph.of_kind("pointwise", "norm")):
        is_reduction = (
            root.options.get("is_by_rows") and root.meta.shape != root.inputs[0].meta.shape
        )
        if root in taken or is_reduction or _is_watched(root):
            continue
        if not (norms or rules.is_large(root.meta)):
            continue
        group = _group(root, order, reduced, limits)
        has_norm = any(node.kind == "norm" for node in group)
        if has_norm or (rules.is_large(root.meta) and not (len(group) == 1 and _stays(root))):
            taken.update(group)
            _replace(root, sorted(group, key=order.__getitem__))
    return bool(taken)


def _is_watched(node: Node) -> bool:
    """A second derivative passes through the result that it saves, where a hook would see it."""
    assert node.call is not None
    is_linear = node.call.name in ("relu", "leaky_relu")
    return node.is_held and OUTPUT in node.call.saves and not is_linear


def _stays(node: Node) -> bool:
    """Whether it is left to PyTorch when alone. A fused ReLU would keep its input too."""
    assert node.call is not None
    follows_product = any(path_from_product(each, node) for each in node.inputs)
    return is_simple(node) and bool(node.call.saves or not follows_product)


def is_simple(node: Node) -> bool:
    form = node.options.get("form")
    return (
        form is not None
        and form.operation in _SIMPLE
        and not any(a.arguments for a in form.arguments)
    )


def dropout_scale(node: Node) -> float | None:
    """If it is a dropout that its user may swallow. Its inputs are then the values and the mask."""
    return node.options.get("mask_scale") if node.kind == "pointwise" and node.is_private else None


def _group(
    root: Node, order: dict[Node, int], reduced: set[Node], limits: dict[Node, int]
) -> list[Node]:
    """With the nodes that only it needs. The latest first, so that users come before a node."""
    shape, group = root.meta.shape, [root]
    waiting = set() if root.kind == "norm" else {*root.inputs}
    while waiting and len(group) < _LARGEST_GROUP:
        waiting.remove(node := max(waiting, key=order.__getitem__))
        if node.kind not in ("pointwise", "norm") or node.is_held:
            continue
        if not all(each in group for each in node.users):
            continue
        has_norm = any(each.kind == "norm" for each in group)
        if node.kind == "norm":
            is_by_rows = any(each.options.get("is_by_rows") for each in group)
            fits = node.meta.shape == shape and not (has_norm or is_by_rows)
            fits = fits and order[root] < limits.get(node, len(order))
            # Its own operands must be in memory, and so must stay outside.
            group += [node] * fits
            continue
        if any(each.kind == "norm" for each in node.users):
            continue
        if node.options.get("is_by_rows"):
            fits = node.inputs[0].meta.shape == shape and not has_norm
        else:
            is_of_rows = node.meta.shape == (*shape[:-1], 1) and node in reduced
            fits = node.meta.shape == shape or is_of_rows
        if fits:
            group.append(node)
            waiting.update(node.inputs)
    return group


def _reduced(graph: Graph) -> set[Node]:
    """The row reductions, and the numbers for each row that are computed from them."""
    found: set[Node] = set()
    for node in graph.of_kind("pointwise"):
        follows = node.options.get("is_by_rows") or not found.isdisjoint(node.inputs)
        if follows and node.meta.shape[-1:] == (1,):
            found.add(node)
    return found


def _replace(root: Node, group: list[Node]) -> None:
    inputs = [*dict.fromkeys(each for node in group for each in node.inputs if each not in group)]
    norm = next((node for node in group if node.kind == "norm"), None)
    expressions: dict[Node, Expression] = {node: load(slot) for slot, node in enumerate(inputs)}
    for node in group:
        build: Any = fused_norm.normalised if node is norm else node.options["build"]
        expressions[node] = build(*map(expressions.get, node.inputs[: 1 if node is norm else None]))
    learning = tuple(slot for slot, node in enumerate(inputs) if node.meta.requires_grad)
    described = norm and _described(norm, inputs)
    kernel = _kernel(
        described, expressions[root], root.meta.shape, learning * root.meta.requires_grad
    )
    names = [node.call.name for node in group if node.call]
    options = {"kernel": kernel, "operator": norm.call.name if norm and norm.call else "pointwise"}
    call = merged(root, inputs, "fused", "+".join(names), **options)
    call.needs = kernel.saves
    if norm and norm.call:
        call.writes = [inputs.index(norm.inputs[place]) for place in norm.call.writes]
        if norm is not root:
            norm.call = None  # so that its writes don't keep it in the graph
    root.call, root.inputs = call, tuple(inputs)


def _described(norm: Node, inputs: list[Node]) -> fused_norm.Norm:
    places, settings = norm.options["places"], norm.options["settings"]
    names = "weight", "bias", "running_mean", "running_var"
    found: Any = (places.get(name) and inputs.index(norm.inputs[places[name]]) for name in names)
    numbers = settings.get("training", True), settings.get("momentum", 0.0), settings["eps"]
    return fused_norm.Norm._make(
        (inputs.index(norm.inputs[0]), *found, norm.options["groups"], *numbers)
    )


@functools.lru_cache(maxsize=4096)
def _kernel(norm: Any, root: Expression, shape: Any, learning: tuple[int, ...]) -> Kernel:
    if norm is None:
        return Pointwise(root, shape, learning)
    return fused_norm.FusedNorm(norm, root, shape, learning)
