"""The tensors and the memory in which one step of a trace runs. Later steps use them again."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nano_accel.capture.trace import Backward, Call, Result, Trace
from nano_accel.runtime.memory import Memory
from nano_accel.system import torch_private

# It begins as PyTorch's does.
_SECOND_BACKWARD = (
    "Trying to backward through the graph a second time.\nGive the first one retain_graph=True."
)
# Between them, these show whether anyone else holds a tensor, or has changed it. The last
# is its address, which `share_memory_` moves.
_MARKS: list[Callable[[Any], Any]] = [
    sys.getrefcount,
    weakref.getweakrefcount,
    torch_private.native_owners,
    torch_private.VERSION,
    operator.attrgetter("requires_grad"),
    Tensor.data_ptr,
]

# In `values`, in `_tensors`, and in the list and the call that count them.
_OUR_REFERENCES = 4


class Frame:
    """The user gets the same tensors in every step, but for those that they still hold."""

    def __init__(self, trace: Trace) -> None:
        # The tensor of each slot. Those of inputs are there only while a step runs.
        self.values: list[Any] = []
        self.memory = Memory(trace.buffers, self.values)
        # For each call, and then for the backward pass.
        self.launches: list[list[Callable[[], None]]] = []
        self.results: dict[int, Result] = {}
        self._anchor = torch.empty((), device="cpu", requires_grad=True)
        # In the order of `results`: the tensors, and their storages with their handles.
        self._tensors: list[Tensor] = []
        self._storages: list[Any] = []
        self._handles: list[int] = []
        self._unheld = self._marks()
        self._borrowed: list[int] = []
        for call in trace.calls:
            self.add(call)
        if trace.backward is not None:
            self.finish(trace, trace.backward)
            self._seal()

    def add(self, call: Call) -> None:
        self.values += [None] * (call.slots - len(self.values))
        self.memory.extend(call.buffers, {})
        self.launches.append(self.memory.launches(call.parts))
        self._borrowed += [slot for _, slot, _ in call.inputs]
        self._borrowed += [call.outputs[place] or 0 for place in call.borrowed]
        self.results |= call.results
        for slot, result in call.results.items():
            self.values[slot] = self._new(result)
            self._tensors.append(self.values[slot])

    def finish(self, trace: Trace, backward: Backward) -> None:
        self.values += [None] * (trace.slots - len(self.values))
        self.memory.extend(len(trace.buffers), backward.hosts)
        self.launches.append(self.memory.launches(backward.parts))
        self._borrowed += [each.slot for each in backward.gradients]

    def _new(self, result: Result) -> Tensor:
        """Those in one buffer share its version counter."""
        number, offset, shape, strides, _ = result.view
        tensor = self.memory.blocks[number].detach()
        tensor.data = tensor.as_strided(shape, strides, offset)
        return _History.apply(self._anchor, [tensor]) if result.requires_grad else tensor

    def _seal(self) -> None:
        """Notes what its tensors are like while nobody else has them. One that was made as its
        trace was learned has no such moment, and is not used again."""
        self._storages = [each.untyped_storage() for each in self._tensors]
        self._handles = [*map(torch_private.storage_handle, self._storages)]
        self._unheld = self._marks()

    def _marks(self) -> list[list[Any]]:
        return [
            *[[*map(mark, self._tensors)] for mark in _MARKS],
            [*map(len, map(vars, self._tensors))],
            [*map(sys.getrefcount, self._storages)],
            [*map(torch_private.storage_owners, self._handles)],
        ]

    def reclaim(self) -> None:
        """Before a step. A buffer that the user has kept a tensor in stays theirs."""
        marks = self._marks()
        if marks == self._unheld:
            return
        views = [result.view for result in self.results.values()]
        kept = {
            view.buffer
            for now, before in zip(marks, self._unheld, strict=True)
            if now != before
            for view, count, usual in zip(views, now, before, strict=True)
            if count != usual
        }
        for number in kept:
            self.memory.renew(number)
        for place, (slot, result) in enumerate(self.results.items()):
            if result.view.buffer in kept:
                self.values[slot] = self._tensors[place] = self._new(result)
                self._storages[place] = self._tensors[place].untyped_storage()
                self._handles[place] = torch_private.storage_handle(self._storages[place])
                self._unheld[len(_MARKS) - 1][place] = self._tensors[place].data_ptr()

    def holds_any(self, slots: list[int]) -> bool:
        """Whether the user has one of those results."""
        tensors = [self.values[slot] for slot in slots]
        return max(map(sys.getrefcount, tensors)) > _OUR_REFERENCES

    def release(self) -> None:
        """After a step, so that it keeps none of the user's tensors alive."""
        values = self.values
        for slot in self._borrowed:
            values[slot] = None


class _History(torch.autograd.Function):
    """Gives a result a `grad_fn`. The plan does its backward, so this is reached only otherwise."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, own: list[Tensor]) -> Tensor:
        ctx.successor = None
        return own.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        if ctx.successor is None:
            raise RuntimeError(_SECOND_BACKWARD)
        ctx.successor.backward(grad, retain_graph=True)
        return None, None
