"""The memory of one step's buffers, and the launching of segments on it."""

from __future__ import annotations

import array
import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.ir.nodes import Aten, Buffer, Node, View
from nano_accel.runtime.segments import Segment
from nano_accel.system import native_library, torch_private

# A plan with more is refused. The table never moves, since segments point to it.
MOST_BUFFERS = 1 << 14


def hosts(nodes: Sequence[Node], temporary: set[int], buffers: Sequence[Buffer]) -> dict[int, int]:
    """For each of those buffers that can take the memory of one that has ended, which that is."""
    ends = {view.buffer: place for place, node in enumerate(nodes) for view in node.views}
    free: dict[int, list[int]] = {}
    found: dict[int, int] = {}
    for place, node in enumerate(nodes):
        used = sorted({view.buffer for view in node.views} & temporary)
        for each in used:
            if each not in found:
                waiting = free.get(buffers[each].nbytes)
                found[each] = waiting.pop() if waiting else each
        for each in used:
            if ends[each] == place:
                free.setdefault(buffers[each].nbytes, []).append(found[each])
    return {each: host for each, host in found.items() if host != each}


class Memory:
    """`values` has the tensor of each slot."""

    def __init__(self, buffers: list[Buffer], values: list[Any]) -> None:
        self.addresses = array.array("q", [0]) * MOST_BUFFERS
        # Those that it owns, as flat tensors.
        self.blocks: dict[int, Tensor] = {}
        self._buffers, self._values, self._count = buffers, values, 0
        self._views: dict[int, dict[View, Tensor]] = {}
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")
        # Each is a `Segment` of csrc/api/plan.h.
        self._launches: list[array.array[int]] = []
        self._run = native_library.function("run_segment")

    def extend(self, count: int, hosts: dict[int, int]) -> None:
        """Allocates the first so many buffers, where they are new."""
        new, self._count = range(self._count, count), count
        for number in new:
            if self._buffers[number].slot is None and number not in hosts:
                self.renew(number)
        for number in hosts.keys() & new:
            self.addresses[number] = self.addresses[hosts[number]]

    def renew(self, number: int) -> None:
        buffer = self._buffers[number]
        block = torch.empty(buffer.numel, dtype=buffer.dtype, device="cpu")
        self.blocks[number] = block if buffer.constant is None else block.copy_(buffer.constant)
        self.addresses[number] = block.data_ptr()
        self._views.pop(number, None)

    def launches(self, parts: Sequence[Segment | Aten]) -> list[Callable[[], None]]:
        return [
            self._native(part) if isinstance(part, Segment) else _AtenCall(part, self.tensor)
            for part in parts
        ]

    def _native(self, segment: Segment) -> Callable[[], None]:
        if segment.scratch_bytes > len(self._scratch):
            self._scratch = self._scratch.new_empty(segment.scratch_bytes)
            for launch in self._launches:
                launch[-1] = self._scratch.data_ptr()
        address = native_library.address_of
        tables = address(segment.words), segment.count, address(self.addresses)
        self._launches.append(launch := array.array("q", (*tables, self._scratch.data_ptr())))
        return functools.partial(self._run, ctypes.c_void_p(address(launch)))

    def tensor(self, view: View) -> Tensor:
        number, offset, shape, strides, dtype = view
        buffer = self._buffers[number]
        if buffer.slot is not None:
            given = self._values[buffer.slot]
            if not offset and given.shape == shape and given.stride() == strides:
                return given
            return given.as_strided(shape, strides, given.storage_offset() + offset)
        known = self._views.setdefault(number, {})
        if (found := known.get(view)) is None:
            # With a storage of its own, since other holders of a block's storage are the user's.
            memory = (ctypes.c_char * max(buffer.nbytes, 8)).from_address(self.addresses[number])
            flat = torch.frombuffer(memory, dtype=dtype, count=max(buffer.numel, 1))
            found = known[view] = flat.as_strided(shape, strides, offset)
        return found


class _AtenCall:
    def __init__(self, node: Aten, tensor: Callable[[View], Tensor]) -> None:
        self._node, self._tensor = node, weakref.WeakMethod(tensor)

    def __call__(self) -> None:
        node, tensor = self._node, self._tensor()
        assert tensor is not None

        def given(value: Any) -> Any:
            if type(value) is list:
                return [tensor(each) if type(each) is View else each for each in value]
            return tensor(value) if type(value) is View else value

        with torch_private.below_autograd():
            kwargs = {name: given(value) for name, value in node.kwargs.items()}
            found = node.operator(*map(given, node.args), **kwargs)
            outputs = found if isinstance(found, (tuple, list)) else (found,)
            for view, output in zip(node.results, outputs, strict=True):
                if view is not None:
                    tensor(view).copy_(output)
