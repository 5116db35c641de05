"""Folds zero padding into the convolution that follows it."""

from __future__ import annotations

from nano_accel.graph.nodes import Graph, merged


def fold(graph: Graph) -> bool:
    changed = False
    for node in graph.of_kind("convolution"):
        padded, *weights = node.inputs
        if padded.kind != "pad" or not padded.is_private or node.options["transposed"]:
            continue
        margins = padded.options["margins"]
        if not len(margins) <= 2 * (len(padded.meta.shape) - 2) <= 4:
            continue
        assert node.call is not None
        inputs = padded.inputs[0], *weights
        options = node.options | {"margins": (*margins, 0, 0)[:4]}
        call = merged(node, inputs, "convolution", f"pad+{node.call.name}", **options)
        call.needs = [0, 1]
        node.call, node.inputs, changed = call, inputs, True
    return changed
