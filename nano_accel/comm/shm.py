"""Exchanges tensors through the board's shared memory."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from nano_accel.comm.board import SLOT_BYTES
from nano_accel.comm.group import Group

# Up to this size a second round costs more than every worker adding up everything.
_ONE_ROUND_BYTES = 64 << 10


class SharedMemoryGroup(Group):
    name = "shared memory"

    def _fill(self, parts: list[Tensor], purpose: str) -> None:
        step = SLOT_BYTES // parts[0].element_size()
        for start in range(0, max(1, *map(len, parts)), step):
            slots = self.board.slots(parts[0].dtype)
            pieces = [part[start : start + step] for part in parts]
            slots[self.rank][: len(pieces[self.rank])].copy_(pieces[self.rank])
            self._agree(purpose, parts)
            for rank, piece in enumerate(pieces):
                if rank != self.rank:
                    piece.copy_(slots[rank][: len(piece)])

    def _sum(self, tensors: list[Tensor], purpose: str, scale: float) -> None:
        if sum(tensor.nbytes for tensor in tensors) <= _ONE_ROUND_BYTES:
            self._sum_everywhere(tensors, purpose, scale)
            return
        for window in _windows(tensors, SLOT_BYTES // tensors[0].element_size()):
            self._sum_by_owner(window, purpose, scale)

    def _sum_everywhere(self, tensors: list[Tensor], purpose: str, scale: float) -> None:
        lengths = [len(tensor) for tensor in tensors]
        slots = [slot[: sum(lengths)] for slot in self.board.slots(tensors[0].dtype)]
        torch.cat(tensors, out=slots[self.rank])
        self._agree(purpose, tensors)
        total = slots[0] + slots[1]
        for slot in slots[2:]:
            total += slot
        if scale != 1:
            total *= scale
        for tensor, part in zip(tensors, total.split(lengths), strict=True):
            tensor.copy_(part)

    def _sum_by_owner(self, window: list[Tensor], purpose: str, scale: float) -> None:
        """Each worker adds up one stretch of the window, in rank order, and the others copy it."""
        pieces, start = [], 0
        for owner, stretch in enumerate(_windows(window, -(-sum(map(len, window)) // self.size))):
            for piece in stretch:
                pieces.append((owner, piece, slice(start, start + len(piece))))
                start += len(piece)
        slots = self.board.slots(window[0].dtype)
        for owner, piece, place in pieces:
            if owner != self.rank:
                slots[self.rank][place].copy_(piece)
        self._agree(purpose, window)

        results = self.board.slots(window[0].dtype)
        for owner, piece, place in pieces:
            if owner == self.rank:
                for rank, slot in enumerate(slots):
                    if rank != self.rank:
                        piece += slot[place]
                if scale != 1:
                    piece *= scale
                results[owner][place].copy_(piece)
        self._agree(purpose, window)

        for owner, piece, place in pieces:
            if owner != self.rank:
                piece.copy_(results[owner][place])


def _windows(tensors: list[Tensor], length: int) -> Iterator[list[Tensor]]:
    """Cuts the tensors, laid end to end, into lists of views that hold `length` elements."""
    window, room = [], length
    for tensor in tensors:
        start, end = 0, len(tensor)
        while start < end:
            taken = min(room, end - start)
            window.append(tensor if taken == end else tensor[start : start + taken])
            start, room = start + taken, room - taken
            if room == 0:
                yield window
                window, room = [], length
    if window:
        yield window
