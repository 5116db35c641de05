"""Speed-ups of one contender over another, on each job and as geometric means."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Mapping
from typing import NamedTuple

from benchmarks.contenders.catalog import PEERS
from benchmarks.jobs.groups import GROUPS
from benchmarks.timing.result import Row, Rows

FLOAT32_PEERS = [name for name, peer in PEERS.items() if not peer.bf16]


class Comparison(NamedTuple):
    """Each side is the fastest of its contenders."""

    own: Collection[str]
    other: Collection[str]

    def on(self, row: Row) -> float | None:
        own, other = (fastest(row, side) for side in self)
        return row[other].ms / row[own].ms if own and other else None

    def by_job(self, rows: Rows) -> dict[str, float]:
        return {job: ratio for job, row in rows.items() if (ratio := self.on(row))}


OVER_PLAIN = {
    "the best peer over plain": Comparison(FLOAT32_PEERS, ["plain"]),
    "ours over plain": Comparison(["ours"], ["plain"]),
}
HEADLINE = OVER_PLAIN | {
    "ours over the best peer": Comparison(["ours"], FLOAT32_PEERS),
    '`"auto"` over the best peer': Comparison(["ours-auto"], PEERS),
    '`"bf16"` over the best peer': Comparison(["ours-bf16"], PEERS),
}
OVER_JAX = Comparison(["ours"], ["jax"])
FURTHER = {
    "cold over plain": Comparison(["ours-cold"], ["plain"]),
    "cold over the best peer": Comparison(["ours-cold"], FLOAT32_PEERS),
    "auto over plain": Comparison(["ours-auto"], ["plain"]),
    "bf16 over plain": Comparison(["ours-bf16"], ["plain"]),
    "auto over our float32 or bf16": Comparison(["ours-auto"], ["ours", "ours-bf16"]),
    "ours-n over ours": Comparison(["ours-n"], ["ours"]),
    "ours-n-forced over ours": Comparison(["ours-n-forced"], ["ours"]),
    "ours-n-forced over ddp": Comparison(["ours-n-forced"], ["ddp"]),
    "ours over JAX": OVER_JAX,
}


def fastest(row: Row, names: Collection[str]) -> str | None:
    timed = (name for name, result in row.items() if name in names and not result.gap)
    return min(timed, key=lambda name: row[name].ms, default=None)


def winners(rows: Rows) -> set[str]:
    """The peers that are the best on some job, in float32 or in either precision."""
    best = (fastest(row, peers) for row in rows.values() for peers in (FLOAT32_PEERS, PEERS))
    return {name for name in best if name}


def means(ratios: Mapping[str, float]) -> dict[str, float]:
    """A group has a mean only if all of it ran, so that no failure flatters it."""
    return {
        group: statistics.geometric_mean(ratios[job] for job in jobs)
        for group, jobs in GROUPS.items()
        if ratios.keys() >= {*jobs}
    }
