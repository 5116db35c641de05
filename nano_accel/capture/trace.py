"""A step that has been learned: its calls of torch functions, and its backward pass.

Each tensor of a step has a slot. It is an input, such as a weight or a batch, or a call's result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from nano_accel.graph.nodes import Meta
from nano_accel.ir.nodes import Aten, Buffer, View
from nano_accel.runtime.segments import Segment


class Untraceable(Exception):
    """No plan can stand for this step, for the reason given."""


class Result(NamedTuple):
    """A tensor in our memory that a call gives to the user."""

    view: View
    requires_grad: bool


@dataclasses.dataclass(slots=True)
class Call:
    """Places count the flattened arguments."""

    function: Any
    # The names of the keyword arguments, and the type of each place.
    names: tuple[str, ...]
    types: tuple[type, ...]
    is_nested: bool
    constants: list[tuple[int, Any]]
    # The places of the tensors that the step has seen before, each with its slot.
    known: list[tuple[int, int]]
    # Those of the others, each with its slot and its buffer, and what tells if they are alike.
    inputs: list[tuple[int, int, int]]
    are_alike: Callable[..., bool] | None
    # The slots of the tensors that it returns. `container` makes a tuple or a list of them.
    outputs: list[int | None] = dataclasses.field(default_factory=list)
    container: Callable[..., Any] | None = None
    results: dict[int, Result] = dataclasses.field(default_factory=dict)
    # The outputs that are views of inputs, as places among the outputs. PyTorch makes those.
    borrowed: list[int] = dataclasses.field(default_factory=list)
    parts: list[Segment | Aten] = dataclasses.field(default_factory=list)
    # The buffers of the storages that its operators make, in their order.
    created: list[int] = dataclasses.field(default_factory=list)
    # How many buffers and slots the step has up to here.
    buffers: int = 0
    slots: int = 0
    is_random: bool = False
    # Whether it runs a backward pass, as `autograd.grad` does.
    differentiates: bool = False
    # The slots of the running statistics that it updates.
    updated: list[int] = dataclasses.field(default_factory=list)


class Gradient(NamedTuple):
    leaf: int
    slot: int
    buffer: int
    meta: Meta


@dataclasses.dataclass
class Backward:
    loss: int
    gradients: list[Gradient]
    parts: list[Segment | Aten]
    # As `memory.hosts` gives them.
    hosts: dict[int, int]
    # The results through which plain could go back again afterwards.
    unspent: list[int]
    # Whether a plan is faster than PyTorch, by the kinds of its nodes.
    pays: bool


@dataclasses.dataclass
class Trace:
    calls: list[Call] = dataclasses.field(default_factory=list)
    buffers: list[Buffer] = dataclasses.field(default_factory=list)
    slots: int = 0
    # The slots of the inputs, each with its buffer, and those of them that require a gradient.
    inputs: dict[int, int] = dataclasses.field(default_factory=dict)
    leaves: list[int] = dataclasses.field(default_factory=list)
    # None while it is being learned.
    backward: Backward | None = None
