"""Tensors in memory that the caller shares with its workers, and frees as it does any other."""

from __future__ import annotations

import bisect
import collections
import contextlib
import ctypes
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nano_accel.distributed.comm import memfd
from nano_accel.system import aliases, exposure, torch_private

_SEGMENT_BYTES, _GROWTH_BYTES, _ALIGNMENT = 256 << 20, 4 << 20, 64
_MAP_FIXED, _MADV_POPULATE_WRITE = 0x10, 23
_numbers = itertools.count()
_unsealed: weakref.WeakSet[Segment] = weakref.WeakSet()
_libc = ctypes.CDLL(None, use_errno=True)


class Block(NamedTuple):
    """A tensor in a segment, as another process is told of it."""

    segment: int
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    def within(self, memory: mmap.mmap) -> Tensor:
        count = aliases.extent(self.shape, self.strides)
        flat = torch.frombuffer(memory, dtype=self.dtype, count=count, offset=self.offset)
        return flat.as_strided(self.shape, self.strides)


class Segment:
    """One memory file. It lives for as long as a tensor in it does."""

    def __init__(self, size: int) -> None:
        self.number, self.size, self.descriptor = next(_numbers), size, memfd.create()
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)
        self._memory = mmap.mmap(self.descriptor, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        # Ranges by their starts. Any thread may free one at any time, so those wait in a queue.
        self._free, self.reserved = [(0, size)], 0
        self._freed: collections.deque[tuple[int, int]] = collections.deque()
        _unsealed.add(self)

    def allocate(self, size: int) -> torch.UntypedStorage | None:
        self._collect()
        place = next((n for n, (at, end) in enumerate(self._free) if end - at >= size), None)
        if place is None:
            return None
        start, end = self._free[place]
        if start + size > self.reserved:
            reserved = min(_rounded(start + size, _GROWTH_BYTES), self.size)
            memfd.reserve(self.descriptor, self.reserved, reserved - self.reserved)
            populate(self._memory, self.reserved, reserved)
            self.reserved = reserved
        self._free[place : place + 1] = [(start + size, end)] * (start + size < end)
        view = memoryview(self._memory)[start : start + size]
        weakref.finalize(view, self._give_back, start, start + size).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8).untyped_storage()

    def _give_back(self, start: int, end: int) -> None:
        self._freed.append((start, end))

    def _collect(self) -> None:
        while self._freed:
            start, end = self._freed.popleft()
            first = last = bisect.bisect(self._free, (start, end))
            if first and self._free[first - 1][1] == start:
                start = self._free[first := first - 1][0]
            if last < len(self._free) and self._free[last][0] == end:
                end, last = self._free[last][1], last + 1
            self._free[first:last] = [(start, end)]

    def trim(self) -> None:
        """Gives the free pages back to the system."""
        self._collect()
        for start, end in self._free if hasattr(mmap, "MADV_REMOVE") else ():
            start, end = _rounded(start, mmap.PAGESIZE), end - end % mmap.PAGESIZE
            with contextlib.suppress(OSError, ValueError):
                self._memory.madvise(mmap.MADV_REMOVE, start, max(end - start, 0))

    def seal(self) -> None:
        """Its tensors stay where they are, and from now on are this process's own."""
        _unsealed.discard(self)
        address, size = ctypes.c_void_p(self.address), ctypes.c_size_t(self.size)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if _libc.mmap(address, size, access, flags, self.descriptor, ctypes.c_long(0)) == -1:
            raise OSError(ctypes.get_errno(), "shared memory could not be made private")


class Heap:
    """That of one accelerated call."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._moved: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # The address ranges of its segments, sealed or not.
        self._ranges: list[range] = []

    @property
    def was_sealed(self) -> bool:
        """By a fork. What workers write after that is not seen here."""
        return any(each not in _unsealed for each in self.segments)

    def drop_sealed(self) -> None:
        self.segments = [each for each in self.segments if each in _unsealed]

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = _rounded(aliases.extent(shape, strides) * dtype.itemsize, _ALIGNMENT)
        found = (each.allocate(size) for each in self.segments)
        if (storage := next((each for each in found if each is not None), None)) is None:
            new = Segment(_rounded(max(size, _SEGMENT_BYTES), mmap.PAGESIZE))
            self.segments.append(new)
            self._ranges.append(range(new.address, new.address + new.size))
            storage = new.allocate(size)
        assert storage is not None
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)

    def find(self, tensor: Tensor) -> Block | None:
        address = torch_private.address_to_read(tensor)
        for each in self.segments:
            if 0 <= (offset := address - each.address) < each.size:
                return Block(each.number, offset, (*tensor.shape,), tensor.stride(), tensor.dtype)
        return None

    def take_in(self, tensor: Tensor) -> Tensor:
        """The tensor's values in the heap. A parameter whose memory is its own moves there."""
        if self.find(tensor):
            return tensor
        if isinstance(tensor, nn.Parameter) and self._can_move(tensor):
            with torch.inference_mode(False):
                own = self.empty(tensor.shape, tensor.stride(), tensor.dtype)
                tensor.data = own.copy_(tensor.detach())
            self._moved[id(tensor)] = tensor
            return tensor
        distinct = tensor.detach()[(*(slice(None if step else 1) for step in tensor.stride()),)]
        strides = torch.empty_like(distinct, device="meta").stride()
        return (
            self.empty(distinct.shape, strides, tensor.dtype).copy_(distinct).expand(tensor.shape)
        )

    def close(self) -> None:
        """Parameters and their gradients move back. Whatever else lives on is sealed."""
        with torch.inference_mode(False), torch_private.unobserved():
            for parameter in [*self._moved.values()]:
                for tensor in parameter, parameter.grad:
                    if tensor is not None and self._has(tensor) and _is_alone(tensor):
                        tensor.data = tensor.detach().clone()
        while self.segments:
            if (segment := self.segments.pop()) in _unsealed:
                segment.trim()
                segment.seal()

    def _has(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided or tensor.untyped_storage().resizable():
            return False
        return any(tensor.data_ptr() in each for each in self._ranges)

    def _can_move(self, tensor: Tensor) -> bool:
        is_free = self._has(tensor) or not exposure.has_outside_writers(tensor)
        return is_free and _is_alone(tensor) and not tensor.is_inference()


def populate(memory: mmap.mmap, start: int, end: int) -> None:
    """Maps the pages at once, which Linux 5.14 and later do faster than by a fault for each."""
    if start < end and sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(_MADV_POPULATE_WRITE, start, end - start)


def _is_alone(tensor: Tensor) -> bool:
    is_dense = 0 < tensor.numel() == aliases.extent(tensor.shape, tensor.stride())
    return is_dense and not (tensor.storage_offset() or torch_private.other_views(tensor))


def _rounded(size: int, unit: int) -> int:
    return size + -size % unit


def _seal_all() -> None:
    """Or a child would see the weights change, and its own changes would reach us."""
    for segment in [*_unsealed]:
        segment.seal()


os.register_at_fork(before=_seal_all)
