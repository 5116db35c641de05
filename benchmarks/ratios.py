"""How many times faster we are than each peer, on each workload and as geometric means."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks import suite
from benchmarks.contenders import is_ours

# By workload, then by contender.
Rows = Mapping[str, Mapping[str, Mapping[str, Any]]]
Choice = Callable[[str], bool]

WORST = "the worst"


def named(*names: str) -> Choice:
    return lambda name: name in names


def is_float32(name: str) -> bool:
    return not name.endswith(("-bf16", "-auto"))


def is_float32_peer(name: str) -> bool:
    return is_float32(name) and not is_ours(name)


def _fixed(name: str) -> bool:
    return is_ours(name) and name != "ours-auto"


# Each side is the fastest contender that it chooses.
_COMPARISONS: dict[str, tuple[Choice, Choice]] = {
    "ours-1 against plain": (named("ours-1"), named("plain")),
    "ours-1 against the best peer": (named("ours-1"), is_float32_peer),
    "tuned against plain": (named("tuned"), named("plain")),
    "ours-1-bf16 against plain": (named("ours-1-bf16"), named("plain")),
    "ours-1-bf16 against the best peer": (named("ours-1-bf16"), lambda name: not is_ours(name)),
    "ours-n against ddp": (named("ours-n"), named("ddp")),
    "ours-n-bf16 against ddp-bf16": (named("ours-n-bf16"), named("ddp-bf16")),
    "ours-n-local against ddp": (named("ours-n-local"), named("ddp")),
    "ours-n-local against ours-n": (named("ours-n-local"), named("ours-n")),
    "ours-auto against our best fixed": (named("ours-auto"), _fixed),
}


def fastest(row: Mapping[str, Mapping[str, Any]], chosen: Choice) -> float | None:
    return min((own["ms"] for n, own in row.items() if chosen(n) and "ms" in own), default=None)


def of(rows: Rows) -> dict[str, dict[str, float]]:
    """Each comparison, on the workloads where both its sides ran."""
    found = {}
    for label, sides in _COMPARISONS.items():
        times = {name: [fastest(row, side) for side in sides] for name, row in rows.items()}
        if each := {name: peer / own for name, (own, peer) in times.items() if own and peer}:
            found[label] = each
    return found


def means(ratios: Mapping[str, float]) -> dict[str, float]:
    """A group has a mean only if all of it ran, so that no failure flatters it."""
    found = {
        group: statistics.geometric_mean(ratios[name] for name in names)
        for group, names in suite.GROUPS.items()
        if ratios.keys() >= {*names}
    }
    if "fourteen" in found:
        found[WORST] = min(ratios[name] for name in suite.FOURTEEN)
    return found
