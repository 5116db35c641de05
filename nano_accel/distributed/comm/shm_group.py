"""All-reduce and all-gather through the transport's shared-memory slots."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.shm_transport import SLOT_BYTES
from nano_accel.system import torch_private

# Up to this size a second round costs more than every rank reducing everything.
_ONE_SHOT_BYTES = 64 << 10


class SharedMemoryGroup(Group):
    name = "shared memory"

    def all_gather_pieces(self, shards: Sequence[list[Tensor]], purpose: str) -> None:
        """`all_gather` in one round, for a list of flat tensors from each rank that fits a slot."""
        everything = [*itertools.chain(*shards)]
        slots = self.transport.slots(everything[0].dtype)
        for piece, place in _laid_out(shards[self.rank], slots[self.rank]):
            place.copy_(piece)
        self._check_sizes(purpose, everything)
        for rank, shard in enumerate(shards):
            if rank != self.rank:
                for piece, place in _laid_out(shard, slots[rank]):
                    piece.copy_(place)

    def _all_gather(self, parts: list[Tensor], purpose: str) -> None:
        step, longest = SLOT_BYTES // parts[0].element_size(), max(map(Tensor.numel, parts))
        if longest <= step:
            self.all_gather_pieces([[part] for part in parts], purpose)
            return
        purpose = f"{purpose}, {longest} long"
        for start in range(0, longest, step):
            self.all_gather_pieces([[part[start : start + step]] for part in parts], purpose)

    def _all_reduce(self, tensors: list[Tensor], purpose: str, scale: float) -> None:
        # Two ranks move the same amount either way.
        is_small = self.size == 2 or sum(tensor.nbytes for tensor in tensors) <= _ONE_SHOT_BYTES
        algorithm = self._all_reduce_one_shot if is_small else self._reduce_scatter_all_gather
        for window in _windows(tensors, SLOT_BYTES // tensors[0].element_size()):
            algorithm(window, purpose, scale)

    def _all_reduce_one_shot(self, window: list[Tensor], purpose: str, scale: float) -> None:
        """One-shot all-reduce: every rank adds up all the slots, in rank order."""
        lengths = [tensor.numel() for tensor in window]
        slots = [slot[: sum(lengths)] for slot in self.transport.slots(window[0].dtype)]
        torch.cat(window, out=slots[self.rank])
        self._check_sizes(purpose, window)
        # The first sum can read this rank's own pieces, which spares it a pass over its slot.
        parts = [
            window if rank == self.rank < 2 else slot.split_with_sizes(lengths)
            for rank, slot in enumerate(slots)
        ]
        for piece, first, second, *others in zip(window, *parts, strict=True):
            torch.add(first, second, out=piece)
            for other in others:
                piece += other
        if scale != 1:
            torch_private.foreach.mul_(window, scale)

    def _reduce_scatter_all_gather(self, window: list[Tensor], purpose: str, scale: float) -> None:
        """Reduce-scatter, then all-gather: each rank adds up one shard, in rank order."""
        pieces, start = [], 0
        length = -(-sum(map(Tensor.numel, window)) // self.size)
        shards = [*_windows(window, length)]
        shards += [[]] * (self.size - len(shards))
        for owner, shard in enumerate(shards):
            for piece in shard:
                pieces.append((owner, piece, slice(start, start + piece.numel())))
                start += piece.numel()
        slots = self.transport.slots(window[0].dtype)
        for owner, piece, place in pieces:
            if owner != self.rank:
                slots[self.rank][place].copy_(piece)
        self._check_sizes(purpose, window)

        for owner, piece, place in pieces:
            if owner == self.rank:
                for rank, slot in enumerate(slots):
                    if rank != self.rank:
                        piece += slot[place]
                if scale != 1:
                    piece *= scale
        self.all_gather_pieces(shards, purpose)


def _laid_out(pieces: list[Tensor], slot: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    start = 0
    for piece in pieces:
        yield piece, slot[start : (start := start + piece.numel())]


def _windows(tensors: list[Tensor], length: int) -> Iterator[list[Tensor]]:
    """Cuts the tensors, laid end to end, into lists of views that hold `length` elements."""
    window, room = [], length
    for tensor in tensors:
        start, end = 0, tensor.numel()
        while start < end:
            taken = min(room, end - start)
            window.append(tensor if taken == end else tensor[start : start + taken])
            start, room = start + taken, room - taken
            if room == 0:
                yield window
                window, room = [], length
    if window:
        yield window
