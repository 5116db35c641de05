"""Cuts a graph into sections, each of which may join autograd as one node. See docs/graph.md.

A section has one result, and the user can reach none of its values. So a backward pass goes through
all of it or through none, and nothing can ask for a gradient in between.
"""

from __future__ import annotations

import collections

from nano_accel.graph.nodes import PRODUCTS, Graph, Node
from nano_accel.ops.low_rank import LowRank

# A section frees what it has saved all at once, so it has at most about this part of the memory.
_PARTS, _FEWEST_BYTES = 12, 8 << 20
# With fewer, a section's own Python would be much of what it saves.
_FEWEST_NODES = 8
# Of a tensor that a fused kernel watches. A tape would copy it, where a step shares it.
_MOST_WATCHED = 1 << 16
# Their steps look at values in Python, or at the autograd nodes around them.
_APART = "cross_entropy", "embedding", "native"


def arrange(graph: Graph) -> list[list[Node]]:
    """Gives the sections, and puts the nodes of each side by side, with its result last.

    That order holds with and without a tape, so gradients are always summed in the same way.
    """
    apart = {node for node in graph.nodes if node.call is None or _stays_apart(node)}
    while True:
        roots = _roots(graph, apart)
        split = {
            each
            for node in graph.nodes
            if (team := _team(node)) and len({*map(roots.get, team)}) > 1
            for each in team
        }
        if not split:
            break
        apart |= split
    sections: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        sections.setdefault(roots.get(node, node), []).append(node)
    graph.nodes = [each for node in graph.nodes for each in sections.get(node, ())]
    graph.tidy()
    return [own for own in sections.values() if sum(not x.call.is_view for x in own if x.call) > 1]


def _team(node: Node) -> list[Node]:
    """Nodes whose steps work together: the parts of one call, or a product and its epilogue."""
    if whole := node.options.get("whole"):
        return [each for each in node.inputs[0].users if each.options.get("whole") is whole]
    return [node, node.options["epilogue"][0]] if "epilogue" in node.options else []


def _roots(graph: Graph, apart: set[Node]) -> dict[Node, Node]:
    """The result of each node's section."""
    most = max(sum(map(_nbytes, graph.nodes)) // _PARTS, _FEWEST_BYTES)
    roots: dict[Node, Node] = {}
    # By each root: its section's bytes so far, and its nodes that are no views.
    sizes, counts = collections.Counter[Node](), collections.Counter[Node]()
    for node in reversed(graph.nodes):
        if node in apart:
            continue
        root, *others = {roots.get(user) for user in node.users} or {None}
        if root is None or others:
            if node.base is not node:
                continue
            root = node
        elif node.base is node and "epilogue" not in node.options:
            is_enough = counts[root] >= _FEWEST_NODES or sizes[root] > most
            root = node if (is_enough and _is_residual(node)) or sizes[root] > 2 * most else root
        roots[node] = root
        sizes[root] += _nbytes(node)
        counts[root] += node.base is node
    return roots


def _is_residual(node: Node) -> bool:
    """Whether it goes round a block of layers. Cuts there make a model's sections alike."""
    last = node.users[-1]
    is_product = last.kind in PRODUCTS or isinstance(last.options.get("kernel"), LowRank)
    return len(node.users) > 1 and last.meta.shape == node.meta.shape and not is_product


def _nbytes(node: Node) -> int:
    is_new = node.call is not None and node.base is node
    return node.meta.numel * node.meta.dtype.itemsize * is_new


def _stays_apart(node: Node) -> bool:
    if node.base.is_held and (node.base.call or node.is_visible):
        return True
    if node.kind in _APART or any(x.options.get("is_followed") for x in (node, *node.inputs)):
        return True
    if node.kind == "convolution":  # a frozen weight's packed form outlives the run
        return not node.inputs[1].meta.requires_grad
    if node.kind == "linear":  # a lookup in its weight may add to the gradient
        return any(user.kind == "native" for user in node.inputs[1].base.users)
    saved = (node.inputs[place] for place in node.call.saves if place >= 0)  # type: ignore[union-attr]
    sizes = (x.meta.numel for x in saved if x.base.is_held and x.meta.requires_grad)
    return node.kind == "fused" and max(sizes, default=0) > _MOST_WATCHED
