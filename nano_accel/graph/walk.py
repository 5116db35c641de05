"""Computes the nodes of a rewritten graph one by one, in Python."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nano_accel.graph import steps
from nano_accel.graph.nodes import Node
from nano_accel.ops import layouts
from nano_accel.ops.candidates import Fastest
from nano_accel.ops.fusion import Unfit
from nano_accel.ops.rows import LiveRows


@dataclasses.dataclass(eq=False)
class Notes:
    """What some steps have asked of the accelerated call, and told it."""

    choices: dict[Any, str] = dataclasses.field(default_factory=dict)
    counts: Any = None


class Choices(Protocol):
    """The accelerated call's side of tapes."""

    def setting(self) -> Hashable | None:
        """All that the steps depend on, but the tuner's choices. None if there must be no tape."""

    def repeating(
        self, notes: Notes, is_counted: bool
    ) -> contextlib.AbstractContextManager[Fastest]:
        """Inside, the choices in `notes` hold, even after the call, and further ones are noted."""

    def agrees_with(self, notes: Notes) -> bool: ...

    def count(self, notes: Notes) -> None: ...


class Host(Protocol):
    """As in `steps.Context`."""

    fastest: Fastest
    note: Callable[[str], None]
    choices: Choices

    def on_fallback(self, operator: str, error: Exception | None) -> None: ...


class Step(NamedTuple):
    node: Node
    run: steps.Step | None
    plain: Any
    # Whether the user can reach its memory.
    is_promised: bool
    # The values that no later step needs.
    ends: list[Node]


class Gap(NamedTuple):
    """A tensor in which rows were skipped. This does not keep it alive."""

    storage: weakref.ref[torch.UntypedStorage]
    place: tuple[Any, ...]
    # The bytes in the storage before those that `place` counts from.
    start: int = 0

    def fill(self, whole: Tensor) -> None:
        """Past its version counter: autograd may have saved it."""
        if (storage := self.storage()) is not None:
            offset, *form = self.place
            own = whole.new_empty(0).set_(storage, offset + self.start // whole.itemsize, *form)
            own.copy_(whole.reshape(own.shape))


class Walk:
    """A `steps.Context`. `checked` has the values that must be finite for rows to be skipped."""

    keeps = False
    unread: Collection[Node] = ()

    def __init__(
        self, host: Host, rows: Mapping[Node, LiveRows], checked: Collection[Node]
    ) -> None:
        self.host, self.rows, self.checked = host, rows, checked
        self.fastest, self.note, self.on_fallback = host.fastest, host.note, host.on_fallback
        self.values: dict[Node, Tensor] = {}
        self.parts: dict[Any, Any] = {}
        self.tracked: list[Tensor] = []

    def track(self, *tensors: Tensor) -> None:
        self.tracked += tensors

    def compute(self, step: Step, operands: list[Tensor]) -> Tensor | None:
        """None if the graph must be computed from its start, with every row."""
        node, run, plain, _, _ = step
        output = plain(*operands) if run is None else self._ours(node, run, plain, operands)
        return output if output is not None and self.inspect(node, output, operands) else None

    def inspect(self, node: Node, output: Tensor, operands: list[Tensor]) -> bool:
        return node not in self.checked or layouts.is_finite(output)

    def _ours(self, node: Node, run: steps.Step, plain: Any, operands: list[Tensor]) -> Any:
        # The loss is told whether the rows that it ignores have been computed.
        rows = self.rows.get(node.inputs[0] if node.kind == "cross_entropy" else node)
        try:
            return run(self, rows, *operands)
        except Unfit:
            return None if self.rows else plain(*operands)
        except Exception as error:
            failure = error
        # If the operands are at fault, this raises PyTorch's own error. Otherwise we are.
        output = plain(*operands)
        self.on_fallback(node.options.get("operator", node.kind), failure)
        return None if self.rows else output
