"""Splits embedding tables by rows. The machinery is in distributed/split/embeddings."""

from __future__ import annotations

import contextlib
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
        if not found:
            return "no such embedding table was found"
        if job.world_size == 1:
            return "there is only one process"
        reasons = {name: obstacles.in_job(job, module) for name, module in found.items()}
        return _describe([], reasons) if all(reasons.values()) else None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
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
    text = f"{table.name} is split, at most {table.bounds[1]} of {table.shape[0]} rows in a worker"
    return text + (f" (whole copies made: {table.whole_reads})" if table.whole_reads else "")
