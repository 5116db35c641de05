"""The memory of one step's buffers, and the launching of routines on it."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nano_accel.ir.nodes import Bernoulli, Buffer, Callback, Number, Opaque, View
from nano_accel.ops import dropout
from nano_accel.runtime.routine import Routine
from nano_accel.runtime.segments import Segment
from nano_accel.system import native_library

# A plan with more is refused. The table never moves, since segments point to it.
MOST_BUFFERS = 1 << 15
# It gives something false, or 1 if an index is out of range, or the callback that is due.
Launch = Callable[[], Any]
_address = Tensor.data_ptr


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


class Memory:
    def __init__(self, buffers: list[Buffer], arena_bytes: int) -> None:
        self.addresses = array.array("q", [0]) * MOST_BUFFERS
        # Those that it owns, as flat tensors, and their addresses.
        self.blocks: dict[int, Tensor] = {}
        self.owned: set[int] = set()
        # While a step is learned, a routine may need a larger arena than those before it have.
        self._buffers, self._arenas, self._scratch = buffers, [_bytes(arena_bytes)], _bytes(0)
        # Each is a `Segment` of csrc/api/plan.h.
        self._segments: list[array.array[int]] = []

    def bind(self, routine: Routine) -> list[Launch]:
        for number in routine.owned:
            self.renew(number)
        if routine.arena_bytes > self._arenas[-1].numel():
            self._arenas.append(_bytes(routine.arena_bytes))
        start = self._arenas[-1].data_ptr()
        for number, offset in routine.offsets.items():
            self.addresses[number] = start + offset
        return [*map(self._launch, routine.parts)]

    def renew(self, number: int) -> None:
        buffer = self._buffers[number]
        block = torch.empty(buffer.numel, dtype=buffer.dtype, device="cpu")
        self.place(number, block if buffer.constant is None else block.copy_(buffer.constant))

    def place(self, number: int, block: Tensor) -> None:
        self.owned.discard(self.addresses[number])
        self.blocks[number], self.addresses[number] = block, _address(block)
        self.owned.add(self.addresses[number])

    def tensor(self, view: View) -> Tensor:
        return _tensor_at(self.addresses[view.buffer], self._buffers[view.buffer], view)

    def _launch(self, part: Segment | Bernoulli | Opaque | Callback) -> Launch:
        if isinstance(part, Callback):
            return lambda: part
        if isinstance(part, Opaque):
            return _OpaqueCall(part, self.addresses, self._buffers)
        if isinstance(part, Bernoulli):
            given = self.addresses[part.result.buffer], part.result.numel, part.probability
            return lambda: dropout.draw(*given, torch.default_generator)
        if part.scratch_bytes > self._scratch.numel():
            self._scratch = _bytes(part.scratch_bytes)
            for segment in self._segments:
                segment[-1] = self._scratch.data_ptr()
        address = native_library.address_of
        words = address(part.words), part.count, address(self.addresses), self._scratch.data_ptr()
        self._segments.append(segment := array.array("q", words))
        return native_library.bound("run_segment", segment, part.is_brief)


class _OpaqueCall:
    def __init__(self, node: Opaque, addresses: array.array[int], buffers: list[Buffer]) -> None:
        self._node, self._addresses, self._buffers = node, addresses, buffers
        views = [*node.reads, *node.writes]
        self._numbers = [each.buffer for each in views]
        self._has_numbers = Number in map(type, views)
        # Each view's tensor with its address, and the addresses for which `_given` was made.
        self._tensors: dict[View, tuple[int, Tensor]] = {}
        self._bound_to: list[int] | None = None

    def __call__(self) -> None:
        addresses = [*map(self._addresses.__getitem__, self._numbers)]
        if addresses != self._bound_to or self._has_numbers:
            node = self._node
            kwargs = {name: self._value(each) for name, each in node.kwargs.items()}
            self._given = self._value(node.args), kwargs, self._value(node.results)
            self._bound_to = addresses
        args, kwargs, results = self._given
        found = self._node.function(*args, **kwargs)
        outputs = found if isinstance(found, (tuple, list)) else (found,)
        for own, output in zip(results, outputs, strict=True):
            if own is not None:
                if own.shape != output.shape:
                    raise RuntimeError(f"{self._node.name} has changed its result's shape")
                own.copy_(output)

    def _value(self, given: Any) -> Any:
        if type(given) is list:
            return [*map(self._value, given)]
        if not isinstance(given, View):
            return given
        address, buffer = self._addresses[given.buffer], self._buffers[given.buffer]
        if type(given) is Number:
            return ctypes.c_float.from_address(address).value
        known = self._tensors.get(given)
        if known is None or known[0] != address:
            known = self._tensors[given] = address, _tensor_at(address, buffer, given)
        return known[1]


def _tensor_at(address: int, buffer: Buffer, view: View) -> Tensor:
    """With a storage of its own, since other holders of a block's storage are the user's."""
    memory = (ctypes.c_char * max(buffer.nbytes, 16)).from_address(address)
    flat = torch.frombuffer(memory, dtype=view.dtype, count=max(buffer.numel, 1))
    return flat.as_strided(view.shape, view.strides, view.offset)
