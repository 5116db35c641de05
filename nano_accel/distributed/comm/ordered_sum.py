"""Sums the workers' tensors in shared memory, in the order of their ranks, as they come.

So the sum repeats bit for bit, and no worker holds all of its own tensors at once. Each worker
tells the next through a pipe when it has added one, which is also the memory fence that ARM needs.
"""

from __future__ import annotations

import array
import os
import select
from collections.abc import Mapping

from torch import Tensor

_MOST_PENDING_BYTES = 8 << 20


class OrderedSum:
    """The first worker has no `inbox`, and the last no `outbox`. None stands for no term."""

    def __init__(
        self, sums: Mapping[int, Tensor], inbox: int | None, outbox: int | None, may_wait: bool
    ) -> None:
        # Those that have a term, up to this worker's.
        self.filled: set[int] = set()
        self._sums, self._inbox, self._outbox, self._may_wait = sums, inbox, outbox, may_wait
        self._pending: dict[int, Tensor | None] = {}
        self._turns = {*sums} if inbox is None else set()
        self._poll = select.poll()
        if inbox is not None:
            self._poll.register(inbox, select.POLLIN)

    def add(self, key: int, term: Tensor | None) -> None:
        self._pending[key] = term
        self._advance(0)
        while self._may_wait and self._pending_bytes() > _MOST_PENDING_BYTES:
            self._advance(None)

    def finish(self) -> None:
        while self._pending:
            self._advance(None)

    def _pending_bytes(self) -> int:
        return sum(term.nbytes for term in self._pending.values() if term is not None)

    def _advance(self, milliseconds: int | None) -> None:
        if self._inbox is not None and self._poll.poll(milliseconds):
            if not (signals := os.read(self._inbox, 1 << 16)):
                raise EOFError
            for signal in array.array("i", signals):
                self._turns.add(signal >> 1)
                self.filled.update([signal >> 1] * (signal & 1))
        for key in self._turns.intersection(self._pending):
            if (term := self._pending.pop(key)) is not None:
                (Tensor.add_ if key in self.filled else Tensor.copy_)(self._sums[key], term)
                self.filled.add(key)
            if self._outbox is not None:
                os.write(self._outbox, array.array("i", [key << 1 | (key in self.filled)]))
