"""How many times faster we are than each peer, on each workload and as geometric means."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.contenders import CONTENDERS, is_ours

# By workload, then by contender.
Rows = Mapping[str, Mapping[str, Mapping[str, Any]]]
Choice = Callable[[str], bool]

MEAN, MEAN_OF_REST = "geomean", "without embedding"


def _named(*names: str) -> Choice:
    return lambda name: name in names


def _fixed(name: str) -> bool:
    return is_ours(name) and name != "ours-auto"


def _ours_fp32(name: str) -> bool:
    return _fixed(name) and not CONTENDERS[name].bf16


# Each side is the fastest contender that it chooses.
_COMPARISONS: dict[str, tuple[Choice, Choice]] = {
    "ours-1 against plain": (_named("ours-1"), _named("plain")),
    "our best in fp32 against plain": (_ours_fp32, _named("plain")),
    "our best in bf16 against plain": (lambda n: is_ours(n) and "bf16" in n, _named("plain")),
    "ours-1-bf16 against plain-bf16": (_named("ours-1-bf16"), _named("plain-bf16")),
    "our best against the best peer": (is_ours, lambda name: not is_ours(name)),
    "ours-n against ddp": (_named("ours-n"), _named("ddp")),
    "ours-n-bf16 against ddp-bf16": (_named("ours-n-bf16"), _named("ddp-bf16")),
    "ours-n-local against ddp": (_named("ours-n-local"), _named("ddp")),
    "ours-n-local against ours-n": (_named("ours-n-local"), _named("ours-n")),
    "ours-auto against our best fixed": (_named("ours-auto"), _fixed),
}


def fastest(row: Mapping[str, Mapping[str, Any]], chosen: Choice) -> float | None:
    return min((own["ms"] for n, own in row.items() if chosen(n) and "ms" in own), default=None)


def of(rows: Rows) -> dict[str, dict[str, float]]:
    """A comparison has means only if both its sides ran on every workload."""
    found = {}
    for label, sides in _COMPARISONS.items():
        times = {name: [fastest(row, side) for side in sides] for name, row in rows.items()}
        each = {name: peer / own for name, (own, peer) in times.items() if own and peer}
        if len(each) == len(rows) > 1:
            means = {MEAN: statistics.geometric_mean(each.values())}
            if "embedding" in each:  # it gains so much that it could carry the mean alone
                rest = (ratio for name, ratio in each.items() if name != "embedding")
                means[MEAN_OF_REST] = statistics.geometric_mean(rest)
            each |= means
        if each:
            found[label] = each
    return found
