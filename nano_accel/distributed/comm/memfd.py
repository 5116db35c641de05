"""Anonymous shared files (memfd): no other user can open them, and none can be left behind."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator

from nano_accel.errors import TransferError


def create(name: str = "nano_accel") -> int:
    """A new, empty file. On Linux it lives in memory, and the size of /dev/shm does not bind it."""
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            descriptor = os.memfd_create(name)
            os.fchmod(descriptor, 0o600)
            return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def resize(descriptor: int, size: int) -> None:
    with _room_for(size):
        os.ftruncate(descriptor, size)
    reserve(descriptor, 0, size)


def reserve(descriptor: int, start: int, size: int) -> None:
    """A shortage is then an error now, and not a bus error later."""
    if size and hasattr(os, "posix_fallocate"):
        with _room_for(size):
            os.posix_fallocate(descriptor, start, size)


@contextlib.contextmanager
def _room_for(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG):
            raise
        raise TransferError(
            f"There is no room for {size / 2**20:.0f} MB of shared memory ({error.strerror}).\n"
            "Free some memory, load the data inside the function, or use num_processes=1."
        ) from error
