"""Writes sharded tensors back one shard from each worker, so that none has to all-gather them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from nano_accel.distributed.ddp.transfer.arena import Arena

# For each such tensor, a contiguous view of it for each rank.
Parts = dict[int, list[Tensor]]


def pack(parts: Parts, rank: int, arena: Arena) -> None:
    places = list(_places(parts, rank))
    arena.reserve(sum(length for _, _, length in places))
    for place in places:
        arena.write(*place)


def unpack(parts: Parts, rank: int, arena: Arena) -> None:
    for place in _places(parts, rank):
        arena.read(*place)


def _places(parts: Parts, rank: int) -> Iterator[tuple[int, int, int]]:
    offset = 0
    for key in sorted(parts):
        part = parts[key][rank]
        yield offset, part.data_ptr(), part.nbytes
        offset += part.nbytes
