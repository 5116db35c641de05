"""A sharded embedding table, and the storage of its weight, gradient and optimizer state."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import weakref

import torch
from torch import Tensor, nn

from nano_accel.ops.adam import IdleRows
from nano_accel.system import aliases

_NAN_VALUES = 1 << 14
_PIECE_BYTES = 16 << 20


class Table:
    """Worker r owns the rows from `bounds[r]` up to `bounds[r + 1]`."""

    def __init__(self, name: str, weight: nn.Parameter, rank: int, workers: int) -> None:
        self.name, self.weight = name, weight
        self.shape = weight.shape
        each, extra = divmod(len(weight), workers)
        self.bounds = [each * worker + min(worker, extra) for worker in range(workers + 1)]
        self.start, self.stop = self.bounds[rank : rank + 2]
        # Once it has been unsharded, on every worker: why.
        self.unsharded_because: str | None = None
        self.whole_reads = 0
        self.idle = IdleRows(self.stop - self.start, weight.shape[1])
        # During backward: row numbers with their gradients, and whether the lookup was sparse.
        self.pending: list[tuple[Tensor, Tensor, bool]] | None = None

    @property
    def is_split(self) -> bool:
        return self.unsharded_because is None

    def owns(self, ids: Tensor) -> Tensor:
        return (ids >= self.start) & (ids < self.stop)


class ShardedStorage:
    """A weight, a gradient or a piece of optimizer state.

    It keeps the whole table's shape and addresses, so views, autograd and write-back need no
    translation. But no memory stands behind the other workers' rows, unless they are gathered.
    """

    def __init__(self, number: int, table: Table, tensor: Tensor) -> None:
        self.number, self.table, self.tensor = number, table, tensor.data
        self.shard = self.tensor[table.start : table.stop]
        # The views of this memory that the user's code holds.
        self.aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # For a gradient: the only rows of `shard` that are not zero, if that is known.
        self.touched: list[Tensor] | None = None

    def record_write(self) -> None:
        """Any of its rows may have changed."""
        self.touched = None
        self.table.idle.forget()

    def by_rank(self) -> list[Tensor]:
        return list(self.tensor.tensor_split(self.table.bounds[1:-1]))

    def is_all(self, view: Tensor) -> bool:
        same = view.shape == self.tensor.shape and view.dtype is self.tensor.dtype
        return same and view.is_contiguous()

    def rows_under(self, view: Tensor) -> tuple[int, int]:
        if not view.numel():
            return 0, 0
        extent = aliases.extent(view.shape, view.stride())
        first, last = (view.element_size() * (view.storage_offset() + n) for n in (0, extent))
        row = self.tensor[0].nbytes
        return first // row, -(-last // row)

    def drop_others(self, start: int, stop: int) -> None:
        """Frees the other workers' rows among these."""
        table = self.table
        for rows in (slice(start, min(stop, table.start)), slice(max(start, table.stop), stop)):
            values = self.tensor[rows].view(-1)
            _free(values)
            # Native code can read a tensor unseen. It then gets NaN, not a plausible table.
            values[:_NAN_VALUES] = math.nan

    def take_over(self, rows: Tensor) -> None:
        """Moves `rows` into `shard`, without ever holding both."""
        count = max(1, _PIECE_BYTES // self.tensor[0].nbytes)
        for source, target in zip(rows.split(count), self.shard.split(count), strict=True):
            target.copy_(source)
            _free(source)


def fills_its_storage(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or not tensor.is_contiguous() or tensor.is_shared():
        return False
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def untouched_zeros(table: Table, dtype: torch.dtype) -> Tensor:
    """Zeros of the table's shape, which take memory only where they are written."""
    memory = mmap.mmap(-1, table.shape.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=dtype).view(table.shape).detach()


def _free(values: Tensor) -> None:
    """Gives the pages that lie wholly inside `values` back to the system."""
    first = -(-values.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (values.data_ptr() + values.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > first and values.is_contiguous():
        span = ctypes.c_void_p(first), ctypes.c_size_t(end - first)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
