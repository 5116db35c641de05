"""One step, from a model's call to `backward`, run by a plan in place of PyTorch.

Each call is computed at once, so its results have their values and their memory. What they lack is
a history in autograd. If the step does anything that its trace does not have, PyTorch computes the
calls so far again, and the same objects get that history.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from nano_accel.capture import arguments
from nano_accel.capture.frame import Frame
from nano_accel.capture.learning import Learner
from nano_accel.capture.trace import Backward, Trace
from nano_accel.graph import effects
from nano_accel.system import torch_private

# In place of a result, where the call is not the trace's next one.
DIFFERS: Any = object()
_address = Tensor.data_ptr
_is_there = functools.partial(operator.is_not, None)


class Step:
    """With a `learner`, its trace grows as the step goes."""

    def __init__(self, trace: Trace, own: Frame, learner: Learner | None) -> None:
        self.trace, self.frame, self.learner, self.position = trace, own, learner, 0
        # For each call that has drawn random numbers, the generator's state before it.
        self.states: dict[int, Tensor] = {}

    def learn(self, function: Any, args: Any, kwargs: Any) -> None:
        assert self.learner is not None
        self.frame.add(self.learner.add(function, args, kwargs, self.frame.values))

    def follow(self, function: Any, args: Any, kwargs: Any) -> Any:
        """This runs for every torch function of a step, so it calls nothing of ours."""
        position, calls = self.position, self.trace.calls
        if position == len(calls) or (call := calls[position]).function != function:
            return DIFFERS
        flat = (*args, *kwargs.values()) if kwargs else args
        if call.is_nested:
            flat = arguments.flattened(flat)
        if (*map(type, flat),) != call.types or (*kwargs,) != call.names:
            return DIFFERS
        for place, constant in call.constants:
            if flat[place] != constant:
                return DIFFERS
        values = self.frame.values
        if call.are_alike is not None:
            if not call.are_alike(*[flat[place] for place, _, _ in call.inputs]):
                return DIFFERS
            addresses = self.frame.memory.addresses
            for place, slot, buffer in call.inputs:
                if not (given := flat[place]).is_leaf:
                    return DIFFERS
                values[slot], addresses[buffer] = given, _address(given)
        for place, slot in call.known:
            if flat[place] is not values[slot]:
                return DIFFERS
        if call.differentiates and self._has_hooks():
            return DIFFERS
        if call.is_random:
            self.states[position] = torch.get_rng_state()
        if call.borrowed:
            found = function(*args, **kwargs)
            for place in call.borrowed:
                values[call.outputs[place]] = found[place] if call.container else found  # type: ignore[index]
        try:
            for launch in self.frame.launches[position]:
                launch()
        except Exception:  # as for an index out of range, which PyTorch is to report
            if call.is_random:
                torch.set_rng_state(self.states[position])
            return DIFFERS
        self.position = position + 1
        if call.container is None:
            return None if (slot := call.outputs[0]) is None else values[slot]  # type: ignore[assignment]
        return call.container([None if slot is None else values[slot] for slot in call.outputs])

    def _has_hooks(self) -> bool:
        leaves = filter(_is_there, map(self.frame.values.__getitem__, self.trace.leaves))
        return any(map(any, map(torch_private.HOOKS_OF, leaves)))

    def touches(self, tensors: list[Tensor]) -> bool:
        """Whether one of them has memory that the step has used."""
        used = {effects.address(each) for each in self.frame.values if each is not None}
        return any(each is None or each in used for each in map(effects.address, tensors))

    def prepare_backward(self, loss: Tensor) -> bool:
        """Whether the plan can take it. It changes nothing that the user can see."""
        trace, values = self.trace, self.frame.values
        if self.learner is not None:
            slots = [slot for slot in self.frame.results if values[slot] is loss]
            if not slots or loss.numel() != 1:
                return False
            self.frame.finish(trace, self.learner.finish(slots[0]))
        own, addresses = trace.backward, self.frame.memory.addresses
        if own is None or self.position < len(trace.calls) or values[own.loss] is not loss:
            return False
        if own.unspent and self.frame.holds_any(own.unspent):
            return False
        for slot, buffer in trace.inputs.items():  # other code may have replaced its `.data`
            if _address(values[slot]) != addresses[buffer]:
                return False
        return True

    def backward(self) -> None:
        own, values, addresses = self.trace.backward, self.frame.values, self.frame.memory.addresses
        assert own is not None
        for _, slot, buffer, (shape, strides, dtype, _) in own.gradients:
            values[slot] = grad = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            addresses[buffer] = _address(grad)
        for launch in self.frame.launches[-1]:
            launch()
        self._accumulate(own)

    def _accumulate(self, own: Backward) -> None:
        values = self.frame.values
        pairs = [(values[each.leaf], values[each.slot]) for each in own.gradients]
        if self._has_hooks():
            return torch_private.accumulate([x for x, _ in pairs], [g for _, g in pairs], (), False)
        for leaf, grad in pairs:
            if (old := leaf.grad) is None:
                leaf.grad = grad
            elif old.layout is torch.strided and not old.requires_grad:
                old += grad
            else:
                torch_private.accumulate([leaf], [grad], (), False)
        return None
