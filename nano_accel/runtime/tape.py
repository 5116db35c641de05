"""Traced operations with their memory laid out. Kernels that follow each other are one call."""

from __future__ import annotations

import array
import bisect
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.ir.strides import are_alike, is_dense
from nano_accel.runtime.operations import NEVER, Buffer, Count, Operation, Span
from nano_accel.system import native_library, torch_private

# The table's first entries are the native loop's own: the scratch it wants, and unused results.
FIRST_SLOT = 2
_ALIGNMENT = 64
_WORD = 8
# As `KernelCall` in csrc/api/plan.h.
_CALL_BYTES = 11 * _WORD


def lie_alike(spans: Sequence[Span]) -> bool:
    """Whether they are dense float32 tensors whose values are in the same order."""
    return bool(spans) and all(
        (each.shape, each.dtype) == (spans[0].shape, torch.float32)
        and is_dense(each.shape, each.strides)
        and are_alike(each.shape, each.strides, spans[0].strides)
        for each in spans
    )


class Memory:
    """Of one run. By their slots it has tensors, and their addresses or else counts."""

    __slots__ = "table", "tensors"

    def __init__(self, tensors: list[Any], table: array.array[int]) -> None:
        self.tensors, self.table = tensors, table

    def put(self, slot: int, tensor: Tensor) -> None:
        self.tensors[slot], self.table[slot] = tensor, torch_private.address_to_read(tensor)

    def tensor(self, span: Span) -> Tensor:
        buffer, offset, shape, strides, dtype = span
        base, offset = self.tensors[buffer.slot], buffer.offset + offset
        if base.dtype is not dtype:
            base = base.view(dtype)
        elif not offset and base.shape == shape and base.stride() == strides:
            return base
        return base.as_strided(shape, strides, base.storage_offset() + offset // dtype.itemsize)

    def start_of(self, buffer: Buffer) -> tuple[torch.UntypedStorage, int]:
        """With an offset in bytes."""
        base = self.tensors[buffer.slot]
        return base.untyped_storage(), base.storage_offset() * base.itemsize + buffer.offset

    def storage_of(self, buffer: Buffer) -> torch.UntypedStorage:
        storage, start = self.start_of(buffer)
        is_whole = storage.nbytes() == buffer.nbytes
        return storage if is_whole else storage[start : start + buffer.nbytes]


class Tape:
    """It holds no tensor, and any number of threads may run it."""

    def __init__(
        self,
        operations: list[Operation],
        made: list[Buffer],
        outputs: list[Span | None],
        slots: int,
    ) -> None:
        self.operations, self.outputs, self.slots = operations, outputs, slots
        # What a run makes before it starts: each tensor's slot, shape, strides and dtype.
        self._blocks: list[tuple[int, Any, Any, torch.dtype]] = []
        for own in operations:
            for each in own.results if own.function else ():
                if isinstance(each, Span):
                    each.buffer.slot = self._take_slot()
        # By the operation that it is too late for, the slots of the operators' results.
        ends: dict[int, list[int]] = {}
        for buffer in made:
            if buffer.slot >= 0:
                ends.setdefault(buffer.died, []).append(buffer.slot)
        for span in outputs:
            if span is not None and span.buffer.slot < 0:
                count = span.buffer.nbytes // span.dtype.itemsize
                form = span[2:] if span.is_whole else ((count,), (1,), span.dtype)
                span.buffer.slot = self._block(*form)
        self._lay_out([each for each in made if each.slot < 0 and each.died == NEVER])
        self._arena = self._lay_out([each for each in made if each.slot < 0])
        self._parts = self._cut(ends)

    def _take_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _block(self, shape: Any, strides: Any, dtype: torch.dtype) -> int:
        self._blocks.append((slot := self._take_slot(), shape, strides, dtype))
        return slot

    def _lay_out(self, buffers: list[Buffer]) -> int:
        """In one block, whose slot it gives. Each takes the first gap that is large enough."""
        living: list[tuple[int, int, int]] = []
        most = 0
        for buffer in buffers:
            size = -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
            living = [each for each in living if each[2] > buffer.born]
            start = self._in_place(buffer, buffers)
            if start is None:
                start = 0
                for begin, end, _ in living:
                    if start + size <= begin:
                        break
                    start = max(start, end)
            bisect.insort(living, (start, start + size, buffer.died))
            buffer.offset, most = start, max(most, start + size)
        slot = self._block((most,), (1,), torch.uint8) if buffers else 0
        for buffer in buffers:
            buffer.slot = slot
        return slot

    def _in_place(self, buffer: Buffer, among: list[Buffer]) -> int | None:
        """A sum takes the memory of a term that ends with it."""
        terms = self.operations[buffer.born].terms
        return next((x.offset for x in terms if x.died == buffer.born + 1 and x in among), None)

    def _cut(self, ends: dict[int, list[int]]) -> list[Any]:
        """Each part comes with the slots to let go of before it."""
        working = [(n, own) for n, own in enumerate(self.operations) if own.kernel or own.function]
        parts: list[Any] = []
        for is_native, run in itertools.groupby(working, lambda pair: bool(pair[1].kernel)):
            own = [*run]
            parts += [Kernels(own)] if is_native else [_Operator(*pair) for pair in own]
        starts = [each.first for each in parts]
        ended: list[list[int]] = [[] for _ in range(len(parts) + 1)]
        for died, slots in ends.items():
            if died != NEVER:
                ended[bisect.bisect_left(starts, died)] += slots
        self._last_ended = [*ended.pop(), self._arena]
        return [*zip(parts, ended, strict=True)]

    def run(self, memory: Memory) -> int | None:
        """Gives None, or the number of the first operation that has not gone as it was traced."""
        tensors, table = memory.tensors, memory.table
        tensors += [None] * (self.slots - len(tensors))
        table.frombytes(bytes(_WORD * (self.slots - len(table))))
        for slot, shape, strides, dtype in self._blocks:
            tensors[slot] = block = torch_private.empty_strided(shape, strides, dtype)
            table[slot] = torch_private.storage_address(block)
        for part, ended in self._parts:
            for slot in ended:
                tensors[slot] = None
            if (stop := part.run(memory)) is not None:
                return stop
        for slot in self._last_ended:
            tensors[slot] = None
        return None


class Kernels:
    """An array of `KernelCall`, with all that it points to."""

    def __init__(self, operations: Sequence[tuple[int, Operation]]) -> None:
        self._numbers = [number for number, _ in operations]
        self.first, self.names = self._numbers[0], [own.kernel or "" for _, own in operations]
        self._words, self._kept, self._scratch_bytes = array.array("q"), list[Any](), 0
        for _, own in operations:
            self._add(own)

    def _address(self, table: array.array[Any]) -> int:
        self._kept.append(table)
        return native_library.address_of(table)

    def _add(self, own: Operation) -> None:
        layout = native_library.required().layout(own.kernel or "")
        given, patches = bytearray(-(-layout.size // _WORD) * _WORD), array.array("q")

        def point(place: int, span: Span) -> None:
            patches.extend((place, span.buffer.slot, span.buffer.offset + span.offset))

        for (place, _, form), value in zip(layout.fields, own.values or (), strict=True):
            if isinstance(value, Span):
                point(place, value)
            elif isinstance(value, Count):
                patches.extend((place, value.slot, 0))
            elif isinstance(value, list):
                patches.extend((place, -1, len(given)))
                for span in value:
                    point(len(given), span)
                    given += bytes(_WORD)
            elif value is not None:
                number = self._address(value) if isinstance(value, array.array) else value
                struct.pack_into(form, given, place, number)
        count = Count(0, FIRST_SLOT - 1) if own.count is None else own.count
        self._words.extend(
            (
                *layout.functions,
                *(self._address(array.array("q", given)), len(given)),
                *(self._address(patches), len(patches) // 3),
                *(count.slot, count.low, count.high),
            )
        )

    def run(self, memory: Memory) -> int | None:
        done = self.launch(memory, 0, len(self._numbers))
        return self._numbers[done] if done < len(self._numbers) else None

    def launch(self, memory: Memory, first: int, end: int) -> int:
        """Gives the place of the first call that has not gone as it was traced, or else `end`."""
        library, table = native_library.required(), memory.table
        while True:
            calls = native_library.address_of(self._words) + first * _CALL_BYTES
            scratch = library.workspace(self._scratch_bytes)
            given = calls, end - first, table, scratch, scratch.numel()
            first += native_library.call("run_calls", *given)
            if not table[0]:
                return first
            self._scratch_bytes = table[0]


class _Operator:
    def __init__(self, number: int, own: Operation) -> None:
        self.first, self._own = number, own
        results = enumerate(own.results)
        self._spans = [(n, each) for n, each in results if isinstance(each, Span)]

    def run(self, memory: Memory) -> int | None:
        own = self._own
        args, kwargs = own.arguments
        try:
            given = {name: _filled(each, memory) for name, each in kwargs.items()}
            found = own.function(*_filled(args, memory), **given)  # type: ignore[misc]
        except Exception:  # the Python that was traced deals with it
            return self.first
        for place, span in self._spans:
            result = found[place] if own.container else found
            if result.stride() != span.strides:  # as when a backend has been turned off
                return self.first
            memory.put(span.buffer.slot, result)
        return None if own.results or found == own.answer else self.first


def _filled(value: Any, memory: Memory) -> Any:
    if type(value) is Span:
        return memory.tensor(value)
    return [_filled(each, memory) for each in value] if type(value) is list else value
