"""The arena: an anonymous file through which tensor memory passes between caller and workers."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nano_accel.distributed.comm import memfd
from nano_accel.system import cpus

_CHUNK, _PART = 1 << 20, 32 << 20
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class _Window(ctypes.c_ubyte * (1 << 46)):  # type: ignore[misc]
    """Longer than any tensor, because ctypes makes a new class for every length."""


def view(address: int, length: int, owner: Any = None) -> memoryview:
    """Memory by its address. The view keeps `owner` alive."""
    window = _Window.from_address(address)
    window.owner = owner
    return memoryview(window).cast("B")[:length]


def address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


class Arena:
    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = memfd.create() if descriptor is None else descriptor
        self._shared: mmap.mmap | None = None

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def reserve(self, size: int) -> None:
        if size > self.size:
            self._shared = None
            memfd.resize(self.descriptor, size)

    def clear(self) -> None:
        self._shared = None
        os.ftruncate(self.descriptor, 0)

    def close(self) -> None:
        self._shared = None
        os.close(self.descriptor)

    def write(self, offset: int, address: int, length: int) -> None:
        done = 0
        while done < length:
            done += os.pwrite(self.descriptor, view(address + done, length - done), offset + done)

    def read(self, offset: int, address: int, length: int) -> None:
        done = 0
        while done < length:
            done += os.preadv(self.descriptor, [view(address + done, length - done)], offset + done)

    def differences(
        self, offset: int, address: int, length: int, keep_mapped: bool = True
    ) -> Iterator[tuple[int, int]]:
        """The start and length of each chunk in which memory differs from the arena."""
        self._shared = self._shared or mmap.mmap(self.descriptor, 0)
        stored = address_of(self._shared) + offset
        for start in range(0, length, _CHUNK):
            count = min(_CHUNK, length - start)
            if _memcmp(stored + start, address + start, count):
                yield start, count
            if not keep_mapped and length > _PART:  # or all of it counts as this process's memory
                skew = (offset + start) % mmap.PAGESIZE
                self._shared.madvise(mmap.MADV_DONTNEED, offset + start - skew, count)

    def refresh(self, offset: int, address: int, length: int) -> None:
        """`write`, for memory that is probably there already. The workers' cores are idle."""

        def refresh_part(start: int) -> None:
            part = offset + start, address + start, min(_PART, length - start)
            for at, count in self.differences(*part):
                self.write(offset + start + at, address + start + at, count)

        if length <= _PART:
            refresh_part(0)
            return
        self._shared = self._shared or mmap.mmap(self.descriptor, 0)
        with ThreadPoolExecutor(min(8, len(cpus.allowed()))) as threads:
            list(threads.map(refresh_part, range(0, length, _PART)))

    def private_mapping(self) -> mmap.mmap:
        """A copy-on-write mapping: the workers share each page until they write to it."""
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY)


def dirty_ranges(address: int, length: int) -> Iterator[tuple[int, int]]:
    """The parts of a private mapping that may have been written to, without reading the rest."""
    pages = _pages(address, length) if length > _CHUNK else None
    if pages is None:
        yield 0, length
        return
    skew, end = address % mmap.PAGESIZE, 0
    while (first := pages.find(1, end)) >= 0:
        end = pages.find(0, first) % (len(pages) + 1)  # -1 is the end
        start = max(0, first * mmap.PAGESIZE - skew)
        yield start, min(length, end * mmap.PAGESIZE - skew) - start


# From the top byte of a pagemap entry: present or swapped, and no longer the file's page.
_IS_COPIED = bytes(bool(byte & 0xC0) and not byte & 0x20 for byte in range(256))


def _pages(address: int, length: int) -> bytes | None:
    """A byte for each page: 1 if it has been copied. None where the kernel does not say."""
    first, last = address // mmap.PAGESIZE, (address + length - 1) // mmap.PAGESIZE
    view(address, 1).tobytes()  # now the first page is present, if the answers are real
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), 8 * (last - first + 1), 8 * first)
    except OSError:
        return None
    tops = entries[7 if sys.byteorder == "little" else 0 :: 8]
    return tops.translate(_IS_COPIED) if len(tops) == last - first + 1 and tops[0] & 0x80 else None
