"""Splits embedding tables by rows. The machinery is in distributed/split/embeddings."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import cast

from torch import nn

from nano_accel.config.flags import Config
from nano_accel.distributed.split.embeddings import obstacles, sharding
from nano_accel.distributed.split.embeddings.shards import Table
from nano_accel.engine.job import Job
from nano_accel.passes.interface import Pass


class ShardEmbeddings(Pass):
    name = "shard_embeddings"
    after = ("precision", "sparsity")
    # Both take the weight into code in which a lookup can't be seen.
    conflicts = ("compile", "use_ipex")

    def is_requested(self, config: Config) -> bool:
        return bool(config.shard_embeddings)

    def skip_reason(self, job: Job) -> str | None:
        if not self.is_requested(job.config):
            return "not asked for"
        found = obstacles.chosen(job)
        if not found and job.team is None:
            return "no such embedding table was found"
        if job.config.num_processes == 1:
            return "there is only one process"
        if job.group is None:
            return None
        reasons = {name: obstacles.in_job(job, module) for name, module in found.items()}
        return _describe([], reasons) if all(reasons.values()) else None

    def apply(self, job: Job) -> contextlib.AbstractContextManager[str]:
        return self._picking(job) if job.group is None else self._over_ranks(job)

    @contextlib.contextmanager
    def _picking(self, job: Job) -> Iterator[str]:
        """The caller holds each table, and the workers get a batch's distinct rows."""
        counts: dict[str, tuple[int, int]] = {}

        def note(name: str, rows: int, picked: int) -> None:
            counts[name] = max(counts.get(name, (0, 0))[0], picked), rows

        def take_in(*_: object) -> None:
            for name, module in obstacles.chosen(job).items():
                job.tables[id(module.weight)] = functools.partial(note, name, len(module.weight))
                job.tables[id(module.weight)](-(-len(module.weight) // job.config.num_processes))

        take_in()
        job.on_model.append(take_in)
        try:
            yield "workers get only the rows that a batch looks up"
        finally:
            job.report.applied[self.name] = "; ".join(_split(n, *c) for n, c in counts.items())
            if not counts:
                del job.report.applied[self.name]
                job.report.skipped[self.name] = "no such embedding table was found"

    @contextlib.contextmanager
    def _over_ranks(self, job: Job) -> Iterator[str]:
        found = obstacles.chosen(job)
        reasons = {name: obstacles.in_job(job, module) for name, module in found.items()}
        tables = [
            Table(name, cast(nn.Parameter, module.weight), job.rank, job.world_size)
            for name, module in found.items()
            if reasons[name] is None
        ]
        try:
            with sharding.split(job, tables):
                yield _describe(tables, reasons)
        finally:
            job.report.applied[self.name] = _describe(tables, reasons)
        for table in tables:
            if not table.is_split:
                job.warn(f"{_state(table)}. The result is the same, but it takes more memory.")


def _describe(tables: list[Table], reasons: dict[str, str | None]) -> str:
    whole = (f"{name} stays whole, because {why}" for name, why in reasons.items() if why)
    return "; ".join([*map(_state, tables), *whole])


def _state(table: Table) -> str:
    if not table.is_split:
        return f"{table.name} was made whole, because {table.unsharded_because}"
    text = _split(table.name, table.bounds[1], table.shape[0])
    return text + (f" (whole copies made: {table.whole_reads})" if table.whole_reads else "")


def _split(name: str, most: int, rows: int) -> str:
    return f"{name} is split, at most {most} of {rows} rows in a worker"
