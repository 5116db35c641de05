"""The steps of a loop that have been learned: their calls of torch functions, and backward.

Steps that begin alike share their first calls, so a trace is a tree. Each tensor, and each number
that may change, has a slot. It is an input, such as a weight or a batch, or a call's result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from nano_accel.capture import arguments
from nano_accel.graph.nodes import Meta
from nano_accel.ir.nodes import Buffer, View
from nano_accel.runtime.routine import Routine


class Result(NamedTuple):
    """A tensor in our memory that a call gives to the user."""

    view: View
    requires_grad: bool


class Signature(NamedTuple):
    """What a later call must be like. Places count the flattened arguments."""

    function: Any
    # Of the keyword arguments.
    names: tuple[str, ...]
    constants: list[tuple[int, Any]]
    # The places of the tensors that the step has seen before, each with its slot.
    known: list[tuple[int, int]]
    # Those of the others, each with its slot and its buffer.
    inputs: list[tuple[int, int, int]]
    # Likewise for the numbers that may change, from the smallest up.
    numbers: list[tuple[int, int, int]]
    # The place and the slot of a hook.
    hooks: list[tuple[int, int]]
    # The places of the inputs that have a history, which autograd goes on through.
    continued: list[int]
    # The places of the inputs that are joined leaves, with what `outsiders.joined` has said. Their
    # leaves have the places from `size` on.
    joins: list[tuple[int, Any]]
    size: int

    def arguments(self, value_of: Callable[[int], Any]) -> tuple[list[Any], dict[str, Any]]:
        """`value_of` takes a slot."""
        flat = dict(self.constants)
        others = *self.known, *self.inputs, *self.numbers, *self.hooks
        flat |= {place: value_of(slot) for place, slot, *_ in others}
        return arguments.rebuilt(map(flat.get, range(self.size)), self.names)


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    signature: Signature
    # What computes it in autograd: the function itself, or our form of it.
    implementation: Callable[..., Any]
    # It tells whether other tensors are like the inputs.
    are_alike: Callable[..., bool] | None
    # The place in the trace of the call before it, or `START`.
    previous: int
    # The numbers of the buffers and of the slots that it adds.
    buffers: range = range(0)
    slots: range = range(0)
    routine: Routine = dataclasses.field(init=False)
    # The slots of the tensors that it returns. `container` makes a tuple or a list of them.
    outputs: list[int | None] = dataclasses.field(default_factory=list)
    container: Callable[..., Any] | None = None
    results: dict[int, Result] = dataclasses.field(default_factory=dict)
    # The outputs that are views of inputs, as places among the outputs. PyTorch makes those.
    borrowed: list[int] = dataclasses.field(default_factory=list)
    # The buffers of the storages that its operators make, in their order.
    created: list[int] = dataclasses.field(default_factory=list)
    is_random: bool = False
    # If it writes to an input that has no history, the slot of the result that this becomes.
    adopted: int | None = None
    # If it runs a backward pass, as `autograd.grad` does, the slots of the leaves so far.
    leaves: list[int] = dataclasses.field(default_factory=list)
    # The slots of the running statistics that it updates.
    updated: list[int] = dataclasses.field(default_factory=list)

    def run(self, value_of: Callable[[int], Any]) -> Any:
        """In PyTorch, on the values of those slots."""
        args, kwargs = self.signature.arguments(value_of)
        found = self.implementation(*args, **kwargs)
        return None if self.signature.hooks else found


class Gradient(NamedTuple):
    leaf: int
    slot: int
    buffer: int
    meta: Meta


@dataclasses.dataclass(eq=False)
class Backward:
    loss: int
    # In the order in which the backward pass finishes them.
    gradients: list[Gradient]
    routine: Routine
    # The slots of the step's inputs, each with its buffer, and those that require a gradient.
    inputs: dict[int, int]
    leaves: list[int]
    # The results through which plain could go back again afterwards.
    unspent: list[int]
    # The slots of the inputs that have a history. They count among the leaves.
    continued: list[int]


START = -1


@dataclasses.dataclass
class Trace:
    calls: list[Call] = dataclasses.field(default_factory=list)
    # By the place of a step's last call.
    endings: dict[int, list[Backward]] = dataclasses.field(default_factory=dict)
    buffers: list[Buffer] = dataclasses.field(default_factory=list)
    slots: int = 0
    # In the results and the saved tensors of all its calls.
    kept_bytes: int = 0

    def path(self, last: int) -> list[Call]:
        """The calls of a step, up to the one in that place."""
        calls = []
        while last != START:
            calls.append(self.calls[last])
            last = calls[-1].previous
        return calls[::-1]

    @property
    def arena_bytes(self) -> int:
        users: list[Any] = [*self.calls, *(each for own in self.endings.values() for each in own)]
        return max((each.routine.arena_bytes for each in users), default=0)
