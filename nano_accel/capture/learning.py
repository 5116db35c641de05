"""Learns a step by running each of its calls on copies, and watching which operators that takes.

So shapes, strides, aliasing, errors and gradients are all the installed PyTorch's own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nano_accel.capture import arguments
from nano_accel.capture.operators import MOST_VALUES, Operators, require_ordinary
from nano_accel.capture.trace import Backward, Call, Gradient, Result, Trace, Untraceable
from nano_accel.graph import effects
from nano_accel.graph.nodes import Meta
from nano_accel.ir import lowerings
from nano_accel.ir.nodes import Aten, Buffer, Node, View
from nano_accel.runtime import memory, segments
from nano_accel.system import aliases, torch_private
from nano_accel.system.topological import postorder

_MOST_CALLS = 4096
# Running one of PyTorch's operators in a plan costs about what so many of our nodes save.
_NODES_FOR_AN_OPERATOR = 2


class Learner:
    def __init__(self) -> None:
        self.trace = Trace()
        self._operators = Operators(self.trace.buffers)
        # For each slot its copy, which has a graph of its own in autograd.
        self._copies: list[Any] = []
        self._nodes: list[Node] = []
        # The slots by the ids of the copies, and by those of the user's tensors.
        self._of_copies: dict[int, int] = {}
        self._of_values: dict[int, int] = {}

    def add(self, function: Any, args: Any, kwargs: Any, values: list[Any]) -> Call:
        """`values` has the user's tensor of each slot so far."""
        flat, trace = arguments.flattened((*args, *kwargs.values())), self.trace
        name = getattr(function, "__name__", "a function")
        tensors = [each for each in flat if isinstance(each, Tensor)]
        differentiates = function is torch.autograd.grad
        if effects.runs_other_code(torch.add if differentiates else function, tensors):
            raise Untraceable(f"{name} may run other code")
        if len(trace.calls) == _MOST_CALLS:
            raise Untraceable("it has too many calls")
        call = self._matching(function, flat, (*kwargs,), values)
        slots = [slot for _, slot, *_ in (*call.known, *call.inputs)]
        for place, slot, *_ in (*call.known, *call.inputs):
            flat[place] = self._copies[slot]
        before = [Meta.of(self._copies[slot]) for slot in slots]
        own_args, own_kwargs = arguments.rebuilt(flat, call.names)
        with self._watching():
            found = function(*own_args, **own_kwargs)
        if before != [Meta.of(self._copies[slot]) for slot in slots]:
            raise Untraceable(f"{name} changes a tensor's shape or its `requires_grad` in place")
        self._note_outputs(call, name, found)
        self._note_effects(call, name, slots)
        nodes = self._operators.take()
        if call.borrowed and nodes:
            raise Untraceable(f"{name} gives a view of an input beside other results")
        self._nodes += nodes
        call.parts, call.differentiates = segments.of(nodes), differentiates
        call.is_random = any(map(_is_random, nodes))
        call.buffers, call.slots = len(trace.buffers), trace.slots
        trace.calls.append(call)
        return call

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        state = torch.get_rng_state()
        try:
            with self._operators:
                yield
        finally:
            torch.set_rng_state(state)

    def _slot(self, copy: Tensor | None) -> int:
        self._copies.append(copy)
        self._of_copies[id(copy)] = self.trace.slots
        self.trace.slots += 1
        return self.trace.slots - 1

    def _matching(self, function: Any, flat: list[Any], names: Any, values: list[Any]) -> Call:
        slots = self._of_values
        for slot in self.trace.calls[-1].outputs if self.trace.calls else ():
            if slot is not None:
                slots[id(values[slot])] = slot
        constants, known, inputs = [], [], []
        for place, value in enumerate(flat):
            if not isinstance(value, Tensor):
                if not arguments.is_constant(value):
                    raise Untraceable(f"a function is given a {type(value).__name__}")
                constants.append((place, value))
            elif id(value) in slots:
                known.append((place, slots[id(value)]))
            else:
                slots[id(value)] = slot = self._input(value)
                inputs.append((place, slot, self.trace.inputs[slot]))
        are_alike = torch_private.guard_for([flat[n] for n, *_ in inputs]) if inputs else None
        types, is_nested = (*map(type, flat),), arguments.is_nested(flat)
        return Call(function, names, types, is_nested, constants, known, inputs, are_alike)

    def _input(self, x: Tensor) -> int:
        require_ordinary(x)
        if not x.is_leaf:
            raise Untraceable("it goes on from a result that was made before its first model call")
        if x.requires_grad and torch_private.has_accumulation_hooks(x):
            raise Untraceable("a weight's node has a hook")
        extent = aliases.extent(x.shape, x.stride()) * bool(x.numel())
        if extent > MOST_VALUES:
            raise Untraceable("it is too large to gain")
        copy = x.detach().as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride())
        copy = copy.detach().requires_grad_(x.requires_grad)
        slot = self._slot(copy)
        self.trace.inputs[slot] = self._operators.add(copy, slot=slot)
        self.trace.leaves += [slot] * x.requires_grad
        return slot

    def _note_outputs(self, call: Call, name: str, found: Any) -> None:
        if isinstance(found, (tuple, list)):
            call.container, outputs = type(found), found
        elif found is None and name != "__setitem__":
            raise Untraceable(f"{name} changes autograd's graph")
        else:
            outputs = (found,)
        slots = self._of_copies
        for place, output in enumerate(outputs):
            if output is not None and id(output) not in slots:
                if type(output) is not Tensor or (output.requires_grad and output.is_leaf):
                    raise Untraceable(f"{name} gives something other than a result")
                view = self._operators.view(output)
                slot = self._slot(output)
                if (buffer := self.trace.buffers[view.buffer]).slot is not None:
                    call.borrowed.append(place)
                elif buffer.is_visible or view.buffer >= self._first_buffer:
                    buffer.is_visible = True
                    call.results[slot] = Result(view, output.requires_grad)
                else:
                    raise Untraceable(f"{name} gives a tensor that an earlier function had saved")
            call.outputs.append(None if output is None else slots[id(output)])

    @property
    def _first_buffer(self) -> int:
        """Of those that the running call or backward pass has made."""
        return self.trace.calls[-1].buffers if self.trace.calls else 0

    def _note_effects(self, call: Call, name: str, slots: list[int]) -> None:
        operators, buffers = self._operators, self.trace.buffers
        owners = (buffers[number].slot for number in operators.updated)
        call.created = operators.created
        call.updated = [slot for slot in owners if slot is not None]
        if call.updated and name != "batch_norm":
            raise Untraceable(f"{name} writes to an input")
        for copy in (self._copies[slot] for slot in slots):
            # Some functions read sizes or places from a tensor's memory, past every operator.
            if not copy.is_floating_point() and operators.view(copy).buffer not in operators.read:
                raise Untraceable(f"{name} takes a tensor as a number")

    def finish(self, loss: int) -> Backward:
        """The step ends with `backward` from that slot."""
        trace, root, first = self.trace, self._copies[loss], self._first_buffer
        leaves = tuple(self._copies[slot] for slot in trace.leaves)
        with self._watching():
            found = torch_private.gradients((root,), (torch.ones_like(root),), leaves)
        gradients = [
            self._gradient(slot, self._operators.view(grad), first)
            for slot, grad in zip(trace.leaves, found, strict=True)
            if grad is not None
        ]
        nodes = self._operators.take()
        if any(map(_is_random, nodes)):
            raise Untraceable("its backward pass draws random numbers")
        own = enumerate(trace.buffers[first:], first)
        temporary = {n for n, each in own if each.slot is None and each.constant is None}
        operators = sum(isinstance(node, Aten) for node in self._nodes + nodes)
        pays = operators * (1 + _NODES_FOR_AN_OPERATOR) <= len(self._nodes + nodes)
        hosts = memory.hosts(nodes, temporary, trace.buffers)
        trace.backward = Backward(loss, gradients, segments.of(nodes), hosts, self._unspent(), pays)
        return trace.backward

    def _gradient(self, leaf: int, view: View, first: int) -> Gradient:
        """It gets memory of its own, and lies as its leaf does."""
        meta, slot = Meta.of(torch.empty_like(self._copies[leaf])), self._slot(None)
        buffer = self.trace.buffers[number := view.buffer]
        is_whole = buffer.numel == meta.numel and view.lies_as(meta.strides)
        if number >= first and is_whole and buffer.slot is None and buffer.constant is None:
            buffer.slot = slot
        else:
            number = self._operators.new(Buffer(meta.numel, meta.dtype, slot))
            own = View(number, 0, (*meta.shape,), meta.strides, meta.dtype)
            self._operators.nodes.append(lowerings.copy(own, view))
        return Gradient(leaf, slot, number, meta)

    def _unspent(self) -> list[int]:
        """A result is spent if backward from it would reach a saved tensor that has been freed."""
        results = (pair for call in self.trace.calls for pair in call.results.items())
        nodes = {slot: self._copies[slot].grad_fn for slot, each in results if each.requires_grad}
        spent: set[Any] = set()
        for node in postorder(nodes.values(), torch_private.next_nodes):
            if not spent.isdisjoint(
                torch_private.next_nodes(node)
            ) or torch_private.has_freed_tensors(node):
                spent.add(node)
        return [slot for slot, node in nodes.items() if node not in spent]


def _is_random(node: Node) -> bool:
    return isinstance(node, Aten) and torch.Tag.nondeterministic_seeded in node.operator.tags
