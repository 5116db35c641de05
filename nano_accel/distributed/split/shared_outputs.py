"""Replaces the all-gather of a large output: each worker writes its shard to shared memory.

The loop gets a copy-on-write view of it. So a worker fetches only what it reads, and needs no
other worker for that.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.shared_region import Region
from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.distributed.split import cross_entropy, logits, trial
from nano_accel.distributed.split.plan import Output
from nano_accel.distributed.split.rows import Rows, by_sample

_MIN_BYTES, _MIN_CLASSES = 4 << 20, 128
# A loop holds its last output while it makes the next. One that keeps them all gets copies.
_MAX_BUFFERS = 4
_PURPOSE = "sharing a model's output"


class _Buffer:
    def __init__(self, region: Region) -> None:
        self.region = region
        self._users: list[weakref.ref[Any]] = []

    def is_free(self) -> bool:
        return all(user() is None for user in self._users)

    def acquire(self) -> tuple[Any, Any]:
        """A shared view and a private one. The buffer is in use until both are gone."""
        views = memoryview(self.region.shared), self.region.private()
        self._users = [weakref.ref(view) for view in views]
        return views


class SharedOutputs:
    """Gathers a split call's outputs: large ones in shared memory, others by all-gather."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._is_possible = isinstance(group, SharedMemoryGroup)
        self._buffers: list[_Buffer] = []
        # By the number of classes, what the loop did with the last such output.
        self._last_uses: dict[int, cross_entropy.Uses] = {}

    def gather(self, rows: Rows, own: Tensor, place: Output) -> Tensor:
        shape = rows.whole_shape(own.shape, place.layout)
        published = (
            self._publish(rows, own, place, shape) if self._suits(own, place, shape) else None
        )
        if published is None:
            return rows.gather(own, *place)
        shared_logits, private = published
        whole = rows.attach_gathered(own, place.layout, private)
        logits.track(whole, own, shared_logits)
        return whole

    def close(self) -> None:
        logits.release_all()
        self._buffers.clear()

    def _suits(self, own: Tensor, place: Output, shape: list[int]) -> bool:
        if not self._is_possible or math.prod(shape) * own.element_size() < _MIN_BYTES:
            return False
        has_rows = place.layout.dim < len(shape) - 1 and shape[-1] >= _MIN_CLASSES
        plain = type(own) is Tensor and trial.is_dense(own) and own.is_floating_point()
        return has_rows and plain and place.order == tuple(range(len(shape)))

    @torch.no_grad()
    def _publish(
        self, rows: Rows, own: Tensor, place: Output, shape: list[int]
    ) -> tuple[cross_entropy.Logits, Tensor] | None:
        count, classes = math.prod(shape[:-1]), shape[-1]
        wide = torch.promote_types(own.dtype, torch.float32)
        terms_start = -(-count * classes * own.element_size() // 64) * 64
        last = self._last_uses.get(classes)
        status = [buffer.is_free() for buffer in self._buffers], last is None or last.normalised
        frees, wanted = zip(*self._group.barrier(_PURPOSE, status), strict=True)
        buffer = self._choose(frees, terms_start + 2 * count * wide.itemsize)
        if buffer is None:
            return None
        shared, private = buffer.acquire()

        def write(part: Tensor, start: int) -> Tensor:
            size = count * part.shape[-1]
            table = torch.frombuffer(shared, dtype=part.dtype, count=size, offset=start)
            places = by_sample(table.view(*shape[:-1], -1), place.layout, rows.batch)
            places.narrow(0, rows.start, rows.count).copy_(
                by_sample(part, place.layout, rows.count)
            )
            return table.view(count, -1)

        table, terms = write(own, 0), None
        if any(wanted):
            own_terms = cross_entropy.log_sum_exp_terms(own.reshape(-1, classes))
            terms = write(own_terms.view(*own.shape[:-1], 2), terms_start)
        self._group.barrier(_PURPOSE)
        numbers = torch.arange(count).view(*shape[:-1], 1)
        uses = self._last_uses[classes] = cross_entropy.Uses(self._group)
        shared_logits = cross_entropy.Logits(
            table, terms, rows.take(numbers, place.layout).flatten(), uses
        )
        memory = torch.frombuffer(private, dtype=own.dtype, count=count * classes)
        empty: Any = own.new_empty(0)
        return shared_logits, empty.set_(memory.untyped_storage(), 0, shape)

    def _choose(self, frees: Any, size: int) -> _Buffer | None:
        """A buffer that no worker is using. Every worker chooses the same."""
        free = [buffer for buffer, *flags in zip(self._buffers, *frees, strict=True) if all(flags)]
        for buffer in free:
            if len(buffer.region.shared) >= size:
                return buffer
        self._buffers = [buffer for buffer in self._buffers if buffer not in free]
        if len(self._buffers) == _MAX_BUFFERS:
            return None
        # With room to spare if one was too small, since lengths then vary.
        region = Region.create(self._group, size + size // 4 * bool(free))
        if region is None:
            self._is_possible = False
            return None
        self._buffers.append(_Buffer(region))
        return self._buffers[-1]
