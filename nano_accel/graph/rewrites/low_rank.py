"""Fuses two products with few values between them, and the dropout, scale and sum around them."""

from __future__ import annotations

from nano_accel.graph.nodes import Graph, Node, merged
from nano_accel.graph.rewrites.pointwise import dropout_scale
from nano_accel.graph.rules import pointwise as rules
from nano_accel.ir.expression import load
from nano_accel.ops import low_rank


def fuse(graph: Graph) -> bool:
    changed = False
    for up in graph.of_kind("linear"):
        if up.kind == "linear" and _is_low_rank(down := up.inputs[0], up):
            _replace(down, up)
            changed = True
    return changed


def _is_low_rank(down: Node, up: Node) -> bool:
    if down.kind != "linear" or not down.is_private or len(down.inputs + up.inputs) > 4:
        return False
    x, rank = down.inputs[0].meta, down.meta.shape[-1]
    is_thin = rank <= low_rank.MOST_RANK and 2 * rank <= min(x.shape[-1], up.meta.shape[-1])
    return is_thin and (rules.is_large(x) or rules.is_large(up.meta))


def _replace(down: Node, up: Node) -> None:
    (x, *mask), name, root, scale, base = down.inputs[:1], "linear+linear", up, 1.0, []
    mask_scale = dropout_scale(x)
    if mask_scale is not None:
        (x, *mask), name = x.inputs, f"dropout+{name}"
    if (factor := _scale_of(root)) is not None:  # only one: a product of several would round
        root, scale, name = root.users[0], factor, f"{name}+mul"
    if root.is_private and (total := root.users[0]).options.get("form") is load(0) + load(1):
        (other,) = (each for each in total.inputs if each is not root)
        if (other.meta.shape, other.meta.dtype) == (root.meta.shape, root.meta.dtype):
            root, base, name = total, [other], f"{name}+add"
    transposed = down.options["transposed"], up.options["transposed"]
    kernel = low_rank.LowRank(scale, mask_scale, transposed)
    inputs = x, down.inputs[1], up.inputs[1], *mask, *base
    call = merged(root, inputs, "fused", name, kernel=kernel, operator="matmul", weights=(1, 2))
    call.needs = kernel.saves
    root.call, root.inputs = call, inputs


def _scale_of(node: Node) -> float | None:
    """The number by which its one user multiplies it, if that is all it does."""
    form = node.users[0].options.get("form") if node.is_private else None
    if form is load(0):
        return 1.0
    is_scale = form is not None and form.operation == "scale" and form.arguments == (load(0),)
    return form.low if form is not None and is_scale else None
