"""One step, from a model's call to `backward`, run by a plan in place of PyTorch.

Each call is computed at once, so its results have their values and their memory. What they lack is
a history in autograd. If the step does anything that its trace does not have, PyTorch computes the
calls so far again, and the same objects get that history.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.capture import following, holders
from nano_accel.capture.frame import Frame
from nano_accel.capture.learning import Learner, Options
from nano_accel.capture.trace import Backward, Gradient
from nano_accel.graph import effects
from nano_accel.ir.nodes import Callback
from nano_accel.system import torch_private

_address = Tensor.data_ptr


class Step:
    def __init__(self, frame: Frame, options: Options) -> None:
        self.frame, self.cursor, self.followers = frame, frame.cursor, frame.followers
        self._options = options
        self.has_setback = False
        # There is one from the first call that the trace does not have.
        self.learner: Learner | None = None

    def _learner(self) -> Learner:
        if self.learner is None:
            frame = self.frame
            self.learner = Learner(frame.trace, self.cursor[0], frame.values, self._options)
        return self.learner

    def learn(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Adds the call to the trace, and follows it."""
        return self.frame.add(self._learner().add(function, args, kwargs))(function, args, kwargs)

    def touches(self, tensors: list[Tensor]) -> bool:
        """Whether one of them has memory that the step has used."""
        frame, addresses = self.frame, {*map(effects.address, tensors)}
        if None in addresses or not addresses.isdisjoint(frame.memory.owned):
            return True
        given = filter(following.is_there, map(frame.values.__getitem__, frame.borrowed))
        return not addresses.isdisjoint(map(torch_private.storage_address, given))

    def ending(self, loss: Tensor) -> Backward | None:
        for each in self.frame.trace.endings.get(self.cursor[0], ()):
            if self.frame.values[each.loss] is loss:
                return each
        return None

    def learn_ending(self, loss: Tensor) -> Backward | None:
        frame = self.frame
        slots = [slot for slot, each in frame.results.items() if frame.values[slot] is loss]
        if not slots or loss.numel() != 1:
            return None
        frame.finish(own := self._learner().finish(slots[0]))
        return own

    def can_end(self, own: Backward) -> bool:
        values, addresses = self.frame.values, self.frame.memory.addresses
        for slot, buffer in own.inputs.items():  # other code may have replaced its `.data`
            if _address(values[slot]) != addresses[buffer]:
                return False
        return not (own.unspent and holders.holds_any(values, own.unspent))

    def backward(self, own: Backward) -> None:
        values, addresses = self.frame.values, self.frame.memory.addresses
        for _, slot, buffer, (shape, strides, dtype, _) in own.gradients:
            values[slot] = grad = torch_private.empty_strided(shape, strides, dtype)
            addresses[buffer] = _address(grad)
        done = 0
        for launch in self.frame.backwards[own]:
            if due := launch():
                if type(due) is not Callback:
                    raise IndexError("an index has been changed since forward, and is out of range")
                self._accumulate(own, own.gradients[done : (done := due.ready)])
                values[due.slot].apply_to(self.frame.memory.tensor(due.gradient))
        self._accumulate(own, own.gradients[done:])

    def _accumulate(self, own: Backward, gradients: list[Gradient]) -> None:
        values = self.frame.values
        if gradients and (own.continued or following.have_hooks(values, own.leaves)):
            leaves = [values[each.leaf] for each in gradients]
            grads = [values[each.slot] for each in gradients]
            return torch.autograd.backward(leaves, grads)
        for place, slot, _, _ in gradients:
            leaf, grad = values[place], values[slot]
            if (old := leaf.grad) is None:
                leaf.grad = grad
            elif old.layout is torch.strided and not old.requires_grad:
                old += grad
            else:
                torch_private.accumulate([leaf], [grad], (), False)
        return None
