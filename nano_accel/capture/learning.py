"""Learns a step by running each of its calls on copies, and watching which operators that takes.

So shapes, strides, aliasing, errors and gradients are all the installed PyTorch's own.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.capture import arguments, outsiders
from nano_accel.capture.operators import MOST_VALUES, Operators, require_ordinary
from nano_accel.capture.trace import Backward, Call, Gradient, Result, Signature, Trace, Untraceable
from nano_accel.graph import effects
from nano_accel.graph.nodes import Meta
from nano_accel.ir.nodes import Buffer, Callback, Node, Number, Opaque, View, is_random
from nano_accel.ops import recurrent
from nano_accel.runtime.routine import Routine
from nano_accel.system import aliases, native_library, torch_private
from nano_accel.system.topological import postorder
from nano_accel.transforms import fusion

# Under a mode, these leave out the checks of their values.
_UNCHECKED = "quantile", "nanquantile", "cov", "corrcoef"
_MOST_CALLS = 4096
# In the results and the saved tensors of one step.
_MOST_BYTES = 96 << 20


class Options(NamedTuple):
    # Whether PyTorch may run a convolution or an attention inside the plan.
    takes_heavy: bool
    # The torch functions whose operators' passes are on.
    kernels: Collection[Any]


class Learner:
    """It goes on from the trace's call in the place `last`. `values` has each slot's value."""

    def __init__(self, trace: Trace, last: int, values: list[Any], options: Options) -> None:
        self._ours = {torch.lstm, torch.gru} & {*options.kernels}
        self._trace, self._last, self._values = trace, last, values
        self._operators = Operators(trace.buffers, options.takes_heavy)
        # For each slot its copy, which has a graph of its own in autograd.
        self._copies: dict[int, Any] = {}
        # The slots by the ids of the copies, and by those of the user's tensors.
        self._of_copies: dict[int, int] = {}
        self._of_values: dict[int, int] = {}
        # The slots of the inputs, each with its buffer, and those of them that require a gradient.
        self._inputs: dict[int, int] = {}
        self._leaves: list[int] = []
        self._continued: list[int] = []
        self._calls: list[Call] = []
        # In the order in which the backward pass has finished them.
        self._gradients: list[Gradient] = []
        self._slots = self._bytes = 0
        for known in trace.path(last):
            self._operators.count, self._slots = known.buffers.start, known.slots.start
            given = known.signature.arguments(values.__getitem__)
            call, _ = self._watched(known.signature.function, *given)
            if (call.signature[3:], call.buffers) != (known.signature[3:], known.buffers):
                raise RuntimeError("two of its inputs are now one tensor")
        self._operators.count, self._slots = len(trace.buffers), trace.slots

    def add(self, function: Any, args: Any, kwargs: Any) -> int:
        """Gives the call's place in the trace."""
        call, nodes = self._watched(function, args, kwargs)
        call.routine, call.is_random = (
            self._routine(nodes, call.buffers),
            any(map(is_random, nodes)),
        )
        self._trace.calls.append(call)
        self._last, self._trace.slots = len(self._trace.calls) - 1, self._slots
        return self._last

    def _routine(self, nodes: list[Node], made: range) -> Routine:
        buffers = self._trace.buffers
        return Routine(fusion.fused(nodes, buffers) if len(nodes) > 1 else nodes, buffers, made)

    def _watched(self, function: Any, args: Any, kwargs: Any) -> tuple[Call, list[Node]]:
        flat, operators = arguments.flattened((*args, *kwargs.values())), self._operators
        name = getattr(function, "__name__", "a function")
        tensors = [each for each in flat if isinstance(each, Tensor)]
        differentiates = function is torch.autograd.grad
        if effects.runs_other_code(torch.add if differentiates else function, tensors):
            raise Untraceable(f"{name} may run other code")
        if name in _UNCHECKED:
            raise Untraceable(f"a plan can't hold {name}")
        if len(self._calls) == _MOST_CALLS:
            raise Untraceable("it has too many calls")
        first_buffer, first_slot = operators.count, self._slots
        signature = self._signature(function, flat, (*kwargs,))
        new = [flat[place] for place, _, _ in signature.inputs]
        are_alike = torch_private.guard_for(new) if new else None
        adopts = _is_in_place(name) and bool(new) and new[0] is flat[0] and not new[0].requires_grad
        if adopts and (sum(x is flat[0] for x in flat) > 1 or not outsiders.can_adopt(flat[0])):
            raise Untraceable(f"{name} writes to an input")
        if differentiates and self._continued:
            raise Untraceable("it differentiates a result from before its first model call")
        implementation = functools.partial(outsiders.on_a_copy, function) if adopts else function
        if function in self._ours:
            implementation = functools.partial(recurrent.in_our_kernels, function)
        call = Call(signature, implementation, are_alike, self._last, range(0), range(0))
        copies = [self._copies[slot] for _, slot, *_ in (*signature.known, *signature.inputs)]
        before = [*map(Meta.of, copies)]
        with self._watching():
            found = call.run(self._copies.__getitem__)
        if before != [*map(Meta.of, copies)]:
            raise Untraceable(f"{name} changes a tensor's shape or its `requires_grad` in place")
        self._note_outputs(call, name, found)
        self._note_effects(call, name, copies)
        call.adopted = call.outputs[0] if adopts else None
        nodes = operators.take()
        if call.borrowed and nodes:
            raise Untraceable(f"{name} gives a view of an input beside other results")
        call.leaves = [*self._leaves] if differentiates else []
        call.buffers, call.slots = (
            range(first_buffer, operators.count),
            range(first_slot, self._slots),
        )
        self._calls.append(call)
        return call, nodes

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        state = torch.get_rng_state()
        try:
            with self._operators, native_library.telling(self._operators.note_kernel):
                yield
        finally:
            torch.set_rng_state(state)

    def _slot(self, copy: Any) -> int:
        slot, self._slots = self._slots, self._slots + 1
        self._copies[slot], self._of_copies[id(copy)] = copy, slot
        return slot

    def _signature(self, function: Any, flat: list[Any], names: tuple[str, ...]) -> Signature:
        slots, changing = self._of_values, arguments.changing_numbers(function, flat, names)
        for slot in self._calls[-1].outputs if self._calls else ():
            if slot is not None:
                slots[id(self._values[slot])] = slot
        numbers = [(place, *self._number(float(flat[place]))) for place in changing]
        own = Signature(function, names, [], [], [], numbers, [], [], [], len(flat))
        for place, value in enumerate(flat):  # the leaves of a join are added to it
            if function is Tensor.register_hook and place:
                own.hooks.append((place, self._hook(flat[0])))
            elif not isinstance(value, Tensor):
                if not arguments.is_constant(value):
                    raise Untraceable(f"a function is given a {type(value).__name__}")
                if place not in changing:
                    own.constants.append((place, value))
            elif id(value) in slots:
                own.known.append((place, slots[id(value)]))
            else:
                slots[id(value)] = slot = self._input(value)
                own.inputs.append((place, slot, self._inputs[slot]))
                how, leaves = outsiders.joined(value)
                flat += leaves
                if how is not None:
                    own.joins.append((place, how))
                elif value.requires_grad:
                    self._leaves.append(slot)
                    if not value.is_leaf:
                        own.continued.append(place)
                        self._continued.append(slot)
        for place, how in own.joins:
            self._join(flat[place], *how[:2])
        return own

    def _join(self, x: Tensor, function: Any, dim: int) -> None:
        """Gives its copy the history that it has."""
        leaves = [self._copies[self._of_values[id(each)]] for each in outsiders.joined(x)[1]]
        slot, copy = self._of_values[id(x)], function(leaves, dim)
        copy.data = self._copies[slot].data
        del self._of_copies[id(self._copies[slot])]
        self._copies[slot], self._of_copies[id(copy)] = copy, slot

    def _hook(self, x: Tensor) -> int:
        """Its slot has what stands for it in the backward pass that is learned."""
        if not any(self._of_values.get(id(x)) in call.results for call in self._calls):
            raise Untraceable("it registers a hook on an input")
        gradients, operators, slot = self._gradients, self._operators, self._slots

        def note(grad: Tensor | None) -> Tensor:
            if grad is None or not operators.is_ending:
                raise Untraceable("a hook is called before its backward pass, or for no gradient")
            operators.nodes.append(
                Callback(slot, operators.view(own := grad.clone()), len(gradients))
            )
            return own

        return self._slot(note)

    def _number(self, value: float) -> tuple[int, int]:
        """Its slot and its buffer. Operators get it with other last bits, which tell it apart."""
        marked = value + max(abs(value), 2.0**-160) * 2.0**-45 * (self._slots + 1)
        buffer = self._operators.new(Buffer(1, torch.float32, is_kept=True))
        self._operators.numbers[marked] = Number(buffer, 0, (), (), torch.float32)
        return self._slot(marked), buffer

    def _input(self, x: Tensor) -> int:
        require_ordinary(x)
        if x.requires_grad and x.is_leaf and torch_private.has_accumulation_hooks(x):
            raise Untraceable("a weight's node has a hook")
        extent = aliases.extent(x.shape, x.stride()) * bool(x.numel())
        if extent > MOST_VALUES:
            raise Untraceable("it is too large to gain")
        copy = x.detach().as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride())
        slot = self._slot(copy := copy.detach().requires_grad_(x.requires_grad))
        self._inputs[slot] = self._operators.add(copy, slot=slot)
        return slot

    def _note_outputs(self, call: Call, name: str, found: Any) -> None:
        if isinstance(found, (tuple, list)):
            call.container, outputs = type(found), found
        elif found is None and name != "__setitem__" and not call.signature.hooks:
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
            self._bytes += buffers[number].nbytes
        if any(buffers[each.view.buffer].constant is not None for each in call.results.values()):
            raise Untraceable(f"{name} gives a tensor of Python's numbers")
        if self._bytes > _MOST_BYTES:
            raise Untraceable("it is too large to gain")

    def finish(self, loss: int) -> Backward:
        """The step ends with `backward` from that slot."""
        operators, root, first = self._operators, self._copies[loss], self._operators.count
        leaves = tuple(self._copies[slot] for slot in self._leaves)
        # A hook may write to a leaf's gradient, so then no node may go on to read that memory.
        shares_from = math.inf if any(call.signature.hooks for call in self._calls) else first
        if shares_from != first and self._continued:
            raise Untraceable("it has a hook, and a result from before its first model call")
        with contextlib.ExitStack() as stack:
            for slot, leaf in zip(self._leaves, leaves, strict=True):
                note = functools.partial(self._note_gradient, slot, shares_from)
                stack.enter_context(leaf.register_hook(note))
            stack.enter_context(self._watching())
            operators.is_ending = True
            torch_private.gradients((root,), (torch.ones_like(root),), leaves)
        if any(map(is_random, nodes := operators.take())):
            raise Untraceable("its backward pass draws random numbers")
        routine = self._routine(nodes, range(first, operators.count))
        own = Backward(
            loss,
            self._gradients,
            routine,
            self._inputs,
            self._leaves,
            self._unspent(),
            self._continued,
        )
        self._trace.endings.setdefault(self._last, []).append(own)
        self._trace.slots = self._slots
        return own

    def _note_gradient(self, leaf: int, shares_from: float, grad: Tensor | None) -> None:
        """It gets memory of its own, and lies as its leaf does."""
        if grad is None:
            return
        with torch_private.unobserved():
            meta = Meta.of(torch.empty_like(self._copies[leaf]))
        view, slot = self._operators.view(grad), self._slot(None)
        buffer = self._trace.buffers[number := view.buffer]
        is_whole = buffer.numel == meta.numel and view.lies_as(meta.strides)
        if number >= shares_from and is_whole and buffer.is_temporary:
            buffer.slot = slot
        else:
            number = self._operators.new(Buffer(meta.numel, meta.dtype, slot))
            own = View(number, 0, (*meta.shape,), meta.strides, meta.dtype)
            self._operators.emit(
                Opaque("copy", Tensor.copy_, [own, view], {}, False, [None], [own])
            )
        self._gradients.append(Gradient(leaf, slot, number, meta._replace(shape=(*meta.shape,))))

    def _unspent(self) -> list[int]:
        """A result is spent if backward from it would reach a saved tensor that has been freed."""
        results = (pair for call in self._calls for pair in call.results.items())
        nodes = {slot: self._copies[slot].grad_fn for slot, each in results if each.requires_grad}
        spent: set[Any] = set()
        for node in postorder(nodes.values(), torch_private.next_nodes):
            reaches_one = not spent.isdisjoint(torch_private.next_nodes(node))
            if reaches_one or torch_private.has_freed_tensors(node):
                spent.add(node)
        return [slot for slot, node in nodes.items() if node not in spent]


def _is_in_place(name: str) -> bool:
    is_method = name.endswith("_") and not name.endswith("__")
    return is_method or name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
