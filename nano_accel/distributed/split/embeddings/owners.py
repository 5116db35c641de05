"""What a worker can ask of the rows' owners, and how they answer.

A worker answers in whatever round it is waiting in, so one may look rows up or save the model
alone. No row changes until all have agreed to change it, so an answer is never ahead of its asker.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.split.embeddings.shards import Spread, Table
from nano_accel.engine.job import Job
from nano_accel.errors import NanoAccelError
from nano_accel.system import torch_private, usercode

_PIECE_BYTES = 8 << 20


class _Question(NamedTuple):
    kind: str
    # The number of a spread tensor; for "write" and "join", the places of some tables.
    about: Any
    detail: Any


class Owners:
    def __init__(self, job: Job, tables: list[Table]) -> None:
        assert job.group is not None
        self.job, self.group, self.tables = job, job.group, tables
        # All the workers add and remove these together, so the numbers agree.
        self.spreads: dict[int, Spread] = {}
        self._by_address: dict[int, Spread] = {}
        self._numbers = itertools.count()
        self._wanted = torch.empty(0, dtype=torch.long)
        self._home = os.getpid(), threading.get_ident()

    def add(self, table: Table, tensor: Tensor) -> Spread:
        spread = Spread(next(self._numbers), table, tensor)
        spread.drop_others(0, len(tensor))
        self.spreads[spread.number] = self._by_address[spread.tensor.data_ptr()] = spread
        return spread

    def remove(self, spread: Spread) -> None:
        del self.spreads[spread.number], self._by_address[spread.tensor.data_ptr()]

    def find(self, tensor: Tensor) -> Spread | None:
        """The spread tensor that `tensor` shows some of, if its table is still split."""
        try:
            spread = self._by_address.get(tensor.untyped_storage().data_ptr())
        except RuntimeError:  # sparse tensors and many subclasses have no storage
            return None
        return spread if spread is not None and spread.table.is_split else None

    def rows(self, spread: Spread, ids: Tensor) -> Tensor:
        """A copy of the rows with these numbers, which must be in order."""
        edges = torch.searchsorted(ids, torch.tensor(spread.table.bounds))
        self._wanted = ids
        return self._ask("rows", spread.number, edges.diff().tolist())

    def total(self, spread: Spread, order: float | None) -> Tensor:
        """The norm of that order, or for None the sum."""
        return self._ask("total", spread.number, order)

    @contextlib.contextmanager
    def borrowing(self, spread: Spread, start: int, stop: int) -> Iterator[None]:
        """Inside, these rows hold their owners' values here too."""
        spread.table.whole_reads += stop - start == len(spread.tensor)
        try:
            self._ask("stretch", spread.number, (start, stop))
            yield
        finally:
            if spread.table.is_split:
                with torch_private.unobserved():
                    spread.drop_others(start, stop)

    def agree_to_write(self, tables: Iterable[Table], what: str) -> None:
        """Waits until every worker is about to make this change. Otherwise they become whole."""
        places = self._places(tables)
        while places and not self._ask("write", places, what):
            pass

    def join(self, tables: Iterable[Table], why: str) -> None:
        """Makes these tables whole on every worker, for the rest of the call."""
        if places := self._places(tables):
            line = usercode.current_line()
            self._ask("join", places, f"{why} ({line[-500:]})" if line else why)

    def make_whole(self, table: Table, why: str) -> None:
        """`join`, where all the workers are known to do it together."""
        if table.is_split:
            for spread in self.spreads.values():
                if spread.table is table:
                    self.group.all_gather(spread.by_rank(), f"making {table.name} whole")
            table.whole_because = why

    def gather(self, own: Tensor, lengths: Sequence[int], purpose: str) -> list[Tensor]:
        """Every worker's tensor, given their lengths."""
        parts = [own.new_empty(length, *own.shape[1:]) for length in lengths]
        parts[self.group.rank] = own.contiguous()
        if any(lengths):
            self.group.all_gather(parts, purpose)
        return parts

    def answer(self, questions: list[_Question | None]) -> Any:
        """Runs on all the workers at once. Gives the answer to this one's question."""
        mine, result = questions[self.group.rank], None
        asked = [question for question in questions if question is not None]
        with torch_private.unobserved(), torch.no_grad():
            for number in dict.fromkeys(q.about for q in asked if q.kind == "rows"):
                counts = [q.detail if q and q[:2] == ("rows", number) else None for q in questions]
                rows = self._send_rows(self.spreads[number], counts)
                result = result if rows is None else rows
            for question in dict.fromkeys(q for q in asked if q.kind != "rows"):
                if question.kind == "total":
                    total = self._add_up(self.spreads[question.about], question.detail)
                    result = total if question == mine else result
                elif question.kind == "stretch":
                    start, stop = question.detail
                    self._lend(self.spreads[question.about], start, stop, question == mine)
                elif question.kind == "join":
                    for place in question.about:
                        self.make_whole(self.tables[place], question.detail)
            if any(question.kind != "write" for question in asked):
                return result  # the others may yet come to the same write
            if len(set(questions)) > 1:
                for question in asked:
                    for place in question.about:
                        why = f"only some workers changed it, with {question.detail}"
                        self.make_whole(self.tables[place], why)
            return True

    def _places(self, tables: Iterable[Table]) -> tuple[int, ...]:
        return tuple(sorted({self.tables.index(table) for table in tables if table.is_split}))

    def _ask(self, kind: str, about: Any, detail: Any) -> Any:
        if (os.getpid(), threading.get_ident()) != self._home:
            raise NanoAccelError(
                "A table that shard_embeddings has split was used from another thread or process, "
                "which can't reach the other workers' rows.\nGive that one a copy, such as "
                "`copy.deepcopy(model)`, or leave the table out of shard_embeddings."
            )
        return self.group.ask(_Question(kind, about, detail))

    def _send_rows(self, spread: Spread, asked: list[list[int] | None]) -> Tensor | None:
        """`asked[a][o]` is how many rows worker `a` wants of owner `o`."""
        rank, size = self.group.rank, self.group.size
        purpose = f"looking up rows of {spread.table.name}"
        counts = [each or [0] * size for each in asked]
        wanted = list(self._wanted[: sum(counts[rank])].split(counts[rank]))
        own_rows = spread.tensor.index_select(0, wanted[rank])
        wanted[rank] = wanted[rank][:0]
        counts = [[n * (a != o) for o, n in enumerate(each)] for a, each in enumerate(counts)]
        ids = self.gather(torch.cat(wanted), [sum(each) for each in counts], purpose)
        for_me = torch.cat([part.split(n)[rank] for part, n in zip(ids, counts, strict=True)])
        given = list(zip(*counts, strict=True))
        rows = self.gather(spread.tensor.index_select(0, for_me), [*map(sum, given)], purpose)
        if asked[rank] is None:
            return None
        mine = [part.split(n)[rank] for part, n in zip(rows, given, strict=True)]
        mine[rank] = own_rows
        return torch.cat(mine)

    def _add_up(self, spread: Spread, order: float | None) -> Tensor:
        def reduce(values: Tensor, order: float | None) -> Tensor:
            return values.sum() if order is None else torch.linalg.vector_norm(values, order)

        own = reduce(spread.own, order).item() if len(spread.own) else None
        each = self.group.barrier(f"adding up {spread.table.name}", own)
        values = torch.tensor([value for value in each if value is not None], dtype=torch.float64)
        return reduce(values, order or None).to(spread.tensor.dtype)  # order 0 counts

    def _lend(self, spread: Spread, start: int, stop: int, borrows: bool) -> None:
        """In pieces, so that those who only lend never hold more than their own rows."""
        edges = [min(max(edge, start), stop) for edge in spread.table.bounds]
        held = [spread.tensor[low:high] for low, high in itertools.pairwise(edges)]
        step = max(1, _PIECE_BYTES // spread.tensor[0].nbytes)
        for first in range(0, max(map(len, held)), step):
            parts = [rows[first : first + step] for rows in held]
            if not borrows:
                rank = self.group.rank
                parts = [p if r == rank else torch.empty_like(p) for r, p in enumerate(parts)]
            self.group.all_gather(parts, f"reading {spread.table.name}")
