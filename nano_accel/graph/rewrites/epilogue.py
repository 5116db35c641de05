"""Has a product run the fused pass that reads it, on each block of its result, in the cache."""

from __future__ import annotations

import dataclasses

from nano_accel.graph.nodes import Graph, Node
from nano_accel.ops.pointwise import Pointwise

# A smaller result is still in the second cache when the pass reads it.
_FEWEST_VALUES = 1 << 17
_MOST_DIMENSIONS = 5


def attach(graph: Graph) -> bool:
    """The product moves down to its pass, whose other operands are then ready."""
    order = {node: place for place, node in enumerate(graph.nodes)}
    changed = False
    for user in graph.of_kind("fused"):
        kernel = user.options["kernel"]
        if type(kernel) is not Pointwise or kernel.needs_whole_rows or kernel.dtype.itemsize < 4:
            continue
        if paths := [path for each in user.inputs if (path := path_from_product(each, user))]:
            path = max(paths, key=lambda path: order[path[0]])
            product = path[0]
            assert product.call is not None
            options = product.options | {"epilogue": (user, user.inputs.index(path[-1]))}
            product.call = dataclasses.replace(product.call, options=options)
            order.update(dict.fromkeys(path, order[user]))
            changed = True
    graph.nodes.sort(key=order.__getitem__)
    return changed


def path_from_product(operand: Node, user: Node) -> list[Node]:
    """A large product that only `user` reads, and its views down to `operand`. Or else nothing."""
    shape, path = user.meta.shape, [user, operand]
    while all(each is path[-2] for each in path[-1].users):
        if path[-1].kind != "reshape":
            break
        path.append(path[-1].inputs[0])
    else:
        return []
    product = path[-1]
    fits = operand.meta.shape == shape and product.meta.shape[-1:] == shape[-1:]
    fits = fits and len(shape) <= _MOST_DIMENSIONS and user.meta.numel >= _FEWEST_VALUES
    return path[:0:-1] if fits and product.kind == "linear" and not product.is_held else []
