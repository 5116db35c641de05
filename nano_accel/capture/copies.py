"""The copies on which a step is learned. They have a graph of their own in autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.capture import arguments, outsiders
from nano_accel.capture.operators import MOST_VALUES, Operators
from nano_accel.capture.trace import Call, Gradient, Signature
from nano_accel.ir.nodes import Buffer, Callback, Number
from nano_accel.runtime.traceable import Untraceable, require_ordinary
from nano_accel.system import aliases, torch_private


class Copies:
    """`values` has the user's tensor or number of each slot."""

    def __init__(self, operators: Operators, values: list[Any]) -> None:
        self._operators, self._values = operators, values
        # The next slot. It is an old one while a known call is run again.
        self.count = 0
        self.of_slots: dict[int, Any] = {}
        # The slots by the ids of the copies, and by those of the user's tensors.
        self.slots: dict[int, int] = {}
        self._of_values: dict[int, int] = {}
        # The step's calls so far.
        self.calls: list[Call] = []
        # As in `Backward`.
        self.inputs: dict[int, int] = {}
        self.leaves: list[int] = []
        self.continued: list[int] = []
        self.gradients: list[Gradient] = []

    def add(self, copy: Any) -> int:
        slot, self.count = self.count, self.count + 1
        self.of_slots[slot], self.slots[id(copy)] = copy, slot
        return slot

    def signature(self, function: Any, flat: list[Any], names: tuple[str, ...]) -> Signature:
        slots, changing = self._of_values, arguments.changing_numbers(function, flat, names)
        for slot in self.calls[-1].outputs if self.calls else ():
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
                own.inputs.append((place, slot, self.inputs[slot]))
                how, leaves = outsiders.joined(value)
                flat += leaves
                if how is not None:
                    own.joins.append((place, how))
                elif value.requires_grad:
                    self.leaves.append(slot)
                    if not value.is_leaf:
                        own.continued.append(place)
                        self.continued.append(slot)
        for place, how in own.joins:
            self._join(flat[place], *how[:2])
        return own

    def _join(self, x: Tensor, function: Any, dim: int) -> None:
        """Gives its copy the history that it has."""
        leaves = [self.of_slots[self._of_values[id(each)]] for each in outsiders.joined(x)[1]]
        slot, copy = self._of_values[id(x)], function(leaves, dim)
        copy.data = self.of_slots[slot].data
        del self.slots[id(self.of_slots[slot])]
        self.of_slots[slot], self.slots[id(copy)] = copy, slot

    def _hook(self, x: Tensor) -> int:
        """Its slot has what stands for it in the backward pass that is learned."""
        if not any(self._of_values.get(id(x)) in call.results for call in self.calls):
            raise Untraceable("it registers a hook on an input")
        gradients, operators, slot = self.gradients, self._operators, self.count

        def note(grad: Tensor | None) -> Tensor:
            if grad is None or not operators.is_ending:
                raise Untraceable("a hook is called before its backward pass, or for no gradient")
            operators.nodes.append(
                Callback(slot, operators.view(own := grad.clone()), len(gradients))
            )
            return own

        return self.add(note)

    def _number(self, value: float) -> tuple[int, int]:
        """Its slot and its buffer. Operators get it with other last bits, which tell it apart."""
        marked = value + max(abs(value), 2.0**-160) * 2.0**-45 * (self.count + 1)
        buffer = self._operators.new(Buffer(1, torch.float32, is_kept=True))
        self._operators.numbers[marked] = Number(buffer, 0, (), (), torch.float32)
        return self.add(marked), buffer

    def _input(self, x: Tensor) -> int:
        require_ordinary(x)
        if x.requires_grad and x.is_leaf and torch_private.has_accumulation_hooks(x):
            raise Untraceable("a weight's node has a hook")
        extent = aliases.extent(x.shape, x.stride()) * bool(x.numel())
        if extent > MOST_VALUES:
            raise Untraceable("it is too large to gain")
        copy = x.detach().as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride())
        slot = self.add(copy := copy.detach().requires_grad_(x.requires_grad))
        self.inputs[slot] = self._operators.add(copy, slot=slot)
        return slot
