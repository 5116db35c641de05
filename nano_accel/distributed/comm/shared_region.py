"""Shared memory that all the ranks of one host map, so that one can read it with no collective."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref

from nano_accel.distributed.comm import memfd
from nano_accel.distributed.comm.group import Group
from nano_accel.errors import TransferError

_PURPOSE = "making shared memory"


class Region:
    """An anonymous mapping, which is freed when the last rank drops it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.shared = mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls, group: Group, size: int) -> Region | None:
        """A collective. None on every rank if there is no room, or if any of them can't open it."""
        region, address = None, None
        if group.rank == 0:
            with contextlib.suppress(OSError, TransferError), contextlib.ExitStack() as stack:
                descriptor = memfd.create()
                stack.callback(os.close, descriptor)
                memfd.resize(descriptor, size)
                region = cls(os.dup(descriptor))
                address = f"/proc/{os.getpid()}/fd/{region._descriptor}", os.fstat(descriptor)
        address = group.barrier(_PURPOSE, address)[0]
        if group.rank and address is not None:
            with contextlib.suppress(OSError):
                # In another container that path would be some other process's file.
                if os.path.samestat(os.stat(address[0]), address[1]):
                    region = cls(os.open(address[0], os.O_RDWR))
        return region if all(group.barrier(_PURPOSE, region is not None)) else None
