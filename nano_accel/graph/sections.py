"""Cuts a graph into sections, each of which may join autograd as one node. See docs/graph.md.

A section has one result, and the user can reach none of its values. So a backward pass goes through
all of it or through none, and nothing can ask for a gradient in between.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from nano_accel.graph.nodes import PRODUCTS, Graph, Input, Node
from nano_accel.graph.walk import Step
from nano_accel.ops.low_rank import LowRank
from nano_accel.system import torch_private
from nano_accel.system.topological import postorder

# A section frees what it has saved all at once, so it has at most about this part of the memory.
_PARTS, _FEWEST_BYTES = 12, 8 << 20
# With fewer, a section's own Python would be much of what it saves.
_FEWEST_NODES = 8
# Of a tensor that a fused kernel watches. A tape would copy it, where a step shares it.
_MOST_WATCHED = 1 << 16
# Their steps look at values in Python, or at the autograd nodes around them.
_APART = "cross_entropy", "embedding", "native"
_COPIES = "cast", "copy"


class Section:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.nodes, self.root = steps, [each.node for each in steps], steps[-1].node
        inside = {*self.nodes}
        given = (each for node in self.nodes for each in node.inputs if each not in inside)
        places = {node: place for place, node in enumerate(dict.fromkeys(given))}
        self.inputs = [*places]
        self.ends = [each for step in steps for each in step.ends if each in places]
        # These two have places among the inputs.
        self.held = [place for node, place in places.items() if node.base.is_held]
        self.written = [places[x.inputs[n]] for x in self.nodes for n in x.call.writes]  # type: ignore[union-attr]
        learning = {self.root} if self.root.meta.requires_grad else set()
        for node in reversed(self.nodes):
            learning.update(x for x in node.inputs if x.meta.requires_grad and node in learning)
        # Each gradient that it gives, in the order in which the steps would: its input's place,
        # and the step that it is from. That is None for all, where no other gradient is added.
        self.edges = [
            *dict.fromkeys(
                (places[x], node if x.base.is_held or not inside.issuperset(x.users) else None)
                for node in reversed(self.nodes)
                for x in node.inputs
                if x in places and x.meta.requires_grad and node in learning
            )
        ]
        # Sections that are alike share these, and this is their number.
        self.tapings: dict[Any, Any] = {}
        self.alike = 1

    def likeness(self, entries: Sequence[Any]) -> Hashable:
        """Equal for those that stand for the same recorded calls, and were rewritten alike.

        `entries` is the recording.
        """
        places = {_number(node): -1 - place for place, node in enumerate(self.inputs)}

        def operands(number: int) -> list[int]:
            own = () if type(entries[number]) is Input else entries[number][1:]
            return [each for each in own if each not in places]

        numbers = postorder([_number(self.root)], operands) if -1 not in places else [-1]
        if any(number < 0 or type(entries[number]) is Input for number in numbers):
            return self
        places |= {number: place for place, number in enumerate(numbers)}
        recorded = ((entries[n][0], *map(places.__getitem__, entries[n][1:])) for n in numbers)
        own = {node: place for place, node in enumerate((None, *self.inputs, *self.nodes))}
        rewritten = (
            (x.kind, x.meta, x.call.name, x.call.is_lowered, *x.options, *map(own.get, x.inputs))  # type: ignore[union-attr]
            for x in self.nodes
        )
        edges = ((place, own[user]) for place, user in self.edges)
        return (*recorded,), (*rewritten,), (*edges,), (*self.held,)

    def sums_early(self, output: Tensor, inputs: list[Tensor]) -> bool:
        """Whether a step has given two gradients for an input that has others from elsewhere.

        As one node, the section would add those two first, and so round in another way.
        """
        ends = {place: get_gradient_edge(inputs[place])[:2] for place, _ in self.edges}
        outside, found = {node for node, _ in ends.values()}, collections.Counter[Any]()

        def inner_nodes(node: Any) -> list[Any]:
            found.update(node.next_functions)
            return [each for each in torch_private.next_nodes(node) if each not in outside]

        postorder([output.grad_fn] if ends else [], inner_nodes)
        uses = collections.Counter(ends[place] for place, user in self.edges if user is not None)
        return any(found[end] > count for end, count in uses.items())


def _number(node: Node) -> int:
    """In the recording. A copy that a rewrite has added has its source's, and another node -1."""
    return _number(node.inputs[0]) if node.number < 0 and node.kind in _COPIES else node.number


def share(sections: Iterable[Section], entries: Sequence[Any]) -> None:
    """Has those that are alike, as a model's layers are, run by the same tapes."""
    groups: dict[Hashable, list[Section]] = {}
    for each in sections:
        groups.setdefault(each.likeness(entries), []).append(each)
    for group in groups.values():
        for each in group:
            each.tapings, each.alike = group[0].tapings, len(group)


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
