"""The tensors and the memory in which one step of a trace runs. Later steps use them again."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from nano_accel.capture import following
from nano_accel.capture.holders import Watch
from nano_accel.capture.trace import START, Backward, Result, Trace
from nano_accel.runtime.memory import Launch, Memory
from nano_accel.system import autograd

# It begins as PyTorch's does.
_SECOND_BACKWARD = (
    "Trying to backward through the graph a second time.\nGive the first one retain_graph=True."
)


_Turn = tuple[Tensor, Watch]


class Frame:
    """The user gets the same tensors in every step, but for those that they still hold."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.memory = trace, Memory(trace.buffers, trace.arena_bytes)
        # The tensor or the number of each slot. Inputs are there only while a step runs.
        self.values: list[Any] = []
        # It holds the place of the running step's last call. By that place, what may come next.
        self.cursor = [START]
        self.followers: dict[int, list[following.Follower]] = {START: []}
        self.backwards: dict[Backward, list[Launch]] = {}
        # By the place of each call that draws random numbers, the generator's state before it.
        self.states: dict[int, Tensor] = {}
        self.results: dict[int, Result] = {}
        # The slots whose tensors are not in our memory.
        self.borrowed: list[int] = []
        # They count as many references as a watch would.
        self._added: list[Tensor] = []
        self._hooks: list[int] = []
        self._anchor = torch.empty((), device="cpu", requires_grad=True)
        # A loop holds its last loss until it has the next. So two blocks take turns for a buffer
        # that has been found held: the next one, the last one, and the slots of the results in it.
        self._turns: dict[int, tuple[_Turn | None, _Turn | None, list[int]]] = {}
        for place in range(len(trace.calls)):
            self.add(place)
        for endings in trace.endings.values():
            for each in endings:
                self.finish(each)
        # A frame that is added to later is not used again.
        self._added.clear()
        self._steady = Watch(self.values, [*self.results])

    def add(self, place: int) -> following.Follower:
        """Takes in the trace's call in that place."""
        call, memory = self.trace.calls[place], self.memory
        self.values += [None] * (call.slots.stop - len(self.values))
        launches = memory.bind(call.routine)
        cells = (memory.addresses[buffer] for _, _, buffer in call.signature.numbers)
        follow = following.follower(
            call,
            values=self.values,
            addresses=memory.addresses,
            states=self.states,
            cursor=self.cursor,
            place=place,
            cells=[*map(ctypes.c_float.from_address, cells)],
            launches=launches,
        )
        self.followers[call.previous].append(follow)
        self.followers[place] = []
        self.borrowed += [slot for _, slot, _ in call.signature.inputs]
        self.borrowed += [call.outputs[each] or 0 for each in call.borrowed]
        self._hooks += [slot for _, slot in call.signature.hooks]
        self.results |= call.results
        for slot, result in call.results.items():
            self.values[slot] = self._new(result)
            self._added.append(self.values[slot])
        return follow

    def finish(self, backward: Backward) -> None:
        self.values += [None] * (self.trace.slots - len(self.values))
        self.backwards[backward] = self.memory.bind(backward.routine)
        self.borrowed += [each.slot for each in backward.gradients]

    def _new(self, result: Result) -> Tensor:
        """Those in one buffer share its version counter."""
        number, offset, shape, strides, _ = result.view
        tensor = self.memory.blocks[number].detach()
        tensor.data = tensor.as_strided(shape, strides, offset)
        return _History.apply(self._anchor, [tensor]) if result.requires_grad else tensor

    def reclaim(self) -> None:
        """Before a step. A buffer that the user has kept a tensor in stays theirs."""
        self.cursor[0], values, memory = START, self.values, self.memory
        if taken := self._steady.taken():
            self._let_go({self.results[slot].view.buffer for slot in taken})
        for number, (turn, last, slots) in self._turns.items():
            if turn is not None:
                memory.place(number, turn[0])
                for place, slot in enumerate(slots):
                    values[slot] = turn[1].tensors[place]
            if turn is None or turn[1].taken():
                memory.renew(number)
                for slot in slots:
                    values[slot] = self._new(self.results[slot])
                turn = memory.blocks[number], Watch(values, slots)
            self._turns[number] = last, turn, slots

    def _let_go(self, buffers: set[int]) -> None:
        steady: list[int] = []
        for slot in self._steady.slots:
            if (number := self.results[slot].view.buffer) in buffers:
                self._turns.setdefault(number, (None, None, []))[2].append(slot)
            else:
                steady.append(slot)
        del self._steady  # its references would be counted
        self._steady = Watch(self.values, steady)

    def release(self) -> None:
        """After a step, so that it keeps none of the user's tensors alive."""
        values = self.values
        for slot in self.borrowed + self._hooks:
            values[slot] = None


class _History(autograd.Function):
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
