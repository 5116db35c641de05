"""The graph: calls of operators on immutable values."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.system.topological import postorder

# In `Call.saves`.
OUTPUT = -1
# The kinds of call that autocast runs in bf16.
PRODUCTS = "linear", "matmul", "convolution", "attention"


class Meta(NamedTuple):
    """A tensor as the plain call would have it. Inside the graph its layout may differ."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Meta:
        fields = tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
        return tuple.__new__(cls, fields)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return str([*self.shape]) + f" {str(self.dtype)[6:]}" * (self.dtype is not torch.float32)


class ViewMeta(Meta):
    """Of a result that plain gives as a view of a tensor that nobody else has.

    That shows in `_base`, and after a write to it autograd gives a view a new history.
    """

    __slots__ = ()


@dataclasses.dataclass(eq=False)
class Call:
    """An operator with all its arguments but the tensors. Equal calls in a recording are one."""

    # Rewrites go by it: "pointwise", "linear", "reshape" and so on. "other" is left as it is.
    kind: str
    name: str
    output: Meta
    # Computes it in PyTorch, from operands in any layout.
    plain: Callable[..., Tensor]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The places of the operands that autograd saves, and of those that the call writes to.
    saves: Collection[int] = ()
    writes: Collection[int] = ()
    # Of a call that stands for several: what it saves itself. `saves` is what those would save.
    needs: Collection[int] = ()
    is_view: bool = False
    # Whether it multiplies, and may do so in bf16.
    is_lowered: bool = False


class Input(NamedTuple):
    meta: Meta
    # Whether the user can reach it. A dropout mask is ours alone.
    is_held: bool = True


class Node:
    """A value, and the call that gives it. An input has no call."""

    __slots__ = "base", "call", "inputs", "is_held", "is_visible", "meta", "number", "users"

    def __init__(self, call: Call | None, inputs: Sequence[Node], meta: Meta | None = None) -> None:
        self.call, self.inputs = call, tuple(inputs)
        self.meta: Meta = meta or call.output  # type: ignore[union-attr]
        # Its place in the recording, if it was recorded.
        self.number = -1
        self.users: list[Node] = []
        # Whether Python holds this value.
        self.is_visible = False
        # Of a value that is no view: whether the user can reach its memory.
        self.is_held = False
        self.find_base()

    def find_base(self) -> None:
        """The value whose memory it has. That of its input must be up to date."""
        self.base: Node = self.inputs[0].base if self.call and self.call.is_view else self

    @property
    def kind(self) -> str:
        return self.call.kind if self.call else "input"

    @property
    def options(self) -> dict[str, Any]:
        return self.call.options if self.call else {}

    @property
    def is_saved(self) -> bool:
        """Whether its own call saves it for backward, in plain."""
        return self.call is not None and OUTPUT in self.call.saves

    @property
    def is_reachable(self) -> bool:
        """Whether the user can ask for its gradient, so that no rewrite may go around it."""
        return self.is_visible or self.is_held

    @property
    def is_private(self) -> bool:
        """Whether its one user may swallow it."""
        return not self.is_visible and len(self.users) == 1 and not self.base.is_held


class Graph:
    """`nodes` is in an order in which they can run."""

    def __init__(self, entries: Sequence[Any], visible: Iterable[int]) -> None:
        """An entry is an `Input`, or a call with the numbers of its operands."""
        self.nodes: list[Node] = []
        for entry in entries:
            if type(entry) is Input:
                node = Node(None, (), entry.meta)
                node.is_held = entry.is_held
            else:
                node = Node(entry[0], [self.nodes[number] for number in entry[1:]])
            node.number = len(self.nodes)
            self.nodes.append(node)
        for number in visible:
            self.nodes[number].is_visible = self.nodes[number].base.is_held = True
        self.tidy()

    def tidy(self) -> None:
        """After a rewrite: drops what nothing needs, lists new nodes, and finds the users."""
        roots = [n for n in self.nodes if n.is_visible or (n.call and n.call.writes)]
        needed = {*postorder(roots, _inputs_of)}
        self.nodes = postorder(filter(needed.__contains__, self.nodes), _inputs_of)
        for node in self.nodes:
            node.users = []
            node.find_base()
            for each in node.inputs:
                each.users.append(node)

    def of_kind(self, *kinds: str) -> list[Node]:
        return [node for node in self.nodes if node.call and node.call.kind in kinds]

    def __str__(self) -> str:
        names = {node: f"%{place}" for place, node in enumerate(self.nodes)}
        return "\n".join(
            f"{names[node]} = {node.call.name if node.call else 'input'}"
            f"({', '.join(names[each] for each in node.inputs)}) {node.meta}"
            + "  # held by Python"
            * node.is_visible
            for node in self.nodes
        )


_inputs_of = operator.attrgetter("inputs")


def merged(root: Node, operands: Sequence[Node], kind: str, name: str, **options: Any) -> Call:
    """One call for those that lead from `operands` to `root`."""
    places = {node: place for place, node in reversed([*enumerate(operands)])}
    inner = postorder([root], lambda node: (each for each in node.inputs if each not in places))
    places |= {node: place for place, node in enumerate(inner, len(operands))}
    saved, steps = set(), []
    for node in inner:
        assert node.call is not None
        saved |= {(node if n == OUTPUT else node.inputs[n]).base for n in node.call.saves}
        steps.append((node.call.plain, [places[each] for each in node.inputs]))

    def replay(*given: Tensor) -> Tensor:
        values = [*given]
        for function, own in steps:
            values.append(function(*(values[place] for place in own)))
        return values[-1]

    saves = [place for place, each in enumerate(operands) if each.base in saved]
    call = Call(kind, name, root.meta, replay, options, saves + [OUTPUT] * (root in saved))
    products = {node.call.is_lowered for node in inner if node.call and node.kind in PRODUCTS}
    call.is_lowered = products == {True}
    return call
