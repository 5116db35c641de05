"""Fuses gather, scale and scatter into one sparse product."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from nano_accel.graph.nodes import Graph, Node, merged
from nano_accel.ir.expression import load
from nano_accel.ops import layouts, message_passing
from nano_accel.ops.fusion import Unfit


def fuse(graph: Graph) -> bool:
    changed = False
    for node in graph.of_kind("scatter"):
        base, target, messages = node.inputs
        gathered, weights = _factors(messages)
        if gathered.kind != "gather" or not (gathered.is_private and messages.is_private):
            continue
        inputs = base, target, *gathered.inputs, *weights
        options = {"run": _runner(node.options["column"]), "operator": "message_passing"}
        call = merged(node, inputs, "native", "gather+scale+scatter", **options)
        call.needs = [2] * bool(weights)  # plain saves the gathered rows instead
        node.call, node.inputs, changed = call, inputs, True
    return changed


def _factors(messages: Node) -> tuple[Node, list[Node]]:
    """The messages before they are scaled, and a weight for each edge, or for each head of it."""
    if messages.options.get("form") is load(0) * load(1):
        shape = messages.meta.shape
        for rows, weights in (messages.inputs, messages.inputs[::-1]):
            by_edge = (shape[0], *[1] * (len(shape) - 1)), (*shape[:-1], 1)
            if rows.meta.shape == shape and weights.meta.shape in by_edge and len(shape) > 1:
                return rows, [weights]
    return messages, []


def _runner(column: Any) -> Any:
    def run(base: Tensor, target: Tensor, x: Tensor, source: Tensor, weight: Any = None) -> Tensor:
        shape, width, target = base.shape, math.prod(base.shape[1:]), column(target)
        is_flat, given = len(shape) == 2, weight
        if not is_flat:
            x, base = x.reshape(-1, width), base.reshape(-1, width)
            weight = None if weight is None else weight.reshape(len(weight), -1)
        x = x.contiguous()
        if not message_passing.fits(x, source, weight, target):
            raise Unfit
        output = message_passing.aggregate(x, source, weight, target, base, len(base))
        if weight is not None:
            layouts.follow_view(output, given, weight, lambda new: new.reshape(len(new), -1))
        return output if is_flat else output.view(shape)

    return run
