"""Learns a step by running each of its calls on copies, and watching which operators that takes.

So shapes, strides, aliasing, errors and gradients are all the installed PyTorch's own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.capture import arguments, ending, outsiders
from nano_accel.capture.copies import Copies
from nano_accel.capture.operators import Operators
from nano_accel.capture.trace import Backward, Call, Result, Trace
from nano_accel.graph import effects
from nano_accel.graph.nodes import Meta
from nano_accel.ir.nodes import Node, is_random
from nano_accel.ops import recurrent
from nano_accel.runtime.traceable import Untraceable
from nano_accel.system import pytree, torch_private

# Under a mode, these leave out the checks of their values.
_UNCHECKED = "quantile", "nanquantile", "cov", "corrcoef"
_MOST_CALLS = 4096


class Options(NamedTuple):
    # Whether PyTorch may run a convolution or an attention inside the plan.
    takes_heavy: bool
    # The torch functions whose operators' passes are on.
    kernels: Collection[Any]
    # Gives how many more bytes of results and saved tensors may be kept.
    room: Callable[[], int]


class Learner:
    """It goes on from the trace's call in the place `last`. `values` has each slot's value."""

    def __init__(self, trace: Trace, last: int, values: list[Any], options: Options) -> None:
        self._trace, self._last, self._room = trace, last, options.room
        self._recurrent = {torch.lstm, torch.gru} & {*options.kernels}
        self._operators = operators = Operators(trace.buffers, options.takes_heavy)
        self._copies = copies = Copies(operators, values)
        for known in trace.path(last):
            operators.count, copies.count = known.buffers.start, known.slots.start
            given = known.signature.arguments(values.__getitem__)
            call, _ = self._watched(known.signature.function, *given)
            if (call.signature[3:], call.buffers) != (known.signature[3:], known.buffers):
                raise RuntimeError("two of its inputs are now one tensor")
        operators.count, copies.count = len(trace.buffers), trace.slots

    def add(self, function: Any, args: Any, kwargs: Any) -> int:
        """Gives the call's place in the trace."""
        call, nodes = self._watched(function, args, kwargs)
        call.routine = self._operators.routine(nodes, call.buffers)
        size = sum(self._trace.buffers[number].nbytes for number in call.routine.owned)
        if size > self._room():
            raise Untraceable("its model's plans would take too much memory")
        self._trace.kept_bytes += size
        call.is_random = any(map(is_random, nodes))
        self._trace.calls.append(call)
        self._last, self._trace.slots = len(self._trace.calls) - 1, self._copies.count
        return self._last

    def finish(self, loss: int) -> Backward:
        """The step ends with `backward` from that slot."""
        own = ending.learned(self._copies, self._operators, loss)
        self._trace.endings.setdefault(self._last, []).append(own)
        self._trace.slots = self._copies.count
        return own

    def _watched(self, function: Any, args: Any, kwargs: Any) -> tuple[Call, list[Node]]:
        flat, name = (
            arguments.flattened((*args, *kwargs.values())),
            _checked_name(function, args, kwargs),
        )
        operators, copies = self._operators, self._copies
        if len(copies.calls) == _MOST_CALLS:
            raise Untraceable("it has too many calls")
        first_buffer, first_slot = operators.count, copies.count
        signature = copies.signature(function, flat, (*kwargs,))
        new = [flat[place] for place, _, _ in signature.inputs]
        adopts = _is_in_place(name) and bool(new) and new[0] is flat[0] and not new[0].requires_grad
        if adopts and (sum(x is flat[0] for x in flat) > 1 or not outsiders.can_adopt(flat[0])):
            raise Untraceable(f"{name} writes to an input")
        implementation = functools.partial(outsiders.on_a_copy, function) if adopts else function
        if function in self._recurrent:
            implementation = functools.partial(recurrent.in_our_kernels, function)
        are_alike = torch_private.guard_for(new) if new else None
        call = Call(signature, implementation, are_alike, self._last)
        if function is torch.autograd.grad:
            if copies.continued:
                raise Untraceable("it differentiates a result from before its first model call")
            call.leaves = [*copies.leaves]
        self._run(call, name)
        nodes = operators.take()
        if call.borrowed and nodes:
            raise Untraceable(f"{name} gives a view of an input beside other results")
        call.adopted = call.outputs[0] if adopts else None
        call.buffers = range(first_buffer, operators.count)
        call.slots = range(first_slot, copies.count)
        copies.calls.append(call)
        return call, nodes

    def _run(self, call: Call, name: str) -> None:
        of_slots, signature = self._copies.of_slots, call.signature
        operands = [of_slots[slot] for _, slot, *_ in (*signature.known, *signature.inputs)]
        before = [*map(Meta.of, operands)]
        with self._operators.watching():
            found = call.run(of_slots.__getitem__)
        if before != [*map(Meta.of, operands)]:
            raise Untraceable(f"{name} changes a tensor's shape or its `requires_grad` in place")
        self._note_outputs(call, name, found)
        self._note_effects(call, name, operands)

    def _note_outputs(self, call: Call, name: str, found: Any) -> None:
        if isinstance(found, (tuple, list)):
            call.container, outputs = type(found), found
        elif found is None and name != "__setitem__" and not call.signature.hooks:
            raise Untraceable(f"{name} changes autograd's graph")
        else:
            outputs = (found,)
        slots = self._copies.slots
        for place, output in enumerate(outputs):
            if output is not None and id(output) not in slots:
                if type(output) is not Tensor or (output.requires_grad and output.is_leaf):
                    raise Untraceable(f"{name} gives something other than a result")
                view = self._operators.view(output)
                slot = self._copies.add(output)
                if self._trace.buffers[view.buffer].slot is not None:
                    call.borrowed.append(place)
                else:
                    call.results[slot] = Result(view, output.requires_grad)
            call.outputs.append(None if output is None else slots[id(output)])

    def _note_effects(self, call: Call, name: str, copies: list[Tensor]) -> None:
        operators, buffers = self._operators, self._trace.buffers
        owners = (buffers[number].slot for number in operators.updated)
        call.created = operators.created
        call.updated = [slot for slot in owners if slot is not None]
        if call.updated and name != "batch_norm":
            raise Untraceable(f"{name} writes to an input")
        for copy in copies:
            # Some functions read sizes or places from a tensor's memory, past every operator.
            if not copy.is_floating_point() and operators.view(copy).buffer not in operators.read:
                raise Untraceable(f"{name} takes a tensor as a number")
        for number in filter(operators.is_alive, call.created):
            buffers[number].is_kept = True
        if any(buffers[each.view.buffer].constant is not None for each in call.results.values()):
            raise Untraceable(f"{name} gives a tensor of Python's numbers")


def _checked_name(function: Any, args: Any, kwargs: Any) -> str:
    name, tensors = getattr(function, "__name__", "a function"), pytree.operands(args, kwargs)
    if effects.runs_other_code(torch.add if function is torch.autograd.grad else function, tensors):
        raise Untraceable(f"{name} may run other code")
    if name in _UNCHECKED:
        raise Untraceable(f"a plan can't hold {name}")
    return name


def _is_in_place(name: str) -> bool:
    is_method = name.endswith("_") and not name.endswith("__")
    return is_method or name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
