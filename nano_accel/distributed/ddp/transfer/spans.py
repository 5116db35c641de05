"""Sends the memory behind tensors and arrays through the arena, preserving their aliasing."""

from __future__ import annotations

import bisect
import dataclasses
import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from nano_accel.distributed.ddp.transfer.arena import Arena, address_of, dirty_ranges, view

_ALIGNMENT = 64
# Only a copy can be resized, so small spans are copied, up to a total for each worker.
_SMALL, _SMALL_TOTAL = 1 << 20, 32 << 20


@dataclasses.dataclass(slots=True)
class Span:
    """A contiguous range of the sender's memory, and where it is in the arena."""

    address: int
    length: int
    copied: bool
    # One storage or array is all of it.
    has_one_owner: bool = True
    offset: int = 0


class Patch(NamedTuple):
    """New contents for some of the caller's memory, and where they are in the arena."""

    address: int
    length: int
    offset: int


class Outgoing:
    """The memory that a pickle refers to."""

    def __init__(self) -> None:
        self._regions: list[tuple[int, int, Any]] = []
        self._trained: set[int] = set()
        self._sharded: set[int] = set()
        self._starts: list[int] = []
        self._owners: list[list[Any]] = []

    def add(self, owner: Any, address: int, length: int) -> None:
        self._regions.append((address, length, owner))

    def will_be_written(self, address: int) -> None:
        """A hint. Copying at once is quicker than a page fault for every page."""
        self._trained.add(address)

    def will_be_sharded(self, address: int) -> None:
        """Each worker writes only its own rows, so it must not get a copy of the rest."""
        self._sharded.add(address)

    def pack(self, arena: Arena, start: int = 0, reuse: bool = True) -> list[Span]:
        """Puts the memory into the arena, except what is already there from the last call."""
        spans, end, small = self._merged(), start, 0
        for span in sorted(spans, key=lambda span: span.length):
            small += span.length
            span.copied |= span.length <= _SMALL and small <= _SMALL_TOTAL
        # Largest first, so that a dataset stays in its place when other things come and go.
        for span in sorted(spans, key=lambda span: -span.length):
            span.offset = end + (span.address - end) % _ALIGNMENT
            end = span.offset + span.length
        filled = arena.size if reuse else 0
        arena.reserve(end)
        for span in spans:
            if span.copied or span.offset + span.length > filled:
                arena.write(span.offset, span.address, span.length)
            else:
                arena.refresh(span.offset, span.address, span.length)
        return spans

    def view(self, address: int, length: int) -> memoryview:
        """Some of the memory that was packed, for a result that is a view of an argument."""
        return view(address, length, self._owners[bisect.bisect(self._starts, address) - 1])

    def _merged(self) -> list[Span]:
        spans: list[Span] = []
        copied = self._trained - self._sharded
        for address, length, owner in sorted(self._regions, key=lambda region: region[0]):
            if spans and address < spans[-1].address + spans[-1].length:
                spans[-1].length = max(spans[-1].length, address + length - spans[-1].address)
                spans[-1].has_one_owner = False
                self._owners[-1].append(owner)
            else:
                spans.append(Span(address, length, address in copied))
                self._starts.append(address)
                self._owners.append([owner])
        return spans


class _Block(NamedTuple):
    """Where a span is in the receiver."""

    address: int
    owner: Any
    span: Span


class Incoming:
    """The receiver's side of `Outgoing`. Given `sent`, it is the caller, which keeps no mapping."""

    def __init__(self, arena: Arena, spans: list[Span], sent: Outgoing | None = None) -> None:
        self._arena, self._spans, self._sent = arena, spans, sent
        self._starts = [span.address for span in spans]
        self._blocks: dict[int, _Block] = {}
        self._mapping: mmap.mmap | None = None
        self._storages: list[tuple[UntypedStorage, int, int]] = []
        self._by_address: list[_Block] = []

    def storage(self, address: int, length: int, from_caller: bool) -> UntypedStorage:
        if not from_caller and self._is_own(span := self._span_at(address)):
            storage = UntypedStorage(length)
            self._fill(span, storage.data_ptr(), storage)
        else:
            memory = self._view(address, length, from_caller)
            storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        self._storages.append((storage, storage.data_ptr(), length))
        return storage

    def array(self, address: int, length: int, from_caller: bool, form: dict[str, Any]) -> Any:
        """`form` has the arguments of `numpy.ndarray`, with no strides if they are the usual."""
        import numpy

        if (
            not from_caller
            and "strides" not in form
            and self._is_own(span := self._span_at(address))
        ):
            array = numpy.ndarray(**form)
            self._fill(span, array.ctypes.data, array)
            return array
        return numpy.ndarray(buffer=self._view(address, length, from_caller), **form)

    def settle(self) -> list[UntypedStorage]:
        """After the call: forgets the storages that it moved or resized, and gives them."""
        moved = [
            s for s, at, length in self._storages if (s.data_ptr(), s.nbytes()) != (at, length)
        ]
        gone = set(map(id, moved))
        blocks = (block for block in self._blocks.values() if id(block.owner) not in gone)
        self._by_address = sorted(blocks, key=lambda block: block.address)
        return moved

    def origin(self, address: int, length: int) -> int | None:
        """The sender's address for this memory, if it came from there."""
        place = bisect.bisect(self._by_address, address, key=lambda block: block.address)
        if place:
            block = self._by_address[place - 1]
            if address + length <= block.address + block.span.length:
                return block.span.address + address - block.address
        return None

    def pack_changes(self, arena: Arena) -> list[Patch]:
        """Puts what has changed into `arena`. Version counters miss writes, so this compares."""
        changed = list(self._changes())
        arena.reserve(sum(length for _, _, length in changed))
        patches, end = [], 0
        for block, start, length in changed:
            arena.write(end, block.address + start, length)
            patches.append(Patch(block.span.address + start, length, end))
            end += length
        return patches

    def _changes(self) -> Iterator[tuple[_Block, int, int]]:
        for block in self._by_address:
            address, span = block.address, block.span
            parts = [(0, span.length)] if span.copied else dirty_ranges(address, span.length)
            for start, length in parts:
                for at, count in self._arena.differences(
                    span.offset + start, address + start, length, keep_mapped=False
                ):
                    yield block, start + at, count

    def _span_at(self, address: int) -> Span:
        return self._spans[bisect.bisect(self._starts, address) - 1]

    def _is_own(self, span: Span) -> bool:
        return span.has_one_owner and (span.copied or self._sent is not None)

    def _fill(self, span: Span, address: int, owner: Any) -> None:
        self._arena.read(span.offset, address, span.length)
        self._blocks[span.address] = _Block(address, owner, span)

    def _view(self, address: int, length: int, from_caller: bool) -> memoryview:
        if from_caller:
            assert self._sent is not None
            return self._sent.view(address, length)
        span = self._span_at(address)
        if span.address not in self._blocks:
            self._place(span)
        block = self._blocks[span.address]
        return view(block.address + address - span.address, length, block.owner)

    def _place(self, span: Span) -> None:
        if span.copied or self._sent is not None:
            skew = span.address % _ALIGNMENT
            storage = UntypedStorage(skew + span.length)
            self._fill(span, storage.data_ptr() + skew, storage)
        else:
            self._mapping = self._mapping or self._arena.private_mapping()
            start = address_of(self._mapping) + span.offset
            self._blocks[span.address] = _Block(start, self._mapping, span)
