"""Turns the measurements into ratios, and the ratios into tables."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.measure import Result

Results = Mapping[str, Mapping[str, Result]]  # by workload, then by contender

MEAN, MEAN_OF_REST = "geomean", "geomean without embedding"


def figures(results: Results) -> dict[str, dict[str, dict[str, Any]]]:
    return {
        workload: {
            name: {"ms": result.ms, "mean_ms": result.mean_ms, "spread": result.spread}
            | vars(result)
            for name, result in row.items()
        }
        for workload, row in results.items()
    }


def ratios(results: Results) -> dict[str, dict[str, float]]:
    """How many times faster each contender is than each of its peers that ran."""
    names = list(next(iter(results.values())))
    found = {}
    for name, peer in ((n, p) for n in names for p in CONTENDERS[n].against if p in names):
        each = {workload: row[peer].ms / row[name].ms for workload, row in results.items()}
        means = {MEAN: statistics.geometric_mean(each.values())}
        # That one gains so much that it could carry the mean alone.
        if rest := [ratio for workload, ratio in each.items() if workload != "embedding"]:
            means[MEAN_OF_REST] = statistics.geometric_mean(rest)
        found[f"{name} against {peer}"] = each | means
    return found


def text(record: Mapping[str, Any]) -> str:
    """The tables for a record as it is saved in JSON."""
    plan, results = record["plan"], record["results"]

    def by_contender(title: str, cell: Callable[[Any], str]) -> str:
        names = next(iter(results.values()))
        rows = [[name, *(cell(row[name]) for row in results.values())] for name in names]
        return _table([title, *results], rows)

    parts = [
        f"{record['cpu']}, {plan['cores']} cores, torch {record['torch']}\n"
        f"{plan['rounds']} rounds of {plan['steps']} steps after {plan['warm_up']} to warm up; "
        f"ddp and ours-n have {plan['processes']} processes",
        *record["notes"],
        by_contender("ms a step (spread)", lambda r: f"{r['ms']:.1f} ({r['spread']:.0%})"),
    ]
    if record["ratios"]:
        rows = [[pair, *(f"{r:.2f}" for r in v.values())] for pair, v in record["ratios"].items()]
        parts.append(_table(["times faster", *next(iter(record["ratios"].values()))], rows))
    parts.append(by_contender("s from launch to step 1", lambda r: f"{r['startup_s']:.1f}"))
    parts.append(by_contender("peak MB, all processes", lambda r: f"{r['peak_mb']:.0f}"))
    if record["call_cost"]:
        rows = [
            [name, f"{cost['second_ms']:.1f}", f"{cost['later_ms']:.1f}"]
            for name, cost in record["call_cost"].items()
        ]
        parts.append(_table(["ms over plain, small function", "second call", "later calls"], rows))
    return "\n\n".join(parts)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    first, *rest = (max(map(len, column)) for column in zip(head, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in rest)]
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], rest)] for row in (head, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
